//! The spout behind [`Topology::dead_letters`](crate::Topology::dead_letters).
//!
//! In a durable job, a record is emitted only after the checkpoint that holds it is committed, since a crash would
//! otherwise also replay its item. Where records reach a stateful stage, each must take effect exactly once, so the
//! spout's position also lists the records that it has emitted.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::dead_letter::{DeadLetterQueue, Record};
use crate::storage::{Restored, Snapshot};
use crate::{Context, Emitter, Failure, Needs, Next, Outcome, Spout, Tracking};

const EMITTED_SECTION: &str = "emitted";

/// Emits the job's records, and ends once every task that can submit one has ended, not counting tasks
/// downstream of this spout.
pub(crate) struct DeadLetterSpout {
    queue: Arc<DeadLetterQueue>,
    /// The submission number and the id of each record that it has emitted and the queue still holds, by tuple id.
    emitted: HashMap<u64, (u64, String)>,
    is_durable: bool,
    is_exactly_once: bool,
    /// The tuple ids of the records that the last `save` wrote. They leave the queue when that save is committed.
    saved_ids: Vec<u64>,
}

impl DeadLetterSpout {
    pub(crate) fn new(queue: Arc<DeadLetterQueue>) -> Self {
        Self { queue, emitted: HashMap::new(), is_durable: false, is_exactly_once: false, saved_ids: Vec::new() }
    }
}

impl Spout for DeadLetterSpout {
    type Item = Record;

    fn tracking(&self) -> Option<Tracking> {
        Some(Tracking::default())
    }

    fn needs(&self) -> Needs {
        Needs::default().refuse("the dead-letter stream spans one process; use `spout_with_dead_letters`")
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.is_durable = cx.is_durable();
        self.is_exactly_once = cx.is_durable() && cx.feeds_state();
        self.queue.set_stream_waker(cx.waker());
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<Record>) -> Outcome<Next> {
        out.enable_retries();
        let Some(records) = self.queue.take_unemitted(out.room(), self.is_durable) else { return Ok(Next::Done) };
        let next = if records.is_empty() && out.room() > 0 { Next::Idle } else { Next::More };
        for (number, record) in records {
            let record_id = record.id.clone();
            self.emitted.insert(out.emit(record), (number, record_id));
        }
        if next == Next::Idle && self.queue.has_unemitted() {
            out.request_checkpoint();
        }
        Ok(next)
    }

    fn drain(&mut self, out: &mut Emitter<Record>) -> Outcome<Next> {
        self.next(out)
    }

    fn ack(&mut self, ids: Range<u64>) {
        if !self.is_exactly_once {
            self.queue.remove(ids.filter_map(|id| Some(self.emitted.remove(&id)?.0)));
        }
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.saved_ids = self.emitted.keys().copied().filter(|_| self.is_exactly_once).collect();
        self.saved_ids.iter().try_for_each(|id| state.put(EMITTED_SECTION, &self.emitted[id].1))
    }

    fn committed(&mut self) {
        self.queue.remove(self.saved_ids.drain(..).filter_map(|id| Some(self.emitted.remove(&id)?.0)));
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.queue.remove(self.queue.find_numbers(&state.all(EMITTED_SECTION)?.into_iter().collect()));
        Ok(())
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        let Some((number, _)) = self.emitted.remove(&id) else { return Err(failure) };
        if self.queue.redirect_to_file(number) {
            return Ok(());
        }
        self.queue.remove([number]);
        Err(failure)
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.fail(id, failure)
    }

    fn acks_after_checkpoint(&self) -> bool {
        false
    }
}
