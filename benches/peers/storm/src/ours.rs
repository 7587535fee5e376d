//! Our topology on the cluster, where it takes rounds.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jobs::prime::by_trial_division;
use spoutline::{Bolt, Context, Emitter, Next, Outcome, Output, Spout, Topology};

use crate::rounds::{Round, publish};

/// Emits each round's numbers, negated if they are only to be counted.
struct Numbers {
    folder: PathBuf,
    round: Round,
    emitted: u64,
    acked: u64,
    started: Instant,
}

impl Spout for Numbers {
    type Item = i64;

    fn open(&mut self, _: &mut Context) -> Outcome {
        publish(&self.folder, "spouts", std::process::id().to_string());
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<i64>) -> Outcome<Next> {
        if self.acked == self.round.count
            && let Some(round) = Round::take(&self.folder)
        {
            (self.round, self.emitted, self.acked, self.started) = (round, 0, 0, Instant::now());
        }
        let (round, sign) = (self.round, if self.round.tests { 1 } else { -1 });
        let nths = self.emitted..round.count.min(self.emitted + out.room() as u64);
        self.emitted = nths.end;
        out.emit_all(nths.map(|nth| sign * round.number(nth) as i64));
        Ok(if self.emitted < round.count { Next::More } else { Next::At(out.now() + Duration::from_millis(2)) })
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.acked += ids.end - ids.start;
        if self.acked == self.round.count {
            publish(&self.folder, "done", self.started.elapsed().as_nanos().to_string());
        }
    }
}

#[derive(Clone, Default)]
struct Tester {
    folder: PathBuf,
    file: String,
    seen: u64,
    primes: u64,
    published: Option<u64>,
}

impl Bolt<i64> for Tester {
    type Out = ();

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.file = format!("counts-{}", cx.task_index());
        cx.tick_every(Duration::from_millis(50));
        Ok(())
    }

    fn execute(&mut self, n: i64, _: &mut Output<()>) -> Outcome {
        self.seen += 1;
        self.primes += u64::from(u64::try_from(n).is_ok_and(by_trial_division));
        Ok(())
    }

    fn tick(&mut self, _: &mut Output<()>) -> Outcome {
        if self.published.replace(self.seen) != Some(self.seen) {
            publish(&self.folder, &self.file, format!("{} {}", self.seen, self.primes));
        }
        Ok(())
    }
}

/// The `primes` example's topology and settings.
pub fn for_cluster(folder: &Path) -> Outcome<Topology> {
    let numbers =
        Numbers { folder: folder.into(), round: Round::default(), emitted: 0, acked: 0, started: Instant::now() };
    let topology = Topology::new("primes");
    topology
        .spout("numbers", numbers.reliable().max_pending(250_000).timeout(None))
        .portable()
        .shuffle()
        .tasks(2)
        .sink("prime", Tester { folder: folder.into(), ..Tester::default() });
    Ok(topology)
}
