//! Input that is delayed by back-pressure does not count as idle.

use std::time::Duration;

use spoutline::testing::feed;
use spoutline::{Bolt, Config, Outcome, Output, Step, Topology, sink, spout};

use crate::support::{Event, Fixture, collect, count_each_second, final_result, get_metric, keyed, ms, start};

/// Processes one event every five seconds.
#[derive(Clone, Default)]
struct SlowBolt {
    is_paused: bool,
}

impl Bolt<Event> for SlowBolt {
    type Out = Event;

    fn open(&mut self, cx: &mut spoutline::Context) -> Outcome {
        cx.tick_every(ms(5_000));
        Ok(())
    }

    fn ready(&mut self) -> bool {
        !self.is_paused
    }

    fn execute(&mut self, event: Event, out: &mut Output<Event>) -> Outcome {
        self.is_paused = true;
        out.emit(event);
        Ok(())
    }

    fn tick(&mut self, _: &mut Output<Event>) -> Outcome {
        self.is_paused = false;
        Ok(())
    }
}

#[test]
fn events_that_wait_for_a_slow_stage_are_not_late() {
    let mut fixture =
        Fixture::new(|events| count_each_second(events.bolt("slow", SlowBolt::default()).map(|event| event)));
    (0..4).for_each(|at| _ = fixture.send(1, at));
    assert_eq!(fixture.advance(30_000), [final_result(1, 0, 1_000, 4)]);
    assert_eq!(fixture.get_metric("late_events"), 0.0);
}

#[test]
fn events_delayed_in_the_source_by_a_slow_branch_are_not_late() {
    for max_pending in [1, 10_000] {
        let topology = Topology::new("branches");
        let (input, spout) = feed();
        let spout = spoutline::Spout::reliable(spout).max_pending(max_pending);
        let (events, others) = topology.spout("input", spout).tee();
        let (slow_output, slow) = sink::output(1);
        others.sink("slow", slow);
        let counts = collect(count_each_second(events), "counts");
        let mut job = start(topology, 1, Config::default().batch_size(1));
        (0..100).for_each(|at| _ = input.send(Event { key: 1, at, value: 0 }));
        job.advance(ms(10_000));
        assert!(job.report().stage("window-1-in").unwrap().received < 100);
        while !slow_output.take().is_empty() {
            job.run();
        }
        job.advance(ms(3_000));
        assert_eq!(counts.take(), [final_result(1, 0, 1_000, 100)]);
        assert_eq!(get_metric(&job.report(), "late_events"), 0.0);
    }
}

#[test]
fn backlog_of_filtered_events_delays_the_watermark_only_until_it_drains() {
    let mut fixture = Fixture::new(|events| {
        let events = events.bolt("slow", SlowBolt::default()).filter(|event| event.key == 1);
        keyed(events).tumbling(ms(4_000)).count()
    });
    fixture.send(1, 0);
    fixture.send(2, 0);
    assert_eq!(fixture.advance(4_999), []);
    assert_eq!(fixture.advance(200), [final_result(1, 0, 4_000, 1)]);
}

#[test]
fn window_without_events_sets_no_timer() {
    let mut fixture = Fixture::new(|events| count_each_second(events.filter(|_| false)));
    fixture.send(1, 0);
    fixture.advance(5_000);
    assert_eq!(fixture.job.run(), Step::Idle(None));
}

#[test]
fn spout_that_blocks_after_back_pressure_becomes_idle() {
    let topology = Topology::new("blocking");
    let (input, events) = std::sync::mpsc::channel();
    (0..100).for_each(|at| input.send(Event { key: 1, at, value: 0 }).unwrap());
    let events = topology.spout("input", spout::iter(events).blocking());
    let events = events.inspect(|_| std::thread::sleep(ms(1)));
    let counts = collect(count_each_second(events), "counts");
    let job = topology.start(Config::default().batch_size(1)).unwrap();
    assert_eq!(counts.recv_timeout(Duration::from_secs(60)), Some(final_result(1, 0, 1_000, 100)));
    drop(input);
    job.join().unwrap();
}
