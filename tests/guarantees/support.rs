use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use spoutline::testing::TestJob;
use spoutline::window::Windowed;
use spoutline::{Bolt, Config, Outcome, Output, Stream, Topology};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);

/// The virtual time of day at the start of a job, in epoch milliseconds.
pub const START: i64 = 1_800_000_000_000;

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn start_job(topology: Topology, seed: u64) -> TestJob {
    start_job_with(topology, seed, Config::default())
}

pub fn start_durable_job(topology: Topology, state_dir: &Path) -> TestJob {
    start_job_with(topology, 0, Config::default().state_dir(state_dir))
}

pub fn start_job_with(topology: Topology, seed: u64, config: Config) -> TestJob {
    TestJob::with(topology, seed, config, SystemTime::UNIX_EPOCH + millis(START as u64)).unwrap()
}

/// Counts timestamps in tumbling windows of 1 s.
pub fn count_per_second(timestamps: Stream<i64>) -> Stream<Windowed<(), u64>> {
    timestamps.event_time(|at| *at).tumbling(SECOND).count()
}

/// The sum of each window's last result.
pub fn sum_last_results<K: Ord + Clone>(rows: &[Windowed<K, u64>]) -> u64 {
    rows.iter().map(|row| ((row.key.clone(), row.start), row.value)).collect::<BTreeMap<_, _>>().values().sum()
}

#[track_caller]
pub fn assert_no_revisions<K, V>(rows: &[Windowed<K, V>]) {
    assert_eq!(rows.iter().filter(|row| row.revision > 0).count(), 0, "rows were revised");
}

/// A check that fails the first attempt at each item that `is_flaky` accepts.
pub fn fail_once<T: Copy + Eq + std::hash::Hash>(
    is_flaky: fn(T) -> bool,
) -> impl FnMut(T) -> Result<T, &'static str> + Clone {
    let seen = Arc::new(Mutex::new(HashSet::new()));
    move |item| if is_flaky(item) && seen.lock().insert(item) { Err("first attempt") } else { Ok(item) }
}

/// A sink that stores its input, unless it is down or its input is bad.
pub struct FlakySink<T>(Arc<FlakyState<T>>);

struct FlakyState<T> {
    is_down: AtomicBool,
    attempt_count: AtomicU64,
    is_bad: Mutex<fn(&T) -> bool>,
    stored: Mutex<Vec<T>>,
}

impl<T> FlakySink<T> {
    pub fn new() -> Self {
        let (is_down, attempt_count, stored) = Default::default();
        Self(Arc::new(FlakyState { is_down, attempt_count, is_bad: Mutex::new(|_| false), stored }))
    }

    pub fn set_down(&self, is_down: bool) {
        self.0.is_down.store(is_down, SeqCst);
    }

    pub fn reject_if(&self, is_bad: fn(&T) -> bool) {
        *self.0.is_bad.lock() = is_bad;
    }

    pub fn get_attempt_count(&self) -> u64 {
        self.0.attempt_count.load(SeqCst)
    }

    pub fn get_stored(&self) -> Vec<T>
    where
        T: Clone,
    {
        self.0.stored.lock().clone()
    }

    /// Stores `item`, or fails as the sink would.
    pub fn store(&self, item: T) -> Outcome {
        self.0.attempt_count.fetch_add(1, SeqCst);
        if self.0.is_down.load(SeqCst) {
            return Err("the store is down".into());
        } else if (self.0.is_bad.lock())(&item) {
            return Err("the item is bad".into());
        }
        self.0.stored.lock().push(item);
        Ok(())
    }
}

impl<T> Clone for FlakySink<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + 'static> Bolt<T> for FlakySink<T> {
    type Out = ();

    fn execute(&mut self, item: T, _: &mut Output<()>) -> Outcome {
        self.store(item)
    }
}

/// A sink that takes no input while it is closed, as one that blocks would.
#[derive(Clone, Default)]
pub struct GatedSink {
    is_closed: Arc<AtomicBool>,
    waker: Arc<Mutex<Option<std::task::Waker>>>,
    pub received: Arc<AtomicU64>,
}

impl GatedSink {
    pub fn set_closed(&self, is_closed: bool) {
        self.is_closed.store(is_closed, SeqCst);
        self.waker.lock().iter().for_each(std::task::Waker::wake_by_ref);
    }
}

impl<T> Bolt<T> for GatedSink {
    type Out = ();

    fn open(&mut self, cx: &mut spoutline::Context) -> Outcome {
        *self.waker.lock() = Some(cx.waker());
        Ok(())
    }

    fn ready(&mut self) -> bool {
        !self.is_closed.load(SeqCst)
    }

    fn execute(&mut self, _: T, _: &mut Output<()>) -> Outcome {
        self.received.fetch_add(1, SeqCst);
        Ok(())
    }
}

pub fn sort<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}
