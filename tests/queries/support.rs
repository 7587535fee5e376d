//! The topology that the tests share: a total for each key, followed by windows.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use spoutline::testing::TestJob;
use spoutline::window::{Aggregate, PendingQuery, Query, QueryError, WindowQuery, Windowed};
use spoutline::{Config, Stream};

pub use crate::wait::TEST_TIMEOUT;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub id: u32,
    pub key: String,
    pub at: i64,
}

pub fn create_event(id: u32, key: &str, at: i64) -> Event {
    Event { id, key: key.into(), at }
}

/// Lists the ids of a window's events, so that a missing or repeated event is visible.
#[derive(Clone)]
struct ListIds;

impl Aggregate<Event> for ListIds {
    type State = Vec<u32>;
    type Out = Vec<u32>;

    fn start(&self, event: &Event) -> Vec<u32> {
        vec![event.id]
    }

    fn merge(&self, ids: &mut Vec<u32>, other: &Vec<u32>) {
        ids.extend(other);
    }

    fn finish(&self, mut ids: Vec<u32>) -> Vec<u32> {
        ids.sort_unstable();
        ids
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Sliding { length: i64, slide: i64 },
    Sessions { gap: i64 },
    Count { length: u32, slide: u32 },
}

pub const TUMBLING: Shape = Shape::Sliding { length: 1_000, slide: 1_000 };

pub type Row = Windowed<String, Vec<u32>>;

#[derive(Clone, Default)]
pub struct Queries {
    /// The number of events of each key.
    pub totals: Query<String, u64>,
    pub windows: WindowQuery<String, Vec<u32>>,
}

impl Queries {
    pub fn add_totals(&self, events: Stream<Event>, task_count: usize) -> Stream<Event> {
        let keyed = events.key_by_ref(|event| &event.key).tasks(task_count).named("totals");
        keyed.queryable(&self.totals).map_with_state(Duration::MAX, |total, event| {
            *total += 1;
            event
        })
    }

    /// Returns the results, and the ids of the rejected events.
    pub fn add_windows(&self, events: Stream<Event>, shape: Shape, task_count: usize) -> (Stream<Row>, Stream<u32>) {
        let keyed = events.event_time(|event| event.at).lag(Duration::ZERO).key_by_ref(|event| &event.key);
        let keyed = keyed.tasks(task_count).named("windows");
        let windows = match shape {
            Shape::Sliding { length, slide } => keyed.sliding(to_duration(length), to_duration(slide)),
            Shape::Sessions { gap } => keyed.sessions(to_duration(gap)),
            Shape::Count { length, slide } => keyed.sliding_count(length, slide),
        };
        let (rows, late) = windows.queryable(&self.windows).aggregate_with_late(ListIds);
        (rows, late.map(|late| late.event.id))
    }
}

pub fn to_duration(millis: i64) -> Duration {
    Duration::from_millis(millis as u64)
}

pub fn create_config() -> Config {
    Config::default().pinning(false)
}

/// Runs `job` until it is idle, and returns the result of `pending` if it has one.
pub fn run_query<V>(job: &mut TestJob, mut pending: PendingQuery<String, V>) -> Option<Result<V, QueryError>> {
    job.run();
    pending.try_take()
}
