//! Helpers shared by the tests.

use std::path::Path;
use std::time::Duration;

use spoutline::{Config, Error, Spout, Topology, sink};

pub use crate::wait::{TEST_TIMEOUT as TIMEOUT, wait_until};

pub fn create_config(state_directory: impl AsRef<Path>) -> Config {
    Config::default().state_dir(state_directory.as_ref()).checkpoint_every(Duration::from_millis(10))
}

/// Runs `spout` as the stage `in` until it ends, and returns what it emitted.
pub fn run_to_end<S: Spout>(spout: S, config: Config) -> Result<Vec<S::Item>, Error> {
    let (topology, (output, collect)) = (Topology::new("test"), sink::collect());
    topology.spout("in", spout).sink("out", collect);
    topology.start(config)?.join()?;
    Ok(output.take())
}

pub fn get_metric(report: &spoutline::Report, name: &str) -> f64 {
    report.metrics.samples().iter().filter(|sample| sample.name == name).map(|sample| sample.value).sum()
}
