//! Rounds of work for a topology that stays up, so that its JVMs are warm. They are ordered and checked through files.
//!
//! The spout takes a file `round`, and writes the time that it took to `done` once all is emitted and acked.
//! Each bolt task keeps its totals in `counts-N`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Every round draws its numbers evenly from up to here.
pub const LIMIT: u64 = 20_000_000;

#[derive(Clone, Copy, Default)]
pub struct Round {
    pub count: u64,
    /// It takes one block of 1,000 numbers in every `stride`.
    pub stride: u64,
    /// Whether the bolts test the numbers, or only count them.
    pub tests: bool,
    pub acked: bool,
    /// Numbers a second, or 0 for as many as can be.
    pub rate: u64,
}

impl Round {
    /// One in `stride` of the numbers up to [`LIMIT`], with the same mix of cheap and dear ones as all of them.
    pub fn primes(stride: u64) -> Self {
        Self { count: LIMIT / stride, stride, tests: true, acked: true, rate: 0 }
    }

    /// Primes at `rate` numbers a second.
    pub fn paced(rate: f64, duration: Duration) -> Self {
        Self { count: (rate * duration.as_secs_f64()) as u64, rate: rate as u64, ..Self::primes(1) }
    }

    pub fn bare(count: u64, acked: bool) -> Self {
        Self { count, stride: 1, tests: false, acked, rate: 0 }
    }

    pub fn number(self, nth: u64) -> u64 {
        match self.rate {
            0 => nth / 1_000 * 1_000 * self.stride + nth % 1_000 + 1,
            // The numbers of `jobs::primes_latency`.
            _ => nth * 1_000_003 % LIMIT + 1,
        }
    }

    /// How many primes the bolts must find.
    pub fn expected(self) -> u64 {
        static IS_PRIME: LazyLock<Vec<bool>> = LazyLock::new(|| {
            let mut is_prime: Vec<_> = (0..=LIMIT).map(|n| n > 1).collect();
            for n in 2..=LIMIT.isqrt() as usize {
                if is_prime[n] {
                    is_prime[n * n..].iter_mut().step_by(n).for_each(|multiple| *multiple = false);
                }
            }
            is_prime
        });
        let tested = if self.tests { 0..self.count } else { 0..0 };
        tested.filter(|&nth| IS_PRIME[self.number(nth) as usize]).count() as u64
    }

    /// The round that has been ordered in `folder`, if any.
    pub fn take(folder: &Path) -> Option<Self> {
        let [count, stride, tests, acked, rate] = read(&folder.join("round"))?;
        fs::remove_file(folder.join("round")).unwrap();
        Some(Self { count, stride, tests: tests == 1, acked: acked == 1, rate })
    }
}

pub fn publish(folder: &Path, name: &str, text: String) {
    let draft = folder.join(format!(".{name}"));
    fs::write(&draft, text).and_then(|()| fs::rename(draft, folder.join(name))).unwrap();
}

fn read<const N: usize>(file: &Path) -> Option<[u64; N]> {
    let text = fs::read_to_string(file).ok()?;
    text.split(' ').map(|n| n.parse().unwrap()).collect::<Vec<_>>().try_into().ok()
}

/// What a round came to.
pub struct Figures {
    /// Millions of numbers a second.
    pub rate: f64,
    /// CPU nanoseconds a number: in the workers' JVMs, in the spout's child, and in the bolts' children.
    pub cpu: [f64; 3],
}

/// A topology on the cluster. Its workers are stopped between its rounds, since even idle ones keep a core busy.
pub struct Resident {
    folder: PathBuf,
    /// The workers, the spout's child and the bolts' children.
    processes: [Vec<String>; 3],
}

impl Resident {
    /// Has `run` submit the topology `name`, and write its process ids to a folder of that name.
    pub fn submit(work: &Path, name: &str) -> Self {
        let status = Command::new("benches/peers/storm/run").arg("--submit").arg(work).arg(name).status();
        assert!(status.unwrap().success(), "{name} did not start");
        let folder = work.join(name);
        let ids = |name| fs::read_to_string(folder.join(name)).unwrap().lines().map(Into::into).collect();
        let resident = Self { processes: ["workers", "spouts", "bolts"].map(ids), folder };
        resident.signal("-STOP");
        resident
    }

    pub fn run(&self, round: Round) -> Figures {
        let (before, expected, done) = (self.counts(), round.expected(), self.folder.join("done"));
        self.signal("-CONT");
        sleep(Duration::from_millis(200));
        let Round { count, stride, tests, acked, rate } = round;
        let (cpu, started) = (self.cpu(), Instant::now());
        publish(&self.folder, "round", format!("{count} {stride} {} {} {rate}", u8::from(tests), u8::from(acked)));
        let wait = |is_over: &dyn Fn() -> bool| {
            while !is_over() {
                assert!(started.elapsed().as_secs() < 60, "a round in {:?} did not end", self.folder);
                sleep(Duration::from_millis(5));
            }
        };
        wait(&|| done.exists());
        let used = self.cpu();
        wait(&|| self.counts()[0] >= before[0] + count);
        self.signal("-STOP");
        assert_eq!(self.counts(), [before[0] + count, before[1] + expected], "in {:?}", self.folder);
        let [nanoseconds] = read(&done).unwrap();
        fs::remove_file(done).unwrap();
        Figures {
            rate: count as f64 / nanoseconds as f64 * 1e3,
            cpu: [0, 1, 2].map(|at| (used[at] - cpu[at]) as f64 / count as f64),
        }
    }

    /// Runs a paced round, and gives the nanoseconds from when each number was due to its ack.
    pub fn latencies(&self, round: Round) -> harness::Histogram<u64> {
        self.run(round);
        let (mut histogram, bytes) = (harness::histogram(), fs::read(self.folder.join("latencies")).unwrap());
        bytes.as_chunks().0.iter().for_each(|time| histogram += u64::from_be_bytes(*time));
        histogram
    }

    /// The numbers and the primes that the bolts have seen in all.
    fn counts(&self) -> [u64; 2] {
        let files = fs::read_dir(&self.folder).unwrap().map(Result::unwrap);
        let files = files.filter(|file| file.file_name().to_string_lossy().starts_with("counts-"));
        files.filter_map(|file| read(&file.path())).fold([0, 0], |sum, [seen, primes]| [sum[0] + seen, sum[1] + primes])
    }

    /// CPU nanoseconds so far, from the kernel's ticks of 10 ms.
    fn cpu(&self) -> [u64; 3] {
        let ticks = |id: &String| -> u64 {
            let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
            stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
        };
        self.processes.each_ref().map(|ids| ids.iter().map(ticks).sum::<u64>() * 10_000_000)
    }

    fn signal(&self, signal: &str) {
        send(signal, &self.processes.concat());
    }
}

/// Stops ZooKeeper, Nimbus and the supervisor, whose process ids `run` has passed, for work that needs no cluster.
pub fn without_daemons<T>(work: impl FnOnce() -> T) -> T {
    let daemons: Vec<_> = std::env::var("DAEMONS").unwrap().lines().map(Into::into).collect();
    send("-STOP", &daemons);
    let result = work();
    send("-CONT", &daemons);
    result
}

fn send(signal: &str, processes: &[String]) {
    assert!(Command::new("kill").arg(signal).args(processes).status().unwrap().success());
}
