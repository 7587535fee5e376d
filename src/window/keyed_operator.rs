//! The keyed stage of an operator: each task holds the state of its keys, and fires windows or timers as the watermark
//! advances.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::key::Key;
use super::keyed_record::{KeyedRecord, Payload};
use super::operator_metrics::{CounterKind, OperatorMetrics};
use super::query::KeyedServer;
use super::time::{MAX_TIMESTAMP, MIN_TIMESTAMP};
use super::watermark_registry::SharedRegistry;
use crate::base::dataflow::StageTraits;
use crate::dead_letter::Record;
use crate::storage::{Restored, Snapshot};
use crate::{Bolt, BoxError, Context, Needs, Outcome, Output, Watermark};

pub(super) type InputRecord<O> = KeyedRecord<<O as Operator>::Key, <O as Operator>::Event, <O as Operator>::Partial>;
/// An input record whose key is borrowed.
pub(super) type BorrowedRecord<'a, O> =
    KeyedRecord<&'a <O as Operator>::Key, <O as Operator>::Event, <O as Operator>::Partial>;

/// The properties of a keyed stage that are fixed when the topology is built.
#[derive(Clone)]
pub(super) struct OperatorSpec {
    /// Describes the settings that must not change between runs. Stored in checkpoints.
    pub(super) shape: String,
    pub(super) traits: StageTraits,
    pub(super) needs: Needs,
    /// The counters that the stage publishes.
    pub(super) counters: &'static [CounterKind],
}

/// The logic of a keyed task: a window or keyed state.
pub(super) trait Operator: Sized + Send + 'static {
    type Key: Key;
    type Event: Send + 'static;
    /// The partial aggregate that an input task sends in place of several events.
    type Partial: Send + 'static;
    type Out: Send + 'static;

    fn open(&mut self, _: &Context) {}

    /// Reprocesses a dead letter that this operator created.
    fn redeliver(&mut self, _: &Record, _: &mut Output<Self::Out>) -> Outcome {
        Err("the record does not contain the tuple".into())
    }

    /// Prefetches the state for these records into the CPU cache.
    fn prefetch(&self, _: &[InputRecord<Self>]) {}

    /// Processes one record. `time` is the current watermark.
    fn process_record(&mut self, record: BorrowedRecord<Self>, time: i64, out: &mut Output<Self::Out>) -> Outcome;

    /// The watermark at which `fire` next has work to do.
    fn get_due_time(&self) -> i64;

    /// Fires a bounded number of the windows or timers that are due at the watermark `time`. Returns whether none
    /// remain.
    fn fire(&mut self, time: i64, out: &mut Output<Self::Out>) -> Outcome<bool>;

    /// Called at the end of a turn in which no window or timer is due. Returns whether to call `fire` anyway.
    fn end_turn(&mut self, _: &mut Output<Self::Out>) -> Outcome<bool> {
        Ok(false)
    }

    fn entry_count(&self) -> usize;

    /// Starts an incremental snapshot of the current state.
    fn begin_save(&mut self, state: &mut Snapshot) -> Outcome;

    /// Writes the next chunk of the snapshot. Returns whether it is complete.
    fn save_chunk(&mut self, state: &mut Snapshot) -> Outcome<bool>;

    fn restore(&mut self, state: &Restored, time: i64) -> Outcome;
}

/// The error for a checkpoint whose state is described as `saved`, in a stage that is now described as `current`.
pub(super) fn create_mismatch_error(saved: &str, current: &str) -> BoxError {
    let advice = "change it back, or reset the stage with `Config::discard_state`";
    format!("the checkpoint holds {saved}, but the stage now has {current}; {advice}").into()
}

pub(super) struct KeyedOperatorBolt<O: Operator> {
    operator: O,
    query_server: Option<Box<dyn KeyedServer<O>>>,
    spec: OperatorSpec,
    /// The keys of processed records, which go back to the input task in the emptied batch buffer. Freeing them here
    /// would contend for the allocator of that task's thread.
    returned_keys: Vec<InputRecord<O>>,
    registry: SharedRegistry,
    metrics: Arc<OperatorMetrics>,
    max_entries: usize,
    /// This task's index in the registry.
    registry_index: usize,
    /// The highest watermark received, which a checkpoint stores.
    watermark: i64,
    /// The same as `watermark`, or `MAX_TIMESTAMP` once input has ended.
    time: i64,
    /// The last watermark emitted downstream.
    emitted_watermark: i64,
    /// The value of `Operator::get_due_time` that was last passed to `registry`.
    due: i64,
}

impl<O: Operator> KeyedOperatorBolt<O> {
    pub(super) fn new(
        operator: O,
        query_server: Option<Box<dyn KeyedServer<O>>>,
        spec: OperatorSpec,
        registry: SharedRegistry,
        metrics: Arc<OperatorMetrics>,
        max_entries: usize,
    ) -> Self {
        Self {
            operator,
            query_server,
            spec,
            returned_keys: Vec::new(),
            registry,
            metrics,
            max_entries,
            registry_index: 0,
            watermark: MIN_TIMESTAMP,
            time: MIN_TIMESTAMP,
            emitted_watermark: MIN_TIMESTAMP,
            due: MAX_TIMESTAMP,
        }
    }

    fn record_watermark(&mut self) {
        self.watermark = self.time;
        self.metrics.watermark.store(self.time, Relaxed);
    }
}

impl<O: Operator> Bolt<InputRecord<O>> for KeyedOperatorBolt<O> {
    type Out = O::Out;

    fn needs(&self) -> Needs {
        self.spec.needs.clone()
    }

    fn get_traits(&self) -> StageTraits {
        self.spec.traits
    }

    fn redeliver(&mut self, record: &Record, out: &mut Output<O::Out>) -> Outcome {
        self.operator.redeliver(record, out)
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.operator.open(cx);
        self.query_server.iter_mut().try_for_each(|server| server.open(cx))?;
        self.registry_index = self.registry.lock().add_keyed_task();
        self.metrics.clone().publish(self.spec.counters, cx);
        Ok(())
    }

    fn look_ahead(&mut self, records: &[InputRecord<O>], _: &Output<O::Out>) -> usize {
        self.operator.prefetch(records);
        0
    }

    #[inline(always)]
    fn execute(&mut self, KeyedRecord { key, at, payload }: InputRecord<O>, out: &mut Output<O::Out>) -> Outcome {
        let outcome = self.operator.process_record(KeyedRecord { key: &key, at, payload }, self.time, out);
        if std::mem::needs_drop::<O::Key>() {
            self.returned_keys.push(KeyedRecord { key, at, payload: Payload::ReturnedKey });
        }
        outcome
    }

    fn give_back(&mut self, buffer: &mut Vec<InputRecord<O>>) {
        buffer.append(&mut self.returned_keys);
    }

    fn watermark(&mut self, watermark: Watermark, out: &mut Output<O::Out>) -> Outcome {
        self.time = self.time.max(watermark.at);
        self.record_watermark();
        self.resume(out)
    }

    fn resume(&mut self, out: &mut Output<O::Out>) -> Outcome {
        if !self.operator.fire(self.time, out)? {
            out.suspend();
        } else if self.emitted_watermark < self.time && self.time < MAX_TIMESTAMP {
            self.emitted_watermark = self.time;
            out.watermark(Watermark { at: self.time, quiet: false });
        }
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<O::Out>) -> Outcome {
        let is_due = self.operator.get_due_time() <= self.time.min(MAX_TIMESTAMP - 1);
        if !out.suspended && (is_due || self.operator.end_turn(out)?) {
            // Fire from `resume` in a separate turn. That turn ends with another `flush`, which calls `end_turn`.
            out.suspend();
        }
        if out.suspended {
            return Ok(());
        }
        let (due, entries) = (self.operator.get_due_time(), self.operator.entry_count());
        if std::mem::replace(&mut self.due, due) != due {
            self.registry.lock().set_due(self.registry_index, due);
        }
        self.metrics.entries.store(entries, Relaxed);
        if entries > self.max_entries {
            let limit = self.max_entries;
            return Err(format!(
                "a task has {entries} state entries, and the limit is {limit}; \
                 use more tasks or a shorter window or expiry, or raise `max_entries`"
            )
            .into());
        }
        Ok(())
    }

    fn serve_queries(&mut self, has_input_ended: bool) {
        if let Some(server) = &mut self.query_server {
            server.serve(&mut self.operator, has_input_ended);
        }
    }

    fn finish(&mut self, out: &mut Output<O::Out>) -> Outcome {
        // Answer before the state is discarded.
        self.serve_queries(true);
        self.time = MAX_TIMESTAMP;
        self.resume(out)
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        state.put("shape", &self.spec.shape)?;
        state.put("time", &self.watermark)?;
        self.operator.begin_save(state)
    }

    fn save_more(&mut self, state: &mut Snapshot) -> Outcome<bool> {
        self.operator.save_chunk(state)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        let shape = &self.spec.shape;
        if let Some(saved) = state.all::<String>("shape")?.iter().find(|&saved| saved != shape) {
            return Err(create_mismatch_error(saved, shape));
        }
        self.time = state.all("time")?.into_iter().fold(MIN_TIMESTAMP, i64::max);
        self.record_watermark();
        self.registry.lock().restore_watermark(self.time);
        self.operator.restore(state, self.time)
    }
}
