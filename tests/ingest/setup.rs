//! The combinations of listener mode and state directory that most tests run in.

use std::path::Path;
use std::time::Duration;

use spoutline::{Config, HttpListener};
use tempfile::TempDir;

use crate::client::{Client, Response, build_post};
use crate::support::{Mode, create_config};

pub struct Setup {
    pub mode: Mode,
    pub directory: Option<TempDir>,
}

impl Setup {
    pub fn create_in_memory() -> Self {
        Self { mode: Mode::Workers, directory: None }
    }

    pub fn create_durable() -> Self {
        Self { mode: Mode::Workers, directory: Some(tempfile::tempdir().unwrap()) }
    }

    pub fn create_all() -> [Self; 4] {
        let make_inline = |setup| Self { mode: Mode::Inline, ..setup };
        [
            Self::create_in_memory(),
            Self::create_durable(),
            make_inline(Self::create_in_memory()),
            make_inline(Self::create_durable()),
        ]
    }

    /// With a state directory, no checkpoint is periodic, so the start after an abort replays the journal.
    pub fn create_config(&self) -> Config {
        match &self.directory {
            Some(directory) => create_config().state_dir(directory.path()).checkpoint_every(Duration::from_secs(3600)),
            None => create_config(),
        }
    }

    /// Returns the contents of all files in the state directory, as text.
    pub fn read_state_files(&self) -> String {
        fn read_tree(path: &Path) -> String {
            match std::fs::read_dir(path) {
                Ok(entries) => entries.map(|entry| read_tree(&entry.unwrap().path())).collect(),
                Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into(),
            }
        }
        read_tree(self.directory.as_ref().unwrap().path())
    }
}

#[track_caller]
pub fn post(listener: &HttpListener, path: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Response {
    Client::connect(listener.local_addr()).request(build_post(path, headers, body))
}

pub fn is_replayed(response: &Response) -> bool {
    response.header("Idempotent-Replayed") == Some("true")
}
