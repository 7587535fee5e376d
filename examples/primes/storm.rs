//! The flags that submit the topology to a Storm cluster.

use std::path::{Path, PathBuf};

use spoutline::{Outcome, Topology};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "On Storm", group(clap::ArgGroup::new("cluster").conflicts_with("count")))]
pub struct Flags {
    /// Write a jar for `storm jar JAR spoutline.Launcher NAME`
    #[arg(long, value_name = "JAR", group = "cluster")]
    package: Option<PathBuf>,
    /// Package the topology, and submit it to the cluster that STORM_HOME names
    #[arg(long, value_name = "NAME", group = "cluster")]
    submit: Option<String>,
    /// Storm's worker processes
    #[arg(long, value_name = "N", default_value_t = 1, requires = "cluster")]
    workers: usize,
}

impl Flags {
    /// How many workers to ask Storm for, or `None` to run in this process.
    pub fn workers(&self) -> Option<usize> {
        (self.package.is_some() || self.submit.is_some()).then_some(self.workers)
    }

    /// Packages or submits the topology. Storm's workers run this program with the same flags, and in their processes
    /// this call runs the assigned piece.
    #[cfg(feature = "cluster")]
    pub fn run(&self, output: Option<&Path>, topology: impl Fn() -> Outcome<Topology>) -> Outcome {
        let mut storm = spoutline::cluster::Storm::new().workers(self.workers).args(std::env::args_os().skip(1));
        if let Some(directory) = output {
            // The workers have a different working directory.
            storm = storm.args(["--output".into(), std::path::absolute(directory)?]);
        }
        let layout = match &self.package {
            Some(jar) => storm.package(jar, topology)?,
            None => storm.submit(self.submit.as_deref().unwrap_or_default(), topology)?,
        };
        crate::support::print_status(layout);
        Ok(())
    }

    #[cfg(not(feature = "cluster"))]
    pub fn run(&self, _: Option<&Path>, _: impl Fn() -> Outcome<Topology>) -> Outcome {
        Err("this build cannot run on Storm; build it with `--features cluster`".into())
    }
}
