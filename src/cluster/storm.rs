//! [`Storm`]: the cluster settings, and the calls that package, submit, locate and kill a topology.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::child::{self, is_child};
use super::errors::io_error;
use super::jar;
use super::layout::{Layout, LayoutSettings};
use super::nimbus::{Endpoint, Nimbus};
use super::planner::plan_topology;
use crate::topology::deployment::Ports;
use crate::{Config, Error, Outcome, Topology};

/// Settings for running a topology on a Storm cluster.
///
/// Storm's workers start copies of this program, with the arguments given to [`args`](Self::args). Each copy must reach
/// the same call of [`submit`](Self::submit) or [`package`](Self::package). In a copy, that call runs the assigned
/// piece of the topology instead, and returns when Storm closes its input; the program should then exit.
#[derive(Clone, Debug)]
#[must_use]
pub struct Storm {
    home: Option<PathBuf>,
    args: Vec<OsString>,
    settings: LayoutSettings,
    debug: bool,
    extra_conf: Map<String, Value>,
    config: Config,
}

impl Default for Storm {
    fn default() -> Self {
        Self {
            home: None,
            args: Vec::new(),
            settings: LayoutSettings::default(),
            debug: false,
            extra_conf: Map::new(),
            config: child::default_config(),
        }
    }
}

impl Storm {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The directory that contains Storm's `lib/` and `conf/storm.yaml`. Default: `STORM_HOME`.
    pub fn home(self, home: impl Into<PathBuf>) -> Self {
        Self { home: Some(home.into()), ..self }
    }

    /// Adds to the arguments that the workers start this program with. Default: none.
    ///
    /// Storm logs them and shows them to any client of Nimbus, so pass a secret as the path of a file on the hosts.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// The number of Storm worker processes to request. Default: 1.
    pub fn workers(mut self, workers: usize) -> Self {
        self.settings.workers = workers;
        self
    }

    /// The maximum number of unacked *batches* of one spout process. The spout's own limit, in tuples, also applies.
    ///
    /// Default: four for each task that the process sends to, and at least 64. There is no default limit upstream of a
    /// window that holds its acks.
    pub fn max_pending(mut self, batches: usize) -> Self {
        self.settings.max_pending = Some(batches);
        self
    }

    /// Storm's message timeout, rounded up to whole seconds. A spout's own timeout also applies. Default: 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Duration::from_secs(to_seconds(timeout));
        self
    }

    /// Whether Storm logs each batch, ack and fail. Default: no.
    pub fn debug(self, debug: bool) -> Self {
        Self { debug, ..self }
    }

    /// Sets any other Storm topology setting, as in `set("topology.worker.childopts", "-Xmx2g")`. Storm logs the value.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.extra_conf.insert(key.into(), value.into());
        self
    }

    /// The job configuration of each process. Default: unpinned and with [`Idle::Park`](crate::Idle::Park), because
    /// processes share hosts.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Validates the topology that `build` returns, and computes its layout. Needs neither Java nor Storm.
    ///
    /// # Errors
    /// The topology is invalid, or cannot keep its delivery guarantee on a cluster.
    pub fn layout(&self, build: impl FnOnce() -> Outcome<Topology>) -> Result<Layout, Error> {
        self.build_conf()?;
        plan_topology(self.settings, Ports::new(), build).map(|(layout, _)| layout)
    }

    /// Writes a jar for `storm jar JAR spoutline.Launcher NAME`, with this program in it.
    ///
    /// The first call on a machine builds the launcher with Maven, and stores it in the user's cache directory.
    ///
    /// # Errors
    /// As for [`layout`](Self::layout); or Maven is missing or fails, or `jar` cannot be written.
    pub fn package(&self, jar: impl AsRef<Path>, build: impl Fn() -> Outcome<Topology>) -> Result<Layout, Error> {
        if is_child() {
            return child::run_piece(self.settings, &self.config, build);
        }
        let layout = self.layout(build)?;
        self.write_jar(jar.as_ref(), &layout).map(|()| layout)
    }

    /// Packages the topology, submits it as `name`, and returns once Nimbus has accepted it.
    ///
    /// # Errors
    /// As for [`package`](Self::package); or Storm or Nimbus is not found, or a topology of that name is running.
    pub fn submit(&self, name: &str, build: impl Fn() -> Outcome<Topology>) -> Result<Layout, Error> {
        if is_child() {
            return child::run_piece(self.settings, &self.config, build);
        }
        let layout = self.layout(build)?;
        let nimbus = Nimbus::find(self.home.as_deref())?;
        let directory = tempfile::tempdir().map_err(io_error("create a temporary directory"))?;
        let jar = directory.path().join("topology.jar");
        self.write_jar(&jar, &layout)?;
        nimbus.submit(&jar, name).map(|()| layout)
    }

    /// Returns the current addresses of the listeners and HTTP sinks of the running topology `name`. They change if a
    /// host dies.
    ///
    /// The list is empty until Nimbus has scheduled the topology, and a port opens some seconds after that.
    pub fn endpoints(&self, name: &str) -> Result<Vec<Endpoint>, Error> {
        Nimbus::find(self.home.as_deref())?.get_endpoints(name)
    }

    /// Tells Nimbus to deactivate the spouts of the topology `name` now, and to stop its workers after `wait`. Does not
    /// block for `wait`.
    pub fn kill(&self, name: &str, wait: Duration) -> Result<(), Error> {
        Nimbus::find(self.home.as_deref())?.kill(name, to_seconds(wait))
    }

    /// Validates the settings, and returns Storm's topology configuration.
    fn build_conf(&self) -> Result<Map<String, Value>, Error> {
        let reject = |reason: &str| Err(Error::config(format!("cluster: {reason}")));
        let LayoutSettings { workers, max_pending, timeout } = self.settings;
        self.config.validate()?;
        if self.config.state.dir.is_some() {
            return reject("a state directory cannot follow a task to another host; rely on acks and replays");
        }
        let counts = [
            ("the number of workers", workers),
            ("max pending", max_pending.unwrap_or(1)),
            ("the timeout in seconds", timeout.as_secs() as usize),
        ];
        if let Some((setting, value)) = counts.iter().find(|(_, value)| !(1..=1 << 24).contains(value)) {
            return reject(&format!("{setting} is {value}; choose from 1 to {}", 1 << 24));
        }
        let mut conf = self.extra_conf.clone();
        if conf.entry("topology.acker.executors").or_insert(workers.into()).as_u64() < Some(1) {
            return reject("back-pressure depends on acks, so `topology.acker.executors` must be 1 or more");
        }
        let derived = [
            ("topology.workers", json!(workers)),
            ("topology.message.timeout.secs", json!(timeout.as_secs())),
            ("topology.enable.message.timeouts", json!(true)),
            ("topology.debug", json!(self.debug)),
            // The launcher sets this on each spout.
            ("topology.max.spout.pending", Value::Null),
            // Each Storm tuple is already a batch, so Storm must not delay it to batch again.
            ("topology.producer.batch.size", json!(1)),
            ("topology.transfer.batch.size", json!(1)),
        ];
        for (key, value) in derived {
            if conf.insert(key.into(), value).is_some() {
                return reject(&format!("`{key}` is derived from the other settings, so `set` cannot change it"));
            }
        }
        Ok(conf)
    }

    fn write_jar(&self, jar: &Path, layout: &Layout) -> Result<(), Error> {
        let mut command = vec![jar::PROGRAM_PATH];
        for arg in &self.args {
            let not_utf8 = || Error::config(format!("cluster: the argument {arg:?} is not UTF-8"));
            command.push(arg.to_str().ok_or_else(not_utf8)?);
        }
        jar::write(jar, &json!({ "layout": layout, "conf": self.build_conf()?, "command": command }))
    }
}

/// Converts `time` to whole seconds, rounded up and clamped to a Java `int`.
fn to_seconds(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000_000).min(i32::MAX as u128) as u64
}
