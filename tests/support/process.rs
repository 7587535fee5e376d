//! A job in a child process. The child is an ignored test that reads `CHILD_STATE_DIR` and prints `at ADDRESS`.

use std::env;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

pub struct Process {
    pub child: Child,
    pub address: SocketAddr,
}

impl Process {
    /// Runs the ignored test `name`, and returns as that is about to open its state directory.
    pub fn start_test(name: &str, directory: impl AsRef<Path>) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args([name, "--exact", "--ignored", "--nocapture"])
            .env("CHILD_STATE_DIR", directory.as_ref())
            .current_dir(env::temp_dir())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let address = lines.find_map(|line| line.unwrap().strip_prefix("at ")?.parse().ok());
        Self { child, address: address.unwrap() }
    }

    /// Whether it drained.
    pub fn stop(mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

/// `kill -9`.
impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
