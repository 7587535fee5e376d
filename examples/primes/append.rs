//! A sink whose tasks each append to a separate file, so that they can run on different machines.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spoutline::{Bolt, Context, Outcome, Output};

#[derive(Clone)]
pub struct FileSink {
    directory: PathBuf,
    file: Option<Arc<File>>,
    lines: String,
}

impl FileSink {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), file: None, lines: String::new() }
    }
}

impl Bolt<u64> for FileSink {
    type Out = ();

    fn is_blocking(&self) -> bool {
        true
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        let path = self.directory.join(format!("primes-{}.txt", cx.task_index()));
        let file = fs::create_dir_all(&self.directory)
            .and_then(|()| File::options().create(true).append(true).open(&path))
            .map_err(|error| format!("cannot open {}: {error}", path.display()))?;
        self.file = Some(file.into());
        Ok(())
    }

    fn execute(&mut self, prime: u64, _: &mut Output<()>) -> Outcome {
        Ok(writeln!(self.lines, "{prime}")?)
    }

    /// The primes are acked only after this call succeeds.
    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        self.file.as_deref().ok_or("not open")?.write_all(self.lines.as_bytes())?;
        self.lines.clear();
        Ok(())
    }
}
