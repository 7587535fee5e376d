//! Client for Nimbus, Storm's master. Each call runs a launcher class in a JVM, with Storm's own client library.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;

use super::errors::io_error;
use super::jar::{self, get_env_path};
use super::layout::{Layout, Piece};
use crate::{Error, ErrorKind};

/// A port that a running topology serves. From [`Storm::endpoints`](super::Storm::endpoints).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The name of the listener's or the sink's stage. A listener has an endpoint for each worker.
    pub stage: String,
    /// The host that Nimbus has assigned the stage's process to.
    pub host: String,
    /// `host:port`, for use in a URL. If the stage binds one interface, such as loopback, the host part is that
    /// interface's address.
    pub address: String,
}

/// A client for the Nimbus that the Storm installation in `home` is configured for.
pub(super) struct Nimbus {
    home: PathBuf,
}

impl Nimbus {
    pub(super) fn find(home: Option<&Path>) -> Result<Self, Error> {
        let expected = "the directory with Storm's lib/ and conf/storm.yaml";
        let Some(home) = home.map(Path::to_owned).or_else(|| get_env_path("STORM_HOME")) else {
            return Err(Error::config(format!("cluster: STORM_HOME is not set; set it to {expected}")));
        };
        match ["lib", "conf/storm.yaml"].map(|part| home.join(part)).iter().find(|path| !path.exists()) {
            Some(path) => {
                Err(Error::config(format!("cluster: {} is missing; STORM_HOME must be {expected}", path.display())))
            }
            None => Ok(Self { home }),
        }
    }

    pub(super) fn submit(&self, jar: &Path, name: &str) -> Result<(), Error> {
        self.run_java(jar, &["spoutline.Launcher", name]).map(drop)
    }

    pub(super) fn kill(&self, name: &str, seconds: u64) -> Result<(), Error> {
        self.run_java(&jar::build_launcher()?, &["spoutline.Admin", "kill", name, &seconds.to_string()]).map(drop)
    }

    pub(super) fn get_endpoints(&self, name: &str) -> Result<Vec<Endpoint>, Error> {
        #[derive(Deserialize)]
        struct TaskAssignment {
            id: u32,
            piece: String,
            host: String,
        }
        #[derive(Deserialize)]
        struct Response {
            layout: String,
            /// The launcher's `Admin` class writes each task as the array `[id, piece, host]`.
            tasks: Vec<TaskAssignment>,
        }
        let output = self.run_java(&jar::build_launcher()?, &["spoutline.Admin", "where", name])?;
        let parse_error = || io_error("parse the response of Nimbus");
        let Response { layout, mut tasks } =
            serde_json::from_str(find_prefixed_line("answer: ", &output).unwrap_or_default()).map_err(parse_error())?;
        let layout: Layout = serde_json::from_str(&layout).map_err(parse_error())?;
        tasks.sort_by_key(|task| task.id);
        let mut endpoints = Vec::new();
        for piece in &layout.pieces {
            let hosts = tasks.iter().filter(|task| task.piece == piece.name).map(|task| &task.host);
            for (index, host) in hosts.enumerate() {
                endpoints.extend(piece.ports.iter().filter_map(|(stage, requested)| {
                    let bound = Piece::get_task_address(*requested, index)?;
                    let address = match (bound.ip().is_unspecified(), host.contains(':')) {
                        (false, _) => bound.to_string(),
                        (true, false) => format!("{host}:{}", bound.port()),
                        (true, true) => format!("[{host}]:{}", bound.port()),
                    };
                    Some(Endpoint { stage: stage.clone(), host: host.clone(), address })
                }));
            }
        }
        Ok(endpoints)
    }

    /// Runs the main class `args[0]` from the jar or directory `launcher_path`, and returns its standard output.
    fn run_java(&self, launcher_path: &Path, args: &[&str]) -> Result<String, Error> {
        let java = get_env_path("JAVA_HOME").map_or("java".into(), |home| home.join("bin/java"));
        let class_path = env::join_paths([launcher_path, &self.home.join("lib/*"), &self.home.join("conf")]);
        let property = |name: &str, path: &Path| OsString::from_iter([format!("-D{name}=").as_ref(), path.as_os_str()]);
        let output = Command::new(&java)
            .args([property("storm.home", &self.home), property("storm.jar", launcher_path)])
            .args(["-XX:TieredStopAtLevel=1", "-cp"])
            .arg(class_path.map_err(io_error("build the class path"))?)
            .args(args)
            .stdin(Stdio::null())
            .output()
            .map_err(io_error(format!("run `{}`, which must be Java 17 or later", java.display())))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let first_lines = || stderr.lines().take(3).collect::<Vec<_>>().join(" ");
        let reason = find_prefixed_line("error: ", &stderr).map_or_else(first_lines, Into::into);
        Err(Error::new(ErrorKind::Io, format!("cluster: {reason}")))
    }
}

/// Returns the rest of the last line that starts with `prefix`. The launcher's output is mixed with Storm's logs.
fn find_prefixed_line<'a>(prefix: &str, text: &'a str) -> Option<&'a str> {
    text.lines().rev().find_map(|line| line.strip_prefix(prefix))
}
