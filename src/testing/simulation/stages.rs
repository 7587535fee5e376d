//! The user code of a simulated job: keyed state, a stateful bolt, a sink and an aggregate.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::environment::Observation;
use super::event::{Event, RetrySource, Total, Version};
use super::faults::FaultInjector;
use crate::storage::{Restored, Snapshot};
use crate::window::{Aggregate, KeyState, Process};
use crate::{Bolt, Held, Outcome, Output, Statefulness};

const TOTALS_SECTION: &str = "totals";

/// Logs that `event` has brought the state of its key to `total`, and returns the output for it.
pub(super) fn record_total(injector: &FaultInjector, event: Event, total: Total) -> Event {
    let (environment, node) = (&mut *injector.environment.lock(), injector.node);
    let run = environment.run;
    environment.nodes[node].totals.entry(event.key).or_default().push(Observation { run, value: total });
    Event { version: Some(Version { node, run, count: total.count }), retry_source: RetrySource::Job, ..event }
}

/// Keyed state that fails after it has changed the state, which the job must then undo.
#[derive(Clone)]
pub(super) struct TotalProcess(pub(super) FaultInjector);

impl Process<u8, Event> for TotalProcess {
    type State = Total;
    type Out = Event;

    fn event(&mut self, event: Event, key: &mut KeyState<u8, Total>, out: &mut Output<Event>) -> Outcome {
        key.state.add_event(&event);
        self.0.attempt_event(&event)?;
        out.emit(record_total(&self.0, event, *key.state));
        Ok(())
    }
}

/// A user's bolt that declares state.
#[derive(Clone)]
pub(super) struct TotalBolt {
    pub(super) injector: FaultInjector,
    pub(super) totals: BTreeMap<u8, Total>,
}

impl Bolt<Event> for TotalBolt {
    type Out = Event;

    fn statefulness(&self) -> Statefulness<Event> {
        Statefulness::stateful()
    }

    fn execute(&mut self, event: Event, out: &mut Output<Event>) -> Outcome {
        self.injector.attempt_event(&event)?;
        let total = self.totals.entry(event.key).or_default();
        total.add_event(&event);
        out.emit_keyed(&event.key, record_total(&self.injector, event, *total));
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.totals.iter().try_for_each(|(key, total)| state.put_keyed(TOTALS_SECTION, key, total))
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.totals.extend(state.keyed::<u8, Total>(TOTALS_SECTION)?);
        Ok(())
    }
}

/// A tuple that a sink has received.
pub(super) struct Write {
    position: u64,
    event: Event,
}

impl Write {
    pub(super) fn new(injector: &FaultInjector, event: Event) -> Self {
        let received_count = &mut injector.environment.lock().nodes[injector.node].received_count;
        *received_count += 1;
        Self { position: *received_count, event }
    }

    pub(super) fn commit(self, injector: &mut FaultInjector) -> Outcome {
        injector.attempt_event(&self.event)?;
        let environment = &mut *injector.environment.lock();
        let observation = Observation { run: environment.run, value: self.event };
        environment.nodes[injector.node].writes.insert(self.position, observation);
        Ok(())
    }
}

/// A sink that acks or fails each tuple after a delay.
pub(super) struct HoldingSink {
    pub(super) injector: FaultInjector,
    pub(super) delay: Duration,
    pub(super) queue: VecDeque<(Instant, Write, Held)>,
}

/// The clone is for another task, and so holds nothing.
impl Clone for HoldingSink {
    fn clone(&self) -> Self {
        Self { injector: self.injector.clone(), delay: self.delay, queue: VecDeque::new() }
    }
}

impl Bolt<Event> for HoldingSink {
    type Out = ();

    fn execute(&mut self, event: Event, out: &mut Output<()>) -> Outcome {
        self.queue.push_back((out.now() + self.delay, Write::new(&self.injector, event), out.hold()));
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<()>) -> Outcome {
        let due_count = self.queue.partition_point(|(due, ..)| *due <= out.now() || out.is_ending());
        for (_, write, held) in self.queue.drain(..due_count) {
            match write.commit(&mut self.injector) {
                Ok(()) => held.ack(),
                Err(error) => held.fail(error),
            }
        }
        self.queue.front().into_iter().for_each(|(due, ..)| out.wake_at(*due));
        Ok(())
    }
}

/// Keeps a window's events, so that a dead-letter record lists them.
#[derive(Clone)]
pub(super) struct EventList;

impl Aggregate<Event> for EventList {
    type State = Vec<Event>;
    type Out = Vec<Event>;

    fn start(&self, event: &Event) -> Vec<Event> {
        vec![*event]
    }

    fn merge(&self, events: &mut Vec<Event>, other: &Vec<Event>) {
        events.extend(other);
    }

    fn finish(&self, events: Vec<Event>) -> Vec<Event> {
        events
    }
}
