//! The protocol loop of a shell spout or a shell bolt. It runs until Storm closes the child's input.
//!
//! Storm kills a worker whose child exits, so the loop continues after the job has finished successfully.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IsTerminal, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{process, thread};

use super::console::Console;
use super::in_flight_batches::InFlightBatches;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::protocol::{self, Command, Handshake, Message};
use super::sender::MIN_PROGRESS_INTERVAL;
use super::status_reporter::StatusReporter;
use crate::base::time::Clock;
use crate::cluster::errors::io_error;
use crate::runtime::Plan;
use crate::topology::graph::Nodes;
use crate::topology::wiring::Wiring;
use crate::{Config, Error, ErrorKind, Idle, Job, JobHandle, Outcome};

/// The interval at which an idle bolt checks whether its job has ended.
const JOB_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The default job configuration. Children share a host with each other and Storm, so they neither pin nor spin.
pub(in crate::cluster) fn default_config() -> Config {
    Config::default().pinning(false).idle(Idle::Park)
}

/// Starts the tasks of `nodes` that `wiring` assigns to this process.
pub(super) fn start_job(name: String, nodes: Nodes, wiring: Wiring, config: &Config) -> Result<Job, Error> {
    Job::start(Plan::new(name, nodes.wire(wiring), Default::default(), config, Clock::real())?, config)
}

pub(super) struct Shell {
    pub(super) handshake: Handshake,
    pub(super) outbox: Arc<Outbox>,
    /// `None` once the reader thread owns it.
    input: Option<BufReader<File>>,
    output: BufWriter<File>,
    console: Option<Console>,
    status: StatusReporter,
}

/// Aborts the job when dropped, because Storm can get no more acks. `handle` outlives the job, for reports.
struct JobGuard {
    job: Option<Job>,
    handle: JobHandle,
}

impl JobGuard {
    fn new(job: Job) -> Self {
        Self { handle: job.handle(), job: Some(job) }
    }

    /// Returns whether the job has ended, or its error. An `ErrorKind::Lost` is only reported to Storm, not returned,
    /// so that the worker is not restarted.
    fn has_ended(&mut self, outbox: &Outbox) -> Result<bool, Error> {
        match self.job.take_if(|_| self.handle.is_finished()).map(Job::join) {
            Some(Err(error)) if error.kind() != ErrorKind::Lost => return Err(error),
            Some(Err(lost)) => outbox.push_command(Command::Error { msg: lost.to_string() }),
            _ => {}
        }
        Ok(self.job.is_none())
    }
}

impl Drop for JobGuard {
    fn drop(&mut self) {
        let _ = self.job.take().map(Job::abort);
    }
}

impl Shell {
    /// Redirects the standard streams, and reads the handshake.
    pub(super) fn open() -> Result<Self, Error> {
        if io::stdin().is_terminal() {
            return Err(Error::config(
                "cluster: standard input is a terminal; this program must be started by a Storm worker",
            ));
        }
        let outbox = Arc::<Outbox>::default();
        let (console, input, output) =
            Console::redirect(outbox.clone()).map_err(io_error("redirect standard output"))?;
        let mut input = BufReader::new(input);
        let handshake: Handshake = protocol::read_json(&mut input)
            .and_then(|handshake| Ok(handshake.ok_or("the input has ended")?))
            .map_err(io_error("read Storm's handshake"))?;
        // Storm's supervisor kills the processes that have a file in `pid_dir`.
        let pid_file = handshake.pid_dir.join(process::id().to_string());
        File::create(&pid_file).map_err(io_error(format!("create {}", pid_file.display())))?;
        let metric = handshake.conf.get("spoutline.metric").and_then(|name| name.as_str());
        let status = StatusReporter::new(metric.map(Into::into));
        let output = BufWriter::with_capacity(64 << 10, output);
        Ok(Self { handshake, outbox, input: Some(input), output, console: Some(console), status })
    }

    /// Replies to the handshake. Storm has no timeout for the reply, so callers start the job first.
    fn send_pid(&mut self) -> io::Result<()> {
        // The leading newline terminates any partial line that the program printed before the redirection.
        write!(self.output, "\n{{\"pid\":{}}}\nend\n", process::id())?;
        self.output.flush()
    }

    /// Runs as a shell spout, replying to each command without blocking. Calls `set_active` on activation and
    /// deactivation.
    pub(super) fn run_spout(
        mut self,
        job: Result<Job, Error>,
        mut batches: InFlightBatches,
        set_active: impl Fn(bool),
    ) -> Result<(), Error> {
        let mut running = job.inspect(Job::pause).map(JobGuard::new);
        let (outbox, mut written) = (self.outbox.clone(), self.send_pid());
        while written.is_ok()
            && let Some(input) = &mut self.input
            && let Some(message) = protocol::read_message(input).map_err(io_error("read from Storm"))?
        {
            // Storm reads a spout's output only after sending a command, so an error is reported here.
            let job = match running.and_then(|mut job| job.has_ended(&outbox).map(|_| job)) {
                Ok(job) => job,
                Err(error) => return self.report_fatal_error(error),
            };
            let now = Instant::now();
            match &*message.command {
                "activate" => {
                    job.handle.resume();
                    set_active(true);
                }
                "deactivate" => {
                    set_active(false);
                    job.handle.pause();
                }
                "ack" => batches.handle_result(&message.id, true, &mut outbox.state.lock(), now),
                "fail" => batches.handle_result(&message.id, false, &mut outbox.state.lock(), now),
                _ => {}
            }
            self.status.report_if_due(&job.handle, Some(batches.resent_count), &outbox, now);
            let commands = outbox.update(|state| {
                batches.send_batches(state, now);
                state.send_progress(now);
                state.take_commands()
            });
            written = self.write(commands.iter().chain([&Command::Sync]));
            running = Ok(job);
        }
        running.map(drop)
    }

    /// Runs as a shell bolt: a reader thread passes Storm's tuples to `dispatch`, and this thread writes the outbox.
    ///
    /// `restart` creates a new job if tuples arrive after the previous job has ended.
    pub(super) fn run_bolt(
        mut self,
        job: Result<Job, Error>,
        inbox: &Inbox,
        dispatch: impl FnMut(Message) -> Outcome + Send + 'static,
        restart: impl Fn() -> Result<Job, Error>,
    ) -> Result<(), Error> {
        let job = job.map(JobGuard::new);
        if self.send_pid().is_err() {
            return job.map(drop);
        }
        job.and_then(|job| {
            self.spawn_reader(dispatch)?;
            self.run_writer(job, inbox, restart)
        })
        .or_else(|error| self.report_fatal_error(error))
    }

    /// Spawns the reader thread. If the job fails, the thread stays blocked in its read until the program exits.
    fn spawn_reader(&mut self, mut dispatch: impl FnMut(Message) -> Outcome + Send + 'static) -> Result<(), Error> {
        let (Some(mut input), outbox) = (self.input.take(), self.outbox.clone()) else {
            return Ok(());
        };
        let reader = move || {
            let mut read_all = || {
                while let Some(message) = protocol::read_message(&mut input)? {
                    match &*message.stream {
                        "__heartbeat" => outbox.push_command(Command::Sync),
                        _ => dispatch(message)?,
                    }
                }
                Ok(())
            };
            let outcome = read_all();
            outbox.update(|state| state.input_result = Some(outcome));
        };
        let spawned = thread::Builder::new().name("spoutline-storm".into()).spawn(reader);
        spawned.map(drop).map_err(io_error("start a thread"))
    }

    /// Writes the outbox to Storm until the input ends, a write fails or the job fails.
    fn run_writer(
        &mut self,
        mut job: JobGuard,
        inbox: &Inbox,
        restart: impl Fn() -> Result<Job, Error>,
    ) -> Result<(), Error> {
        let outbox = self.outbox.clone();
        loop {
            if job.has_ended(&outbox)? && inbox.reopen() {
                outbox.state.lock().reset();
                job = JobGuard::new(restart()?);
            }
            let now = Instant::now();
            if self.status.report_if_due(&job.handle, None, &outbox, now) && inbox.is_full() {
                // The reader thread is blocked and cannot see heartbeats, so send a `sync` unprompted.
                outbox.push_command(Command::Sync);
            }
            let mut state = outbox.state.lock();
            state.send_anchored(now);
            let timeout = if state.send_progress(now) { MIN_PROGRESS_INTERVAL } else { JOB_POLL_INTERVAL };
            let commands = state.take_commands();
            if !commands.is_empty() {
                drop(state);
                if self.write(&commands).is_err() {
                    return Ok(());
                }
            } else if let Some(outcome) = state.input_result.take() {
                drop(state);
                return outcome.map_err(io_error("read from Storm"));
            } else {
                outbox.changed.wait_for(&mut state, timeout);
            }
        }
    }

    /// Flushes the remaining log lines, reports `error` to Storm, and returns it.
    fn report_fatal_error(&mut self, error: Error) -> Result<(), Error> {
        self.console = None;
        let mut commands = self.outbox.state.lock().take_commands();
        commands.extend([Command::Error { msg: error.to_string() }, Command::Sync]);
        let _ = self.write(&commands);
        Err(error)
    }

    /// Writes and flushes `commands`. An error means that the Storm worker has exited.
    fn write<'a>(&mut self, commands: impl IntoIterator<Item = &'a Command>) -> io::Result<()> {
        commands.into_iter().try_for_each(|command| protocol::write_command(&mut self.output, command))?;
        self.output.flush()
    }
}
