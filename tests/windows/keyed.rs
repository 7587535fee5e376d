//! Keyed state, timers, expiry, deduplication and enrichment.

use std::collections::HashMap;
use std::time::Duration;

use spoutline::testing::feed;
use spoutline::window::{KeyState, Process, Table};
use spoutline::{Config, Outcome, Output, Spout, Topology};

use crate::support::{Event, Fixture, NOW, collect, keyed, ms, start};

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Timer { key: u8, at: i64, events: u32 },
    Ending { key: u8, at: i64 },
    Expired { key: u8, events: u32 },
}

/// Counts events, and sets timers for 100 and 300 ms after the latest one.
#[derive(Clone)]
pub struct TimerProcess;

impl Process<u8, Event> for TimerProcess {
    type State = u32;
    type Out = Call;

    fn expiry(&self) -> Duration {
        ms(1_000)
    }

    fn event(&mut self, _: Event, key: &mut KeyState<u8, u32>, _: &mut Output<Call>) -> Outcome {
        *key.state += 1;
        key.cancel_timers();
        [300, 100, 200, 100].into_iter().for_each(|after| key.set_timer(key.time() + after));
        key.cancel_timer(key.time() + 200);
        Ok(())
    }

    fn timer(&mut self, key: &mut KeyState<u8, u32>, out: &mut Output<Call>) -> Outcome {
        if key.is_ending() {
            key.set_timer(key.time() + 1);
            out.emit(Call::Ending { key: *key.key, at: key.time() });
        } else {
            out.emit(Call::Timer { key: *key.key, at: key.time(), events: *key.state });
        }
        Ok(())
    }

    fn expired(&mut self, key: &u8, events: u32, out: &mut Output<Call>) {
        out.emit(Call::Expired { key: *key, events });
    }
}

#[test]
fn timers_fire_while_input_is_idle_and_then_the_state_expires() {
    let mut fixture = Fixture::new(|events| keyed(events).lag(ms(0)).tasks(3).process(TimerProcess));
    fixture.send(1, 0);
    fixture.send(1, 50);
    assert_eq!(fixture.advance(99), []);
    assert_eq!(fixture.advance(1), [Call::Timer { key: 1, at: 150, events: 2 }]);
    assert_eq!(fixture.advance(899), [Call::Timer { key: 1, at: 350, events: 2 }]);
    assert_eq!(fixture.get_metric("state_entries"), 1.0);
    assert_eq!(fixture.advance(1), [Call::Expired { key: 1, events: 2 }]);
    assert_eq!(fixture.get_metric("state_entries"), 0.0);
}

#[test]
fn processing_time_timers_follow_the_wall_clock() {
    let mut fixture = Fixture::new(|events| events.key_by(|event| event.key).process(TimerProcess));
    fixture.send(1, 0);
    assert_eq!(fixture.advance(100), [Call::Timer { key: 1, at: NOW + 100, events: 1 }]);
}

#[test]
fn overdue_timer_fires_immediately_and_end_of_input_fires_the_rest() {
    let mut fixture = Fixture::new(|events| keyed(events).lag(ms(0)).process(TimerProcess));
    fixture.send(1, 5_000);
    assert_eq!(fixture.send(2, 4_800), [Call::Timer { key: 2, at: 4_900, events: 1 }]);
    let calls = fixture.drain();
    assert_eq!(calls.len(), 5);
    assert_eq!(calls[2], Call::Ending { key: 1, at: 5_300 });
}

#[test]
fn a_state_has_expired_for_an_event_that_is_ahead_of_the_watermark() {
    let mut fixture = Fixture::new(|events| {
        keyed(events).lag(ms(60_000)).map_with_state(ms(100), |total: &mut i64, event| {
            *total += event.value;
            *total
        })
    });
    let totals = [(1, 0), (1, 99), (2, 99), (1, 198), (1, 298)].map(|(key, at)| fixture.send(key, at)[0]);
    assert_eq!(totals, [1, 2, 1, 3, 1]);
}

#[test]
fn state_without_expiry_is_kept() {
    let mut fixture = Fixture::new(|events| {
        events
            .key_by(|event| event.key)
            .map_with_state(Duration::MAX, |seen: &mut bool, _| std::mem::replace(seen, true))
    });
    assert_eq!((fixture.send(1, 0), fixture.advance(1 << 40), fixture.send(1, 0)), (vec![false], vec![], vec![true]));
}

#[test]
fn dedup_drops_duplicates_until_the_key_expires() {
    let mut fixture = Fixture::new(|events| keyed(events).tasks(2).dedup(ms(1_000)));
    let passed = [(1, 0), (2, 0), (1, 0), (1, 999), (1, 1_999), (3, i64::MAX), (3, i64::MAX)]
        .map(|(key, at)| fixture.send(key, at).len());
    assert_eq!(passed, [1, 1, 0, 0, 1, 1, 0]);
    assert_eq!((fixture.get_metric("duplicate_events"), fixture.get_metric("absurd_events")), (3.0, 2.0));
}

#[test]
fn dedup_does_not_drop_the_retry_of_a_tuple_that_failed_downstream() {
    let topology = Topology::new("replay");
    let (input, spout) = feed();
    let ids = topology.spout("ids", spout.reliable()).key_by_ref(|id: &String| id.trim()).dedup(ms(60_000));
    let ids = collect(ids, "store");
    let mut job = start(topology, 1, Config::default());
    job.fail_next("store", 1);
    input.send("a".to_owned());
    job.advance(ms(1_000));
    assert_eq!(ids.take(), ["a"]);
}

#[test]
fn a_table_is_replaced_while_the_job_runs() {
    let names = Table::new(HashMap::from([(1, "old")]));
    let mut fixture =
        Fixture::new(|events| events.tasks(2).enrich(&names, |event, names| names.get(&event.key).copied()));
    assert_eq!((fixture.send(1, 0), fixture.send(2, 0)), (vec![Some("old")], vec![None]));
    let old = std::sync::Arc::downgrade(&names.get());
    names.replace(HashMap::from([(2, "new")]));
    assert!(old.upgrade().is_none(), "an idle task keeps the old table");
    assert_eq!((fixture.send(1, 0), fixture.send(2, 0)), (vec![None], vec![Some("new")]));
}
