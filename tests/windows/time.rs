//! Watermarks, idle inputs, late and absurd events, processing time, and invalid settings.

use std::time::{Duration, SystemTime};

use spoutline::testing::feed;
use spoutline::window::aggregate::{collect as collect_events, count};
use spoutline::window::{Late, Lateness, Windowed};
use spoutline::{Config, Output, Spout, Step, Stream, Topology, sink, spout};

use crate::support::{Event, Fixture, NOW, collect, count_each_second, final_result, get_metric, keyed, ms, start};

#[test]
fn late_tuple_is_acked_counted_and_sent_to_the_side_stream_with_max_pending_1() {
    let topology = Topology::new("late");
    let (input, spout) = feed();
    let events = topology.spout("input", spout.reliable().max_pending(1));
    let (counts, late) = keyed(events).tumbling(ms(1_000)).allowed_lateness(ms(0)).aggregate_with_late(count());
    let (counts, late) = (collect(counts, "counts"), collect(late, "late"));
    let mut job = start(topology, 1, Config::default());
    let events = [500, 5_000, 700, 5_001].map(|at| Event { key: 1, at, value: 0 });
    let ids = events.map(|event| {
        let id = input.send(event);
        job.run();
        id
    });

    assert_eq!(input.acked(), ids);
    assert_eq!(late.take(), [Late { event: events[2], at: 700, reason: Lateness::Closed }]);
    assert_eq!(get_metric(&job.drain().unwrap(), "late_events"), 1.0);
    assert_eq!(counts.take(), [final_result(1, 0, 1_000, 1), final_result(1, 5_000, 6_000, 2)]);
}

#[test]
fn each_of_12_000_numbers_is_in_exactly_one_tumbling_window() {
    let topology = Topology::new("numbers");
    let numbers = topology.spout("numbers", spout::rate(40_000.0, 1..=12_000).reliable());
    let windows = collect(numbers.processing_time().tumbling(ms(20)).aggregate(collect_events()), "windows");
    topology.start(Config::default()).unwrap().join().unwrap();
    let windows = windows.take();
    assert!(windows.len() > 1);
    assert!(windows.into_iter().flat_map(|window| window.value).eq(1..=12_000));
}

#[test]
fn window_fires_on_time_when_input_goes_idle() {
    for at in [0, NOW] {
        let mut fixture = Fixture::new(|events| keyed(events).lag(ms(0)).tumbling(ms(100)).count());
        assert_eq!((fixture.send(1, at), fixture.advance(99)), (vec![], vec![]));
        assert_eq!(fixture.advance(1), [final_result(1, at, at + 100, 1)]);
    }
}

#[test]
fn window_fires_on_the_real_clock_when_input_goes_idle() {
    let topology = Topology::new("idle");
    let (input, spout) = feed();
    let events = topology.spout("input", spout).event_time(|at: &SystemTime| *at).lag(ms(0));
    let counts = collect(events.tumbling(ms(100)).count(), "counts");
    let job = topology.start(Config::default()).unwrap();
    input.send(SystemTime::now());
    assert_eq!(counts.recv_timeout(Duration::from_secs(60)).unwrap().value, 1);
    job.handle().drain(Duration::from_secs(60));
    job.join().unwrap();
}

#[test]
fn processing_time_closes_by_the_wall_clock_and_then_sleeps() {
    let mut fixture = Fixture::new(|events| events.key_by(|event| event.key).tasks(2).tumbling(ms(100)).count());
    fixture.advance(130);
    fixture.send(1, 0);
    fixture.send(1, i64::MAX);
    assert_eq!(fixture.advance(69), []);
    assert_eq!(fixture.advance(1), [final_result(1, NOW + 100, NOW + 200, 2)]);
    assert_eq!(fixture.job.run(), Step::Idle(None));
}

#[test]
fn an_idle_window_wakes_about_once_a_second() {
    let mut fixture = Fixture::new(|events| keyed(events).tumbling(ms(1)).early_results(ms(1)).count());
    fixture.send(1, 0);
    fixture.advance(5_000);
    let turns = |fixture: &Fixture<_>| fixture.job.report().stage("window-1-in").unwrap().turns;
    let before = turns(&fixture);
    fixture.advance(60_000);
    assert!(turns(&fixture) - before <= 130, "{}", turns(&fixture) - before);
}

#[test]
fn idle_input_does_not_hold_back_the_watermark_and_can_resume() {
    let mut fixture = Fixture::with_inputs(|[active, idle]| count_each_second(active.merge(idle)));
    fixture.send_to(0, 1, 500);
    fixture.advance(900);
    assert_eq!(fixture.send_to(0, 1, 9_000), []);
    assert_eq!(fixture.advance(100), [final_result(1, 0, 1_000, 1)]);
    assert_eq!(fixture.send_to(0, 1, 20_000), [final_result(1, 9_000, 10_000, 1)]);

    assert_eq!(fixture.send_to(1, 1, 9_500), [final_result(1, 9_000, 10_000, 2).with_revision(1)]);
    fixture.send_to(1, 1, 20_500);
    assert_eq!(fixture.drain(), [final_result(1, 20_000, 21_000, 2)]);
}

#[test]
fn a_slow_input_is_not_made_late_by_a_fast_one() {
    let mut fixture = Fixture::with_inputs(|[fast, slow]| count_each_second(fast.merge(slow)));
    for second in 0..5 {
        fixture.send_to(0, 0, 1_000_000 + second);
        fixture.send_to(1, 1, second);
        assert_eq!(fixture.advance(900), []);
    }
    assert_eq!(fixture.drain(), [final_result(1, 0, 1_000, 5), final_result(0, 1_000_000, 1_001_000, 5)]);
}

#[test]
fn upstream_watermarks_pass_through_a_stage_that_merges_sources() {
    let mut fixture = Fixture::with_inputs(|[fast, slow]| {
        let mixed = fast.merge(slow).event_time(|event| event.at).watermarks().map(|event| event);
        keyed(mixed).follow_watermarks().tumbling(ms(1_000)).count()
    });
    fixture.send_to(0, 0, 50_000);
    fixture.send_to(1, 1, 0);
    assert_eq!(fixture.send_to(1, 1, 2_000), [final_result(1, 0, 1_000, 1)]);
    assert_eq!(fixture.advance(2_000), [final_result(1, 2_000, 3_000, 1), final_result(0, 50_000, 51_000, 1)]);
}

#[test]
fn watermarks_advance_while_one_input_has_no_events() {
    let mut fixture = Fixture::with_inputs(|[active, idle]| {
        let events = active.merge(idle).event_time(|event| event.at).watermarks();
        keyed(events).follow_watermarks().tumbling(ms(1_000)).count()
    });
    let results = (0..10).flat_map(|second| [fixture.send_to(0, 1, second * 1_000), fixture.advance(500)].concat());
    assert_eq!(results.count(), 8);
}

#[test]
fn absurd_timestamp_goes_to_the_side_stream_and_does_not_advance_the_watermark() {
    let mut late = None;
    let mut fixture = Fixture::new(|events| {
        let (counts, side_stream) = keyed(events).tumbling(ms(1_000)).aggregate_with_late(count());
        late = Some(collect(side_stream, "late"));
        counts
    });
    let absurd = [NOW + 600_001, NOW * 1_000, i64::MAX, i64::MIN];
    for at in absurd {
        assert_eq!((fixture.send(1, 500), fixture.send(1, at)), (vec![], vec![]));
    }
    let side_stream: Vec<_> = late.unwrap().take().iter().map(|late| (late.at, late.reason)).collect();
    assert_eq!(side_stream, absurd.map(|at| (at, Lateness::Absurd)));
    assert_eq!((fixture.get_metric("absurd_events"), fixture.get_metric("late_events")), (4.0, 0.0));
    assert_eq!(fixture.drain(), [final_result(1, 0, 1_000, 4)]);
}

#[test]
fn sender_with_a_fast_clock_does_not_make_other_events_late() {
    let mut fixture = Fixture::new(count_each_second);
    fixture.send(9, NOW + 60_000);
    for second in 0..5 {
        fixture.send(1, NOW + second * 1_000);
        fixture.advance(1_000);
    }
    assert_eq!(fixture.get_metric("late_events"), 0.0);
    assert_eq!(fixture.advance(57_000).last(), Some(&final_result(9, NOW + 60_000, NOW + 61_000, 1)));
}

#[test]
fn negative_timestamps_and_large_jumps_are_accepted() {
    let mut fixture = Fixture::new(|events| keyed(events).sliding(ms(2), ms(1)).count());
    fixture.send(1, -NOW);
    assert_eq!(fixture.send(1, NOW), [final_result(1, -NOW - 1, -NOW + 1, 1), final_result(1, -NOW, -NOW + 2, 1)]);
    assert_eq!(fixture.get_metric("watermark_seconds"), (NOW - 1_000) as f64 / 1e3);
}

#[test]
fn maximum_durations_do_not_overflow() {
    let max_duration = Duration::from_secs(u64::MAX);
    let mut fixture = Fixture::new(|events| {
        keyed(events)
            .lag(max_duration)
            .absurd_after(max_duration)
            .tumbling(max_duration)
            .early_results(max_duration)
            .count()
    });
    for at in [i64::MIN, -(1 << 62), 0, i64::MAX] {
        fixture.send(1, at);
        fixture.advance(2_000);
    }
    assert_eq!(fixture.get_metric("absurd_events"), 2.0);
}

#[test]
fn an_old_event_extends_an_open_session_or_starts_another() {
    let mut fixture = Fixture::new(|events| keyed(events).lag(ms(0)).sessions(ms(100)).count());
    for at in [1_000, 1_090, 1_180, 950] {
        assert_eq!(fixture.send(1, at), []);
    }
    assert_eq!(fixture.send(1, 850), [final_result(1, 850, 950, 1)]);
    assert_eq!(fixture.advance(100), [final_result(1, 950, 1_280, 4)]);
}

#[test]
fn events_between_windows_are_counted() {
    let mut fixture = Fixture::new(|events| keyed(events).sliding(ms(10), ms(100)).count());
    fixture.send(1, 9);
    fixture.send(1, 10);
    assert_eq!((fixture.get_metric("skipped_events"), fixture.get_metric("late_events")), (1.0, 0.0));
    assert_eq!(fixture.drain(), [final_result(1, 0, 10, 1)]);
}

#[test]
fn a_large_firing_waits_for_a_slow_stage_and_then_frees_its_state() {
    let topology = Topology::new("large");
    let (input, spout) = feed();
    let (counts, slow) = sink::output(10);
    let events = topology.spout("input", spout).event_time(|_| 0i64).key_by(|n: &u32| *n);
    events.sliding(ms(3), ms(1)).count().sink("slow", slow);
    let mut job = start(topology, 1, Config::default());
    (0..30_000).for_each(|n| _ = input.send(n));
    job.advance(ms(5_000));
    assert!(job.report().stage("window-1").unwrap().emitted < 20_000);

    let mut results = 0;
    while results < 90_000 {
        results += counts.take().len();
        job.run();
    }
    assert_eq!((results, get_metric(&job.report(), "state_entries")), (90_000, 0.0));
}

#[test]
fn exceeding_max_entries_fails_the_job_and_names_the_setting() {
    let mut fixture = Fixture::new(|events| keyed(events).named("visits").max_entries(2).sessions(ms(10)).count());
    (0..3).for_each(|key| _ = fixture.send(key, 0));
    let error = fixture.job.drain().unwrap_err().to_string();
    assert!(error.contains("`visits`") && error.contains("max_entries"), "{error}");
}

#[test]
fn invalid_window_settings_fail_the_start() {
    type Build = fn(Stream<Event>) -> Stream<Windowed<u8, u64>>;
    let cases: [(Build, &str); 6] = [
        (|events| keyed(events).tumbling(ms(0)).count(), "length is 0ns"),
        (|events| keyed(events).sliding(ms(5), Duration::from_micros(1_500)).count(), "slide is 1.5ms"),
        (|events| keyed(events).sessions(ms(0)).count(), "gap is 0ns"),
        (|events| keyed(events).sliding_count(3, 0).count(), "slides by 0"),
        (|events| keyed(events).tumbling(ms(5)).early_results(ms(0)).count(), "early results"),
        (|events| keyed(events).tasks(0).tumbling(ms(5)).count(), "0 tasks"),
    ];
    for (build, expected) in cases {
        let topology = Topology::new("invalid");
        build(topology.spout("none", spout::iter([]))).sink("discard", sink::discard());
        let error = topology.start(Config::default()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_watermark_may_be_any_number() {
    #[derive(Clone)]
    struct WatermarkBolt;

    impl spoutline::Bolt<Event> for WatermarkBolt {
        type Out = Event;

        fn execute(&mut self, event: Event, out: &mut Output<Event>) -> spoutline::Outcome {
            out.emit(Event { at: 0, ..event });
            out.watermark(spoutline::Watermark { at: event.at, quiet: false });
            Ok(())
        }
    }

    let mut fixture = Fixture::new(|events| {
        keyed(events.bolt("watermarks", WatermarkBolt)).follow_watermarks().tumbling(ms(1_000)).count()
    });
    assert_eq!(fixture.send(1, i64::MIN + 1), []);
    assert_eq!(fixture.send(1, i64::MAX), [final_result(1, 0, 1_000, 2)]);
}

#[test]
fn events_queued_during_a_pause_are_not_late() {
    let mut fixture = Fixture::new(count_each_second);
    fixture.send(1, NOW);
    fixture.job.handle().pause();
    assert_eq!((fixture.send(1, NOW + 1), fixture.advance(60_000)), (vec![], vec![]));
    fixture.job.handle().resume();
    assert_eq!(fixture.advance(3_000), [final_result(1, NOW, NOW + 1_000, 2)]);
}
