//! Reserves standard input and output for the multilang protocol, and forwards what the program prints as Storm `log`
//! messages.
//!
//! Standard error is redirected too. Storm drains it only after its own writes, so a full pipe could deadlock the
//! child.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::Receiver;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::outbox::Outbox;

/// In bytes. A longer line is split into several log messages.
const MAX_LINE_BYTES: u64 = 4096;

/// Redirects file descriptors 1 and 2 to Storm's log. When it is dropped, both point to the original standard error.
pub(super) struct Console {
    stderr: OwnedFd,
    /// Disconnects when the forwarding thread has read all output.
    drained: Receiver<()>,
}

impl Console {
    /// Returns the console and the original standard input and output. Standard input then reads from `/dev/null`.
    pub(super) fn redirect(outbox: Arc<Outbox>) -> io::Result<(Self, File, File)> {
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        let output = io::stdout().as_fd().try_clone_to_owned()?;
        let stderr = io::stderr().as_fd().try_clone_to_owned()?;
        let ((pipe_reader, pipe_writer), (drain_guard, drained)) = (io::pipe()?, crossbeam_channel::bounded(0));
        thread::Builder::new().name("spoutline-console".into()).spawn(move || {
            forward_to_log(pipe_reader, &outbox);
            drop(drain_guard);
        })?;
        dup2_stdin(File::open("/dev/null")?)?;
        dup2_stdout(&pipe_writer)?;
        dup2_stderr(&pipe_writer)?;
        Ok((Self { stderr, drained }, input.into(), output.into()))
    }
}

fn forward_to_log(pipe_reader: PipeReader, outbox: &Outbox) {
    let (mut pipe_reader, mut line) = (BufReader::new(pipe_reader), Vec::new());
    while pipe_reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
        outbox.log(String::from_utf8_lossy(line.trim_ascii_end()));
        line.clear();
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let _ = io::stdout().flush();
        let _ = dup2_stdout(&self.stderr).and(dup2_stderr(&self.stderr));
        // Wait with a timeout: a subprocess of the user's may still have the pipe open.
        let _ = self.drained.recv_timeout(Duration::from_secs(1));
    }
}
