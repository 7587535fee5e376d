//! Runs a scenario's script, and checks what can be seen while the job runs: its health, and that it ends.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::environment::{Environment, SharedEnvironment};
use super::records::parse_root_id;
use super::scenario::{Action, Runtime, START_TIME, Scenario};
use super::topology::build_topology;
use crate::testing::TestJob;
use crate::{Config, Error, ErrorKind, Report, Step, dead_letter};

/// The maximum number of job steps in one advance of the clock. Exceeding it indicates a busy loop.
const MAX_STEPS: usize = 2_000_000;

/// The virtual time within which a job with no outage must end, or become healthy.
const VIRTUAL_TIMEOUT: Duration = Duration::from_secs(600);
const HEALTH_DELAY: Duration = Duration::from_secs(1);

/// The virtual time to wait after an outage ends. Until then, the job can still report a failure from that outage, and
/// stop because its `outage_timeout` has expired.
const FAILURE_DELAY: Duration = Duration::from_secs(2);
const REAL_TIMEOUT: Duration = Duration::from_secs(120);
const SHORT_OUTAGE_TIMEOUT: Duration = Duration::from_secs(40);
const LONG_OUTAGE_TIMEOUT: Duration = Duration::from_secs(7_200);

/// The deadline of a drain, which is measured on the real clock and must lie beyond all virtual time.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1_000_000);

/// Runs `scenario` to its end, and returns what its stages have logged.
pub(super) fn run_scenario(scenario: &Scenario) -> Result<Environment, String> {
    let environment = Environment {
        sources: scenario.inputs.iter().map(|_| Default::default()).collect(),
        nodes: scenario.nodes.iter().map(|_| Default::default()).collect(),
        ..Environment::default()
    };
    let mut driver = Driver {
        scenario,
        environment: Arc::new(Mutex::new(environment)),
        state_directory: scenario.settings.has_state_directory.then(create_state_directory).transpose()?,
        rng: Rng::with_seed(scenario.seed),
        wall_clock: SystemTime::UNIX_EPOCH + Duration::from_millis(START_TIME.unsigned_abs()),
        outage_count: 0,
    };
    match scenario.settings.runtime {
        Runtime::Virtual => driver.run_on_virtual_clock()?,
        Runtime::Threads => driver.run_on_threads()?,
    }
    driver.read_record_files()?;
    Ok(std::mem::take(&mut *driver.environment.lock()))
}

/// Prefers a file system in memory, where a checkpoint's `fsync` costs nothing.
fn create_state_directory() -> Result<TempDir, String> {
    let directory = TempDir::new_in(Path::new("/dev/shm")).or_else(|_| TempDir::new());
    directory.map_err(|error| format!("cannot create a state directory: {error}"))
}

struct Driver<'a> {
    scenario: &'a Scenario,
    environment: SharedEnvironment,
    state_directory: Option<TempDir>,
    rng: Rng,
    /// The wall-clock time at which the next run of the job starts.
    wall_clock: SystemTime,
    outage_count: usize,
}

impl Driver<'_> {
    fn run_on_threads(&mut self) -> Result<(), String> {
        let topology = build_topology(self.scenario, &self.environment, &mut self.rng);
        let job = topology.start(self.get_config()).map_err(|error| format!("the start failed: {error}"))?;
        for action in &self.scenario.script {
            if let Action::Send(source, count) = *action {
                self.send_events(source, count);
                std::thread::yield_now();
            }
        }
        self.close_sources();
        let deadline = Instant::now() + REAL_TIMEOUT;
        while !job.handle().is_finished() {
            if Instant::now() >= deadline {
                return Err(format!("the job has not ended within {REAL_TIMEOUT:?}: {}", job.report()));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check_result(job.join())
    }

    fn run_on_virtual_clock(&mut self) -> Result<(), String> {
        let mut job = self.start_job()?;
        for (index, &action) in self.scenario.script.iter().enumerate() {
            job = self.apply_action(job, action).map_err(|reason| format!("action {index}, {action:?}: {reason}"))?;
        }
        job = self.apply_action(job, Action::Advance(FAILURE_DELAY.as_millis() as u64))?;
        if self.rng.bool() {
            self.wait_until_healthy(&mut job)?;
        }
        self.close_sources();
        self.finish_job(job)
    }

    fn apply_action(&mut self, mut job: TestJob, action: Action) -> Result<TestJob, String> {
        log::trace!("{action:?}");
        match action {
            Action::Send(source, count) => self.send_events(source, count),
            Action::Step(count) => _ = (0..count).find(|_| job.step() != Step::Busy),
            Action::Advance(millis) => self.advance_and_check_health(&mut job, Duration::from_millis(millis))?,
            Action::Suspend(millis) => self.suspend_job(&mut job, Duration::from_millis(millis)),
            Action::StepWallClock(millis) => {
                job.step_wall_clock(millis);
                let step = Duration::from_millis(millis.unsigned_abs());
                self.wall_clock = if millis < 0 { self.wall_clock - step } else { self.wall_clock + step };
            }
            Action::BeginOutage(node) => {
                self.outage_count += 1;
                self.environment.lock().nodes[node].outage.get_or_insert(self.outage_count);
            }
            Action::EndOutages => self.end_outages(),
            Action::Crash => return self.crash_job(job),
            Action::Drain => {
                job.handle().drain(DRAIN_TIMEOUT);
                self.advance_time(&mut job, Duration::from_millis(500))?;
                self.end_outages();
                self.advance_time(&mut job, FAILURE_DELAY)?;
                if self.has_outage_timed_out(&job) {
                    return self.crash_job(job);
                }
                self.finish_job(job)?;
                return self.restart_job();
            }
            Action::Repair => self.environment.lock().is_repaired = true,
            Action::Redeliver => {
                self.read_record_files()?;
                self.redeliver_records(&job, false);
            }
        }
        if self.has_outage_timed_out(&job) { self.crash_job(job) } else { Ok(job) }
    }

    fn get_config(&self) -> Config {
        let settings = self.scenario.settings;
        let outage_timeout = if settings.has_short_outage_timeout { SHORT_OUTAGE_TIMEOUT } else { LONG_OUTAGE_TIMEOUT };
        let mut config = Config::default()
            .pinning(false)
            .outage_timeout(outage_timeout)
            .checkpoint_every(Duration::from_millis(settings.checkpoint_millis));
        if let Some(batch_size) = settings.batch_size {
            config = config.batch_size(batch_size);
        }
        if let Some(directory) = &self.state_directory {
            config = config.state_dir(directory.path());
        }
        config
    }

    fn start_job(&mut self) -> Result<TestJob, String> {
        let topology = build_topology(self.scenario, &self.environment, &mut self.rng);
        TestJob::with(topology, self.rng.u64(..), self.get_config(), self.wall_clock)
            .map_err(|error| format!("the start failed: {error}"))
    }

    fn crash_job(&mut self, job: TestJob) -> Result<TestJob, String> {
        drop(job);
        let run = self.environment.lock().run;
        self.environment.lock().crashed_runs.insert(run);
        self.restart_job()
    }

    fn restart_job(&mut self) -> Result<TestJob, String> {
        let mut environment = self.environment.lock();
        environment.run += 1;
        environment.nodes.iter_mut().for_each(|log| log.withheld_roots.clear());
        drop(environment);
        let job = self.start_job()?;
        // Redeliver the earlier redeliveries again. The job skips each dead letter whose effect is in its checkpoint.
        self.redeliver_records(&job, true);
        Ok(job)
    }

    fn has_outage_timed_out(&self, job: &TestJob) -> bool {
        self.scenario.settings.has_short_outage_timeout
            && job.report().problems().iter().any(|problem| problem.contains("`outage_timeout`"))
    }

    fn finish_job(&mut self, mut job: TestJob) -> Result<(), String> {
        if self.advance_time(&mut job, VIRTUAL_TIMEOUT)? != Step::Done {
            let report = job.report();
            return Err(format!("the job has not ended within {VIRTUAL_TIMEOUT:?}: {:?}\n{report}", report.problems()));
        }
        self.check_result(job.drain())
    }

    fn check_result(&self, result: Result<Report, Error>) -> Result<(), String> {
        match result {
            Err(error) if error.kind() == ErrorKind::Lost => {
                self.environment.lock().reported_loss = Some(error.to_string())
            }
            Err(error) => return Err(format!("the job failed: {error}")),
            Ok(_) => {}
        }
        Ok(())
    }

    /// Like [`TestJob::advance`], but fails after [`MAX_STEPS`].
    fn advance_time(&mut self, job: &mut TestJob, time: Duration) -> Result<Step, String> {
        let end = job.now() + time;
        for _ in 0..MAX_STEPS {
            match job.step() {
                Step::Busy => {}
                Step::Idle(wake) if job.now() < end => {
                    self.suspend_job(job, wake.map_or(end, |at| at.min(end)).saturating_duration_since(job.now()));
                }
                step => return Ok(step),
            }
        }
        Err(format!("the job took {MAX_STEPS} steps within {time:?}: {}", job.report()))
    }

    fn suspend_job(&mut self, job: &mut TestJob, time: Duration) {
        log::trace!("{time:?} pass");
        job.suspend(time);
        self.wall_clock += time;
    }

    /// Advances the clock by `time`. Fails if the job reports itself healthy although it has seen an outage (see
    /// `is_outage_evident`) throughout the last [`HEALTH_DELAY`] of `time`.
    fn advance_and_check_health(&mut self, job: &mut TestJob, time: Duration) -> Result<(), String> {
        let Some(first_part) = time.checked_sub(HEALTH_DELAY) else { return self.advance_time(job, time).map(drop) };
        self.advance_time(job, first_part)?;
        let node = (0..self.scenario.nodes.len()).find(|&node| self.environment.lock().is_outage_evident(node));
        self.advance_time(job, HEALTH_DELAY)?;
        match node.filter(|&node| self.environment.lock().is_outage_evident(node)) {
            Some(node) if job.report().is_healthy() => Err(format!("the job is healthy in an outage of node {node}")),
            _ => Ok(()),
        }
    }

    fn wait_until_healthy(&mut self, job: &mut TestJob) -> Result<(), String> {
        let deadline = job.now() + VIRTUAL_TIMEOUT;
        while self.advance_time(job, Duration::from_secs(3))? != Step::Done {
            let report = job.report();
            // Ignore lost tuples: the job reports them for a minute of real time, and the model checks each loss.
            if report.problems().iter().all(|problem| problem.contains("has lost tuples")) {
                break;
            } else if job.now() >= deadline {
                return Err(format!(
                    "the job is unhealthy {VIRTUAL_TIMEOUT:?} after its outages: {:?}",
                    report.problems()
                ));
            }
        }
        Ok(())
    }

    fn send_events(&self, source: usize, count: usize) {
        let mut environment = self.environment.lock();
        environment.sources[source].arrived_count += count;
        environment.wake_sources();
    }

    fn close_sources(&self) {
        let mut environment = self.environment.lock();
        environment.is_closed = true;
        environment.wake_sources();
    }

    fn end_outages(&self) {
        for log in &mut self.environment.lock().nodes {
            log.outage = None;
            log.withheld_roots.clear();
        }
    }

    fn read_record_files(&self) -> Result<(), String> {
        let Some(directory) = &self.state_directory else { return Ok(()) };
        let records = dead_letter::read(directory.path()).map_err(|error| error.to_string())?;
        records.into_iter().for_each(|record| self.environment.lock().add_record(record));
        Ok(())
    }

    /// Redelivers all dead letters or, with `only_repeats`, those that were redelivered before.
    fn redeliver_records(&self, job: &TestJob, only_repeats: bool) {
        let Environment { records, redelivered_ids, redelivered_roots, .. } = &mut *self.environment.lock();
        for record in records.iter() {
            if (!only_repeats || redelivered_ids.contains(&record.id))
                && job.handle().redeliver([record.clone()]).is_empty()
            {
                redelivered_ids.insert(record.id.clone());
                redelivered_roots.extend(parse_root_id(self.scenario, record));
            }
        }
    }
}
