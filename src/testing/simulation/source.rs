//! The spout of a simulation. It models either a log with a checkpointed position, or an external sender that keeps
//! each event until it is acked or given up.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::environment::SharedEnvironment;
use super::event::{Event, RetrySource};
use super::faults::BAD_EVENT;
use super::scenario::{SourceKind, SourceOptions};
use crate::storage::{Restored, Snapshot};
use crate::{Context, Emitter, Failure, Next, Outcome, Spout, Tracking};

const UNSENT_SECTION: &str = "unsent";
const RESEND_INTERVAL: Duration = Duration::from_millis(400);

/// How many times a `SourceKind::Sender` sends an event that fails with `BAD_EVENT` before it gives up.
const MAX_BAD_SENDS: u32 = 2;

pub(super) struct SourceSpout {
    environment: SharedEnvironment,
    source: usize,
    options: SourceOptions,
    events: Vec<Event>,
    /// The indexes into `events` of those that have yet to be emitted.
    unsent: BTreeSet<usize>,
    /// The index into `events` of each pending tuple, by tuple id.
    pending: HashMap<u64, usize>,
    /// The indexes into `events` of those that a `SourceKind::Sender` resends at `resend_at`.
    failed: Vec<usize>,
    resend_at: Option<Instant>,
    bad_send_counts: HashMap<usize, u32>,
}

impl SourceSpout {
    pub(super) fn new(environment: SharedEnvironment, source: usize, options: SourceOptions, events: &[Event]) -> Self {
        let unsent = &(0..events.len()).collect() - &environment.lock().sources[source].settled_indexes;
        let (pending, failed, resend_at, bad_send_counts) = Default::default();
        let events = events.to_vec();
        Self { environment, source, options, events, unsent, pending, failed, resend_at, bad_send_counts }
    }

    fn is_sender(&self) -> bool {
        self.options.kind == SourceKind::Sender
    }

    fn get_event(&self, id: u64) -> Option<Event> {
        self.pending.get(&id).map(|&index| self.events[index])
    }

    fn give_up(&mut self, index: usize) {
        let mut environment = self.environment.lock();
        environment.sources[self.source].settled_indexes.insert(index);
        environment.rejected_roots.insert(self.events[index].root_id);
    }
}

impl Spout for SourceSpout {
    type Item = Event;

    fn tracking(&self) -> Option<Tracking> {
        let tracking = Tracking { max_pending: self.options.max_pending, ..Tracking::default() };
        (self.options.kind != SourceKind::Untracked).then_some(tracking)
    }

    fn is_live(&self) -> bool {
        self.options.is_live
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.environment.lock().sources[self.source].waker = Some(cx.waker());
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<Event>) -> Outcome<Next> {
        match self.options.kind {
            SourceKind::Cloned => out.enable_retries(),
            SourceKind::Reloaded => out.enable_reload(),
            SourceKind::Sender | SourceKind::Untracked => {}
        }
        if !self.failed.is_empty() && *self.resend_at.get_or_insert(out.now() + RESEND_INTERVAL) <= out.now() {
            self.unsent.extend(self.failed.drain(..));
            self.resend_at = None;
        }
        let environment = self.environment.lock();
        while let Some(&index) = self.unsent.range(..environment.sources[self.source].arrived_count).next() {
            if out.room() == 0 {
                return Ok(Next::More);
            }
            self.unsent.remove(&index);
            self.pending.insert(out.emit(self.events[index]), index);
        }
        let may_resend = self.is_sender() && !(self.pending.is_empty() && self.failed.is_empty());
        let has_ended = self.unsent.is_empty() && !may_resend && (environment.is_closed || self.options.ends_early);
        Ok(if has_ended { Next::Done } else { self.resend_at.map_or(Next::Idle, Next::At) })
    }

    fn queued(&self) -> usize {
        self.unsent.range(..self.environment.lock().sources[self.source].arrived_count).count()
    }

    fn ack(&mut self, ids: Range<u64>) {
        let indexes: Vec<_> = ids.filter_map(|id| self.pending.remove(&id)).collect();
        if self.is_sender() {
            self.environment.lock().sources[self.source].settled_indexes.extend(indexes);
        }
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        let Some(index) = self.pending.remove(&id).filter(|_| self.is_sender()) else { return Err(failure) };
        let bad_send_count = self.bad_send_counts.entry(index).or_default();
        *bad_send_count += u32::from(failure.to_string().contains(BAD_EVENT));
        if *bad_send_count < MAX_BAD_SENDS {
            self.failed.push(index);
        } else {
            self.give_up(index);
        }
        Ok(())
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        let index = self.pending.remove(&id).filter(|_| self.is_sender()).ok_or(failure)?;
        self.give_up(index);
        Ok(())
    }

    fn reload(&mut self, id: u64) -> Outcome<Option<Event>> {
        Ok(self.get_event(id))
    }

    fn describe(&mut self, id: u64, _: &Failure) -> Option<Value> {
        self.get_event(id).map(|event| json!({ "event": event }))
    }

    fn decode(&mut self, data: &Value) -> Outcome<Vec<Event>> {
        let retry_source = if self.is_sender() { RetrySource::Missing } else { RetrySource::Job };
        Ok(vec![Event { retry_source, ..serde_json::from_value(data["event"].clone())? }])
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        if self.is_sender() { Ok(()) } else { state.put(UNSENT_SECTION, &Vec::from_iter(self.unsent.iter().copied())) }
    }

    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        if self.options.kind != SourceKind::Reloaded {
            return Ok(false);
        }
        let indexes: Vec<usize> = ids.iter().filter_map(|id| self.pending.get(id).copied()).collect();
        state.put(UNSENT_SECTION, &indexes).map(|()| true)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.unsent = state.all::<Vec<usize>>(UNSENT_SECTION)?.into_iter().flatten().collect();
        Ok(())
    }
}
