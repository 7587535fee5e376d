//! A seeded simulation that checks the engine against a batch model, through the public API alone.
//!
//! A seed gives a [`Scenario`]: a topology, its input, its faults and a script of pauses, outages and restarts. The
//! driver runs it. The model then computes the expected output in plain loops, and compares the job's last result for
//! each key and its dead letters with that.

mod driver;
mod environment;
mod event;
mod faults;
mod generator;
mod model;
mod records;
mod scenario;
mod source;
mod stages;
mod topology;

use std::fmt;

use scenario::{Runtime, Scenario};

/// Runs the scenario of `seed` on the virtual clock. The same seed gives the same run.
///
/// ```
/// spoutline::testing::simulate(7)?;
/// # Ok::<(), spoutline::testing::Mismatch>(())
/// ```
///
/// # Errors
/// The job lost an event, counted one twice, misreported its health or did not end.
pub fn simulate(seed: u64) -> Result<(), Mismatch> {
    check_scenario(seed, Runtime::Virtual)
}

/// Like [`simulate`], but on worker threads and the real clock, with no pause, outage or restart.
///
/// The seed decides the topology, the input and the faults, but not the schedule.
///
/// # Errors
/// As for [`simulate`].
pub fn simulate_on_threads(seed: u64) -> Result<(), Mismatch> {
    check_scenario(seed, Runtime::Threads)
}

fn check_scenario(seed: u64, runtime: Runtime) -> Result<(), Mismatch> {
    let scenario = generator::generate_scenario(seed, runtime);
    let outcome = driver::run_scenario(&scenario).and_then(|observed| model::check_results(&scenario, &observed));
    outcome.map_err(|reason| Mismatch { reason, scenario: Box::new(scenario) })
}

/// A simulation that has failed. It displays as the seed, the difference from the model, the topology and the script.
pub struct Mismatch {
    reason: String,
    scenario: Box<Scenario>,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}: {}\n{}", self.scenario.seed, self.reason, self.scenario)
    }
}

impl fmt::Debug for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Mismatch {}
