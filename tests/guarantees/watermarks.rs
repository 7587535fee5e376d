//! Timing does not change the answer.

use std::sync::mpsc;

use spoutline::testing::feed;
use spoutline::{Bolt, Config, Emitter, Held, Next, Outcome, Output, Spout, Topology, Watermark, sink, spout};

use crate::support::*;
use crate::wait::wait_for;

#[test]
fn parallel_stage_ahead_of_window_keeps_ordered_input_on_time() {
    let (rows, collect) = sink::collect();
    let topology = Topology::new("test");
    let parsed =
        topology.spout("file", spout::iter(0..300_000i64)).shuffle().tasks(2).map(|n| n * 10).filter(|at| *at >= 0);
    parsed.event_time(|at| *at).tumbling(MINUTE).count().sink("rows", collect);
    topology.start(Config::default()).unwrap().join().unwrap();
    let rows = rows.take();
    assert_no_revisions(&rows);
    assert_eq!((rows.len(), sum_last_results(&rows)), (50, 300_000));
}

#[test]
fn merged_sources_of_different_density_stay_on_time() {
    let (rows, collect) = sink::collect();
    let topology = Topology::new("test");
    let dense = topology.spout("dense", spout::iter((0..300_000i64).map(|n| n * 10)));
    let sparse = topology.spout("sparse", spout::iter((0..30_000i64).map(|n| n * 100)));
    dense.merge(sparse).map(|at| at).event_time(|at| *at).tumbling(MINUTE).count().sink("rows", collect);
    topology.start(Config::default()).unwrap().join().unwrap();
    let rows = rows.take();
    assert_no_revisions(&rows);
    assert_eq!(sum_last_results(&rows), 330_000);
}

#[test]
fn parallel_dedup_ahead_of_window_keeps_ordered_input_on_time() {
    for seed in 0..5 {
        let (rows, collect) = sink::collect();
        let topology = Topology::new("test");
        let unique = topology
            .spout("file", spout::iter((0..20_000i64).map(|n| n / 2 * 10)))
            .key_by(|at| *at)
            .tasks(3)
            .dedup(MINUTE);
        count_per_second(unique).sink("rows", collect);
        start_job(topology, seed).drain().unwrap();
        let rows = rows.take();
        assert_no_revisions(&rows);
        assert_eq!(sum_last_results(&rows), 10_000);
    }
}

#[test]
fn join_of_two_pipes_is_complete_when_one_pauses() {
    let ((left_sender, left), (right_sender, right)) = (mpsc::channel::<i64>(), mpsc::channel::<i64>());
    let (pairs, collect) = sink::collect();
    let topology = Topology::new("test");
    let right = topology.spout("right", spout::iter(right).blocking()).event_time(|at| *at).key_by(|at| *at);
    let left = topology.spout("left", spout::iter(left).blocking()).event_time(|at| *at).key_by(|at| *at);
    left.named("join").tumbling(SECOND).join(right).sink("pairs", collect);
    let job = topology.start(Config::default()).unwrap();
    (0..20_000).for_each(|at| left_sender.send(at).unwrap());
    (0..1_200).for_each(|at| right_sender.send(at).unwrap());
    // The pause lasts until the right pipe is idle, and the watermark has passed what it has yet to send.
    wait_for(|| {
        job.report().metrics.samples().iter().any(|sample| sample.name == "watermark_seconds" && sample.value > 18.0)
    });
    (1_200..20_000).for_each(|at| right_sender.send(at).unwrap());
    drop((left_sender, right_sender));
    job.join().unwrap();
    assert_eq!(
        sort(pairs.take().iter().map(|pair| pair.value).collect()),
        Vec::from_iter((0..20_000).map(|at| (at, at)))
    );
}

/// Sends each of `bursts` after its delay in milliseconds to a 1 s count, and returns the sum of the last results.
fn count_bursts(bursts: impl IntoIterator<Item = (u64, Vec<i64>)>) -> u64 {
    let ((events, spout), (rows, collect)) = (feed(), sink::collect());
    let topology = Topology::new("test");
    count_per_second(topology.spout("events", spout)).sink("rows", collect);
    let mut job = start_job(topology, 0);
    for (delay, timestamps) in bursts {
        job.advance(millis(delay));
        timestamps.into_iter().for_each(|at| _ = events.send(at));
    }
    job.advance(MINUTE);
    let total = sum_last_results(&rows.take());
    assert!(job.drain().unwrap().is_healthy());
    assert_eq!((events.failed().len(), rows.take().len()), (0, 0));
    total
}

#[test]
fn old_events_in_bursts_three_seconds_apart_are_counted() {
    assert_eq!(count_bursts((0..6).map(|burst| (3_000, Vec::from_iter(burst * 100..(burst + 1) * 100)))), 600);
}

#[test]
fn sender_three_seconds_behind_another_is_counted() {
    assert_eq!(count_bursts((1..=100).map(|tick| (100, vec![START + tick * 100, START + tick * 100 - 3_000]))), 200);
}

#[test]
fn sender_that_flushes_every_five_seconds_is_counted() {
    let get_burst = |flush: i64| (5_000, Vec::from_iter((0..500).map(|n| START + flush * 5_000 + n * 10)));
    assert_eq!(count_bursts((0..3).map(get_burst)), 1_500);
}

#[test]
fn history_after_one_live_event_is_counted() {
    assert_eq!(count_bursts([(0, vec![START]), (100, Vec::from_iter(START - 20_000..START))]), 20_001);
}

#[test]
fn blocked_sink_on_another_branch_makes_nothing_late() {
    let ((events, spout), (rows, collect), gate) = (feed(), sink::collect(), GatedSink::default());
    let topology = Topology::new("test");
    let (to_count, to_store) = topology.spout("events", spout).tee();
    count_per_second(to_count).sink("rows", collect);
    to_store.sink("store", gate.clone());
    let mut job = start_job(topology, 0);
    for tick in 0..800 {
        gate.set_closed((100..600).contains(&tick));
        events.send(START + tick * 10);
        job.advance(millis(10));
    }
    job.drain().unwrap();
    let rows = rows.take();
    assert_no_revisions(&rows);
    assert_eq!(sum_last_results(&rows), 800);
}

#[test]
fn suspended_process_counts_all_four_senders() {
    let ((events, spout), (rows, collect)) = (feed(), sink::collect());
    let topology = Topology::new("test");
    count_per_second(topology.spout("events", spout)).sink("rows", collect);
    let mut job = start_job(topology, 0);
    let send_ticks = |ticks: std::ops::Range<i64>| ticks.for_each(|tick| _ = events.send(START + tick * 10));
    for tick in 0..300 {
        (0..4).for_each(|_| send_ticks(tick..tick + 1));
        job.advance(millis(10));
    }
    job.suspend(5 * SECOND);
    // Each sender's socket is read to its end before the next one's.
    for _ in 0..4 {
        job.run();
        send_ticks(300..800);
    }
    job.drain().unwrap();
    assert_eq!(sum_last_results(&rows.take()), 3_200);
}

#[test]
fn tuple_that_awaits_a_retry_holds_the_watermark_back() {
    let ((events, spout), (rows, collect), lookup) = (feed(), sink::collect(), FlakySink::new());
    let topology = Topology::new("test");
    let stage = lookup.clone();
    let checked = topology.spout("events", spout.reliable()).try_map(move |at: i64| stage.store(at).map(|()| at));
    count_per_second(checked).sink("rows", collect);
    let mut job = start_job(topology, 0);
    for tick in 0..1_400 {
        lookup.set_down((300..600).contains(&tick));
        events.send(START + tick * 10);
        job.advance(millis(10));
    }
    job.drain().unwrap();
    let rows = rows.take();
    assert_no_revisions(&rows);
    assert_eq!(sum_last_results(&rows), 1_400);
}

#[test]
fn busy_source_behind_selective_filter_closes_windows() {
    let ((events, spout), (rows, collect)) = (feed(), sink::collect());
    let topology = Topology::new("test");
    count_per_second(topology.spout("events", spout).filter(|at| *at == START)).sink("rows", collect);
    let mut job = start_job(topology, 0);
    for tick in 0..250 {
        events.send(START + tick * 10);
        job.advance(millis(10));
    }
    assert_eq!(sum_last_results(&rows.take()), 1);
}

#[test]
fn wall_clock_step_neither_drops_events_nor_stops_windows() {
    for (step, uses_event_time) in [(-3_600_000, false), (3_600_000, false), (-3_600_000, true), (3_600_000, true)] {
        let ((events, spout), (rows, collect)) = (feed(), sink::collect());
        let topology = Topology::new("test");
        let stream = topology.spout("events", spout);
        let counts =
            if uses_event_time { count_per_second(stream) } else { stream.processing_time().tumbling(SECOND).count() };
        counts.sink("rows", collect);
        let mut job = start_job(topology, 0);
        for tick in 0..100 {
            if tick == 50 {
                job.step_wall_clock(step);
            }
            events.send(START + tick * 100);
            job.advance(millis(100));
        }
        job.advance(4 * SECOND);
        assert_eq!(sum_last_results(&rows.take()), 100, "step {step}, event time: {uses_event_time}");
    }
}

/// Emits all of partition 0 and then all of partition 1, with a watermark for each.
struct TwoPartitions(i64);

impl Spout for TwoPartitions {
    type Item = i64;

    fn next(&mut self, out: &mut Emitter<i64>) -> Outcome<Next> {
        let (partition, at) = (self.0 / 1_000, self.0 % 1_000 * 100);
        if self.0 == 0 {
            out.watermark(1, Watermark { at: i64::MIN, quiet: false });
        }
        out.emit(at);
        out.watermark(partition as u32, Watermark { at, quiet: false });
        self.0 += 1;
        Ok(if self.0 == 1_500 { Next::Idle } else { Next::More })
    }
}

#[test]
fn spout_watermark_is_that_of_its_slowest_partition() {
    let (rows, collect) = sink::collect();
    let topology = Topology::new("test");
    count_per_second(topology.spout("partitions", TwoPartitions(0))).sink("rows", collect);
    let mut job = start_job(topology, 0);
    while job.report().stages[0].emitted < 1_500 {
        job.step();
    }
    job.handle().pause();
    job.advance(MINUTE);
    assert_eq!(Vec::from_iter(rows.take().iter().map(|row| (row.value, row.revision))), [(20, 0); 49]);
}

#[test]
fn followed_watermark_waits_for_a_retry() {
    let ((events, spout), (rows, collect)) = (feed(), sink::collect());
    let topology = Topology::new("test");
    let starts = count_per_second(topology.spout("events", spout)).map(|row| row.start);
    let checked = starts.try_map(fail_once(|_: i64| true));
    checked.event_time(|at| *at).follow_watermarks().tumbling(SECOND).count().sink("rows", collect);
    let mut job = start_job(topology, 0);
    for second in 0..10 {
        events.send(START + second * 1_000);
        job.advance(SECOND);
    }
    job.advance(5 * SECOND);
    let rows = rows.take();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| (row.value, row.revision))), [(1, 0); 10]);
    assert!(rows.is_sorted_by_key(|row| row.start), "a window closed after a later one");
}

/// Forwards even timestamps, and holds odd ones in one merged handle until it receives a negative number.
#[derive(Default)]
struct HoldOdd {
    held: Option<Held>,
    timestamps: Vec<i64>,
}

impl Bolt<i64> for HoldOdd {
    type Out = i64;

    fn execute(&mut self, at: i64, out: &mut Output<i64>) -> Outcome {
        if at < 0 {
            let held = self.held.take().unwrap();
            self.timestamps.drain(..).for_each(|at| out.emit_anchored(&held, at));
            held.ack();
        } else if at % 2 == 0 {
            out.emit(at);
        } else {
            self.timestamps.push(at);
            match &mut self.held {
                Some(held) => held.merge(out.hold()),
                None => self.held = Some(out.hold()),
            }
        }
        Ok(())
    }
}

#[test]
fn merged_held_tuples_hold_back_the_watermark_of_each_source() {
    for seed in 0..20 {
        let ((left, left_spout), (right, right_spout), (rows, collect)) = (feed(), feed(), sink::collect());
        let topology = Topology::new("test");
        let merged = topology.spout("left", left_spout).merge(topology.spout("right", right_spout));
        count_per_second(merged.bolt("hold", HoldOdd::default()).shuffle().map(|at| at)).sink("rows", collect);
        let mut job = start_job(topology, seed);
        for (source, at) in [(&right, 100), (&left, 10_000), (&left, 10_001), (&right, 201), (&right, 10_000)] {
            source.send(at);
            job.run();
        }
        left.send(-1);
        job.run();
        let rows = rows.take();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| (row.start, row.value, row.revision))), [(0, 2, 0)]);
    }
}
