//! Single cases on the test kit: outages, pauses, limits and the lifecycle.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, UNIX_EPOCH};

use spoutline::sink::{self, OutputHandle};
use spoutline::testing::{Feed, TestJob, feed};
use spoutline::window::{KeyState, Process, Query, QueryError, WindowQuery, Windowed};
use spoutline::{Config, Outcome, Output, Spout, Topology, spout};

use crate::support::{Event, Queries, Row, Shape, TUMBLING, create_event, run_query};

struct Fixture {
    input: Feed<Event>,
    queries: Queries,
    /// The sink takes one result, and then applies back-pressure until this is read.
    output: OutputHandle<Row>,
    job: TestJob,
}

impl Fixture {
    fn start(shape: Shape, config: Config) -> Self {
        let ((input, spout), (output, sink), queries) = (feed(), sink::output(1), Queries::default());
        let topology = Topology::new("stepped");
        let events = queries.add_totals(topology.spout("events", spout.reliable()), 1);
        let (rows, late) = queries.add_windows(events, shape, 1);
        rows.sink("rows", sink);
        late.sink("rejected", sink::discard());
        let job = TestJob::with(topology, 1, config, UNIX_EPOCH + Duration::from_secs(1_000)).unwrap();
        Self { input, queries, output, job }
    }

    fn get_total(&mut self, key: &str) -> Option<Result<u64, QueryError>> {
        run_query(&mut self.job, self.queries.totals.get_async(key))
    }

    fn get_rows(&mut self, key: &str) -> Vec<Row> {
        run_query(&mut self.job, self.queries.windows.get_async(key)).expect("the query has a result").unwrap()
    }
}

#[test]
fn windows_include_partial_aggregates_and_unemitted_revisions() {
    let mut fixture = Fixture::start(TUMBLING, Config::default());
    let create_row = |start, ids: &[u32]| Windowed::new("a".to_owned(), start, start + 1_000, ids.to_vec());
    fixture.input.send(create_event(0, "a", 500));
    assert_eq!(fixture.get_rows("a"), [create_row(0, &[0]).with_final(false)]);
    assert_eq!(fixture.job.report().stage("windows").unwrap().received, 0, "the query must not flush the input stage");

    fixture.input.send(create_event(1, "a", 1_500));
    fixture.job.run();
    // The first revision is emitted at once, and the second waits for the revision interval.
    for (id, ids) in [(2, vec![0, 2]), (3, vec![0, 2, 3])] {
        fixture.input.send(create_event(id, "a", 600));
        fixture.job.run();
        let open = create_row(1_000, &[1]).with_final(false);
        assert_eq!(fixture.get_rows("a"), [create_row(0, &ids).with_revision(1), open]);
    }
    assert_eq!((fixture.get_rows("absent"), fixture.get_total("absent")), (Vec::new(), Some(Ok(0))));
}

#[test]
fn every_key_is_readable_while_a_blocked_sink_interrupts_a_closing_window() {
    for (length, key_count) in [(1_000, 200), (2_000, 2_500)] {
        let mut fixture = Fixture::start(Shape::Sliding { length, slide: 1_000 }, Config::default().batch_size(16));
        (0..key_count).for_each(|id| _ = fixture.input.send(create_event(id, &id.to_string(), 500)));
        fixture.job.run();
        fixture.input.send(create_event(key_count, "last", 1_000));
        fixture.job.run();
        let mut pending: Vec<_> = (0..key_count).map(|id| fixture.queries.windows.get_async(&id.to_string())).collect();
        fixture.job.run();
        let mut closed_count = 0;
        for (id, pending) in (0..).zip(&mut pending) {
            let rows = pending.try_take().expect("the query has a result").unwrap();
            assert!(rows.len() as i64 == length / 1_000 && rows.iter().all(|row| row.value == [id]), "{rows:?}");
            closed_count += u32::from(rows[0].is_final);
        }
        assert!(0 < closed_count && closed_count < key_count, "{closed_count} windows have closed");
        assert_eq!(fixture.get_rows("last")[0].value, [key_count]);

        // A late event cannot reach the blocked window. That delays queries of the window, and not of the totals.
        fixture.input.send(create_event(key_count + 1, "0", 0));
        let mut blocked = fixture.queries.windows.get_async("0");
        assert_eq!((fixture.get_total("0"), blocked.try_take()), (Some(Ok(2)), None));
        while !fixture.output.take().is_empty() {
            fixture.job.run();
        }
        assert_eq!(blocked.try_take().unwrap().unwrap()[0].value, [0, key_count + 1]);
    }
}

#[test]
fn paused_job_answers_only_if_no_input_is_queued() {
    let mut fixture = Fixture::start(TUMBLING, Config::default());
    fixture.input.send(create_event(0, "a", 0));
    fixture.job.run();
    fixture.job.handle().pause();
    assert_eq!(fixture.get_total("a"), Some(Ok(1)));

    fixture.input.send(create_event(1, "a", 0));
    let mut pending = fixture.queries.totals.get_async("a");
    fixture.job.run();
    assert_eq!(pending.try_take(), None);
    assert_eq!(fixture.queries.totals.get_timeout("a", Duration::ZERO), Err(QueryError::Timeout));
    fixture.job.handle().resume();
    assert_eq!(run_query(&mut fixture.job, pending), Some(Ok(2)));
}

#[test]
fn query_waits_for_a_retry() {
    let mut fixture = Fixture::start(TUMBLING, Config::default());
    fixture.job.fail_next("totals", 1);
    fixture.input.send(create_event(0, "a", 0));
    fixture.job.run();
    let mut pending = fixture.queries.totals.get_async("a");
    fixture.job.run();
    assert_eq!(pending.try_take(), None);
    fixture.job.advance(Duration::from_millis(100));
    assert_eq!(pending.try_take(), Some(Ok(1)));
}

#[test]
fn query_causes_no_checkpoint() {
    let directory = tempfile::tempdir().unwrap();
    let mut fixture = Fixture::start(TUMBLING, Config::default().state_dir(directory.path()));
    let read_checkpoint = || std::fs::read(directory.path().join("checkpoint")).unwrap();
    fixture.input.send(create_event(0, "a", 0));
    fixture.job.advance(Duration::from_secs(60));
    let checkpoint = read_checkpoint();
    assert_eq!((fixture.get_total("a"), fixture.get_rows("a").len()), (Some(Ok(1)), 1));
    fixture.job.advance(Duration::from_secs(60));
    assert_eq!(read_checkpoint(), checkpoint);
}

#[test]
fn pending_queries_are_limited_and_a_dropped_one_is_not_counted() {
    let mut fixture = Fixture::start(TUMBLING, Config::default());
    let mut pending: Vec<_> = (0..65_536).map(|_| fixture.queries.totals.get_async("")).collect();
    assert_eq!(fixture.queries.totals.get(""), Err(QueryError::TooManyPending));
    pending.truncate(100);
    assert_eq!(fixture.get_total(""), Some(Ok(0)));
    assert!(pending.iter_mut().all(|pending| pending.try_take() == Some(Ok(0))));
}

#[test]
fn drain_answers_pending_queries_and_abort_fails_them() {
    assert_eq!(Query::<u32, u64>::new().get(&7), Err(QueryError::Stopped));
    for (is_abort, expected) in [(false, Ok(1)), (true, Err(QueryError::Stopped))] {
        let Fixture { input, queries, mut job, output: _output } = Fixture::start(TUMBLING, Config::default());
        job.handle().pause();
        input.send(create_event(0, "a", 0));
        let (mut total, mut windows) = (queries.totals.get_async("a"), queries.windows.get_async("a"));
        job.run();
        if is_abort {
            drop(job);
        } else {
            job.drain().unwrap();
        }
        assert_eq!(total.try_take(), Some(expected));
        assert_eq!(windows.try_take().unwrap().map(|rows| rows.len() as u64), expected);
        assert_eq!(queries.totals.get("a"), Err(QueryError::Stopped));
    }
}

#[test]
fn handle_cannot_be_attached_to_two_running_stages() {
    let fixture = Fixture::start(TUMBLING, Config::default());
    let topology = Topology::new("second");
    fixture.queries.add_totals(topology.spout("events", feed().1.reliable()), 1).sink("end", sink::discard());
    let error = TestJob::new(topology, 1).unwrap_err().to_string();
    assert!(error.contains("already attached to another stage"), "{error}");
}

#[derive(Clone)]
struct KeepNumbers;

impl Process<u64, u64> for KeepNumbers {
    type State = Vec<u64>;
    type Out = ();

    fn event(&mut self, number: u64, key: &mut KeyState<u64, Vec<u64>>, _: &mut Output<()>) -> Outcome {
        key.state.push(number);
        Ok(())
    }
}

#[test]
fn projection_of_a_process_is_answered_while_an_unbounded_iterator_runs() {
    let (topology, lengths) = (Topology::new("unbounded"), Query::new());
    let numbers = topology.spout("numbers", spout::iter(0u64..)).key_by(|number| number % 2).tasks(2);
    numbers.queryable_with(&lengths, Vec::len).process(KeepNumbers).sink("end", sink::discard());
    let mut job = TestJob::with(topology, 1, Config::default().batch_size(8), UNIX_EPOCH).unwrap();
    let mut get_length = || {
        let mut pending = lengths.get_async(&1);
        (0..1_000).find_map(|_| (job.step(), pending.try_take()).1).expect("the query has a result").unwrap()
    };
    let results: Vec<usize> = (0..20).map(|_| get_length()).collect();
    assert!(results.is_sorted() && results[0] < results[19], "{results:?}");
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn awaited_query_wakes_its_task_with_the_result() {
    let mut fixture = Fixture::start(TUMBLING, Config::default());
    fixture.input.send(create_event(0, "a", 0));
    let (totals, flag) = (fixture.queries.totals.clone(), Arc::new(WakeFlag::default()));
    let mut future = pin!(async { Ok::<_, QueryError>(totals.get_async("a").await? + totals.get_async("b").await?) });
    let waker = Waker::from(flag.clone());
    let mut context = Context::from_waker(&waker);
    for _ in 0..2 {
        assert!(future.as_mut().poll(&mut context).is_pending());
        fixture.job.run();
        assert!(flag.0.swap(false, Relaxed), "the result must wake the task");
    }
    assert_eq!(future.poll(&mut context), Poll::Ready(Ok(1)));
}

#[test]
fn early_results_do_not_change_the_result_of_a_query() {
    let ((input, spout), (output, sink)) = (feed::<Event>(), sink::output(1_024));
    let (topology, counts) = (Topology::new("early"), WindowQuery::<String, u64>::new());
    let keyed = topology.spout("events", spout).event_time(|event| event.at).key_by_ref(|event| &event.key);
    let windows = keyed.tumbling(Duration::from_secs(3_600)).early_results(Duration::from_millis(100));
    windows.queryable(&counts).count().sink("rows", sink);
    let mut job = TestJob::with(topology, 1, Config::default(), UNIX_EPOCH + Duration::from_secs(1_000)).unwrap();
    // The steps are shorter than the flush interval, so some queries merge flushed and unflushed partial aggregates.
    for count in 1..=40 {
        input.send(create_event(count, "a", 0));
        let rows = run_query(&mut job, counts.get_async("a")).expect("the query has a result").unwrap();
        assert_eq!(rows, [Windowed::new("a".to_owned(), 0, 3_600_000, u64::from(count)).with_final(false)]);
        job.advance(Duration::from_millis(10));
    }
    assert!(output.try_recv().is_some_and(|row| !row.is_final), "an early result has been emitted");
}
