//! Storm's prime-number topology: a spout counts, and a bolt keeps the primes. Every number is acked.
//!
//! It runs in this process, or with `--submit` on a Storm cluster.

mod append;
mod prime;
mod storm;
#[path = "../support/mod.rs"]
mod support;

use std::io::{Write, stdout};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread::available_parallelism;

use spoutline::{Bolt, Config, Outcome, Output, Spout, Topology, sink, spout};

/// Prints the primes in a range, one a line, in any order.
#[derive(clap::Parser)]
struct Flags {
    /// The last number to test
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    limit: u64,
    /// The first number to test
    #[arg(long, value_name = "N", default_value_t = 1)]
    from: u64,
    /// Ignore the limit, and run until interrupted
    #[arg(long)]
    forever: bool,
    /// Tasks for the bolt [default: one a core, or on Storm one a worker]
    #[arg(long, value_name = "N")]
    tasks: Option<usize>,
    /// Print only the number of primes
    #[arg(long)]
    count: bool,
    /// Test by trial division, as the Storm original does, instead of by Miller-Rabin
    #[arg(long)]
    trial_division: bool,
    /// Fail the first attempt at each multiple of K, to demonstrate replays
    #[arg(long, value_name = "K")]
    fail_every: Option<NonZeroU64>,
    /// Append each task's primes to a separate file in DIR
    #[arg(long, value_name = "DIR", conflicts_with = "count", overrides_with = "output")]
    output: Option<PathBuf>,
    #[command(flatten)]
    storm: storm::Flags,
}

#[derive(Clone)]
struct PrimeBolt {
    is_prime: fn(u64) -> bool,
    fail_every: Option<NonZeroU64>,
}

impl Bolt<u64> for PrimeBolt {
    type Out = u64;

    fn execute(&mut self, n: u64, out: &mut Output<u64>) -> Outcome {
        if self.fail_every.is_some_and(|k| n % k == 0) && out.attempt() == 1 {
            return Err("failed on purpose".into());
        }
        if (self.is_prime)(n) {
            out.emit(n);
        }
        Ok(())
    }
}

fn build_topology(flags: &Flags) -> Outcome<Topology> {
    let numbers = flags.from..=if flags.forever { u64::MAX } else { flags.limit };
    let is_prime = if flags.trial_division { prime::by_trial_division } else { prime::is_prime };
    // An ack takes milliseconds to cross a cluster, so far more numbers must be pending.
    let (tasks, max_pending) = match flags.storm.workers() {
        Some(workers) => (flags.tasks.unwrap_or(workers), 250_000),
        None => (flags.tasks.unwrap_or(available_parallelism()?.get()), 5_000),
    };

    let topology = Topology::new("primes");
    let primes = topology
        // No timeout: a reader that pauses, or trial division near 2^64, must not cause a replay and so a repeat.
        .spout("numbers", spout::iter(numbers).reliable().max_pending(max_pending).timeout(None))
        .portable()
        .shuffle()
        .tasks(tasks)
        .bolt("prime", PrimeBolt { is_prime, fail_every: flags.fail_every })
        .tasks(tasks);
    match &flags.output {
        Some(directory) => primes.sink("append", append::FileSink::new(directory)),
        None if flags.count => primes.sink("count", sink::discard()),
        None => primes.sink("print", sink::stdout()),
    }
    Ok(topology)
}

fn run(flags: Flags) -> Outcome {
    if flags.storm.workers().is_some() {
        return flags.storm.run(flags.output.as_deref(), || build_topology(&flags));
    }
    let job = build_topology(&flags)?.start(Config::default())?;
    support::drain_on_signal(&job)?;
    let report = job.join()?;

    let (numbers, primes) = (&report.stages[0], report.stages[1].emitted);
    if flags.count {
        writeln!(stdout(), "{primes}")?;
    }
    let (acked, failed, latency) = (numbers.acked, numbers.failed, &numbers.latency);
    let rate = acked as f64 / report.elapsed.as_secs_f64();
    support::print_status(format_args!(
        "acked={acked} failed={failed} primes={primes} rate={rate:.0}/s latency: {latency:?}"
    ));
    Ok(())
}

fn main() -> ExitCode {
    support::main(run)
}
