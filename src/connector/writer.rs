//! The sink that writes lines.

use std::fmt::{Display, Write as _};
use std::io::{self, Stdout, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Bolt, Outcome, Output};

/// Writes each tuple's `Display` form to standard output, as a line. See [`writer()`].
pub fn stdout() -> Writer<Stdout> {
    writer(io::stdout())
}

/// Writes each tuple's `Display` form to `to`, as a line. It is a blocking stage, and needs no `BufWriter`.
///
/// A tuple is acked once it is written and flushed. A write error stops the job, and is the error's `source`.
/// Several tasks share the writer and never split a line.
pub fn writer<W: Write>(to: W) -> Writer<W> {
    Writer { destination: Arc::new(Mutex::new(to)), lines: String::new() }
}

/// The sink that [`writer()`] makes.
pub struct Writer<W> {
    destination: Arc<Mutex<W>>,
    lines: String,
}

impl<W> Clone for Writer<W> {
    fn clone(&self) -> Self {
        Self { destination: self.destination.clone(), lines: String::new() }
    }
}

impl<T: Display, W: Write + Send + 'static> Bolt<T> for Writer<W> {
    type Out = ();

    fn is_blocking(&self) -> bool {
        true
    }

    fn execute(&mut self, item: T, _: &mut Output<()>) -> Outcome {
        let old_len = self.lines.len();
        Ok(writeln!(self.lines, "{item}").inspect_err(|_| self.lines.truncate(old_len))?)
    }

    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        if !self.lines.is_empty() {
            let mut destination = self.destination.lock();
            destination.write_all(self.lines.as_bytes())?;
            destination.flush()?;
            self.lines.clear();
        }
        Ok(())
    }
}

opaque_debug!(Writer<W>);
