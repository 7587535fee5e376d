//! The spout over an iterator. Its position is saved in checkpoints, and restored by skipping items.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use serde_json::{Value, json};

use crate::storage::{Restored, Snapshot};
use crate::{Emitter, Failure, Next, Outcome, Spout};

const POSITION: &str = "position";
const UNFINISHED: &str = "unfinished";
/// The state key that is present if the iterator had ended. State saved in format version 1 never has it.
const FINISHED: &str = "finished";

/// Emits what `items` yields, as fast as the job takes it, and ends when the iterator ends.
///
/// With a state directory, the spout checkpoints its position and skips to it at the next start. Once the iterator has
/// ended, a restarted job emits nothing, and fails to start if the length has changed: see [`Iter::resumable`].
pub fn iter<I: IntoIterator>(items: I) -> Iter<I::IntoIter> {
    Iter {
        items: items.into_iter(),
        blocking: false,
        resumable: None,
        next_index: 0,
        restored_index: 0,
        has_ended: false,
        unfinished_indexes: Vec::new(),
        unfinished_items: VecDeque::new(),
        redelivered_items: BTreeMap::new(),
    }
}

/// The spout that [`iter()`] makes.
pub struct Iter<I: Iterator> {
    items: I,
    blocking: bool,
    resumable: Option<bool>,
    /// The index of the item that `items` yields next, among those that it yields in every run. Indexes start at 0.
    next_index: u64,
    /// The value of `next_index` in the restored checkpoint.
    restored_index: u64,
    has_ended: bool,
    /// The indexes of the items that the last run emitted and did not finish processing, ascending. They are emitted
    /// again first, so they get the first tuple ids.
    unfinished_indexes: Vec<u64>,
    /// The items at those indexes that have not been emitted yet.
    unfinished_items: VecDeque<I::Item>,
    /// By index, the items of the dead letters that are redelivered. `None` for one that this run emits anyway.
    redelivered_items: BTreeMap<u64, Option<I::Item>>,
}

impl<I: Iterator> Iter<I> {
    /// Declares that the iterator blocks, as the lines of standard input do. It gets its own thread, and each item is
    /// emitted immediately.
    #[must_use]
    pub fn blocking(self) -> Self {
        Self { blocking: true, ..self }
    }

    /// Sets whether the iterator yields the same items in every run, so that a restart skips those already emitted.
    ///
    /// Default: `true`, except for a [blocking](Self::blocking) iterator, where skipping would drop live input.
    ///
    /// If the iterator ended in an earlier run and now has more items, the job fails to start by default: it may be
    /// different input, whose first items would be skipped. Call `resumable(true)` if it is the same input with items
    /// appended, such as a growing file.
    #[must_use]
    pub fn resumable(self, resumable: bool) -> Self {
        Self { resumable: Some(resumable), ..self }
    }

    fn is_resumable(&self) -> bool {
        self.resumable.unwrap_or(!self.blocking)
    }

    /// Emits up to `max_count` items. Returns whether the iterator has ended.
    #[inline]
    pub(super) fn emit(&mut self, mut max_count: usize, out: &mut Emitter<I::Item>) -> bool {
        if !self.unfinished_items.is_empty() {
            let count = max_count.min(self.unfinished_items.len());
            out.emit_all(self.unfinished_items.drain(..count));
            max_count -= count;
        }
        if !self.has_ended {
            let ids = out.emit_all(self.items.by_ref().take(max_count));
            self.next_index += ids.end - ids.start;
            self.has_ended = ids.end - ids.start < max_count as u64;
        }
        self.has_ended && self.unfinished_items.is_empty()
    }

    /// Whether nothing is left to emit, as far as that is known without advancing the iterator.
    pub(super) fn is_exhausted(&self) -> bool {
        self.unfinished_items.is_empty() && self.is_at_end()
    }

    fn is_at_end(&self) -> bool {
        self.has_ended || self.items.size_hint().1 == Some(0)
    }

    /// The index of the item that was emitted with the tuple id `id`.
    fn get_index(&self, id: u64) -> u64 {
        match id.checked_sub(self.unfinished_indexes.len() as u64) {
            Some(offset) => self.restored_index + offset,
            None => self.unfinished_indexes[id as usize],
        }
    }

    /// Advances to the item at `index`, which is at least `next_index`.
    fn take_item(&mut self, index: u64) -> Outcome<I::Item> {
        let skip_count = usize::try_from(index - self.next_index)?;
        self.next_index = index.saturating_add(1);
        self.items.nth(skip_count).ok_or_else(|| {
            let advice = "give it the same items, or start it afresh with `Config::discard_state`";
            format!("it had emitted {} items, and its iterator now has fewer; {advice}", self.restored_index).into()
        })
    }
}

impl<I: Iterator<Item: Send + 'static> + Send + 'static> Spout for Iter<I> {
    type Item = I::Item;

    fn is_blocking(&self) -> bool {
        self.blocking
    }

    fn is_live(&self) -> bool {
        self.blocking && !self.is_resumable()
    }

    fn next(&mut self, out: &mut Emitter<I::Item>) -> Outcome<Next> {
        let ended = self.emit(if self.blocking { 1 } else { out.room() }, out);
        Ok(if ended { Next::Done } else { Next::More })
    }

    /// The data of a dead-letter record is the index of its item.
    fn describe(&mut self, id: u64, _: &Failure) -> Option<Value> {
        Some(json!({ POSITION: self.get_index(id) }))
    }

    /// Returns the item at the `position` in a dead letter's `data`, or no item if this run emits it anyway. The dead
    /// letter must have been passed to `Topology::redeliver`, so that [`restore`](Self::restore) has kept its item.
    fn decode(&mut self, data: &Value) -> Outcome<Vec<I::Item>> {
        let index = data[POSITION].as_u64().ok_or("the record has no `position`")?;
        let item = self.redelivered_items.remove(&index).ok_or_else(|| {
            format!(
                "item {index} of an iterator can be fed back only by `Topology::redeliver`, to a resumable spout that \
                 starts from the state directory of the run that failed it"
            )
        })?;
        Ok(Vec::from_iter(item))
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        if !self.is_resumable() {
            return Ok(());
        }
        state.put(POSITION, &self.next_index)?;
        if self.is_at_end() {
            state.put(FINISHED, &true)?;
        }
        let emitted_count = self.unfinished_indexes.len() - self.unfinished_items.len();
        self.unfinished_indexes[emitted_count..].iter().try_for_each(|index| state.put(UNFINISHED, index))
    }

    fn save_unfinished(&mut self, ids: &[u64], state: &mut Snapshot) -> Outcome<bool> {
        ids.iter().try_for_each(|&id| state.put(UNFINISHED, &self.get_index(id))).map(|()| true)
    }

    /// Skips to the stored position. Without `resumable(true)`, an iterator that had ended there must end there again.
    fn restore(&mut self, state: &Restored) -> Outcome {
        if !self.is_resumable() {
            return Ok(());
        }
        if state.saved_tasks() != state.tasks() {
            let (before, now) = (state.saved_tasks(), state.tasks());
            let reason = "and a position in one iterator means nothing in another";
            return Err(format!("it had {before} task(s) and now has {now}, {reason}").into());
        }
        self.restored_index = state.own(POSITION)?.pop().unwrap_or(0);
        let unfinished: BTreeSet<u64> = state.own(UNFINISHED)?.into_iter().collect();
        let redelivered = state.get_redelivered_data().iter().filter_map(|data| data[POSITION].as_u64());
        self.redelivered_items = redelivered.map(|index| (index, None)).collect();
        let skipped = self.redelivered_items.range(..self.restored_index).map(|(index, _)| index);
        for index in skipped.chain(&unfinished).copied().collect::<BTreeSet<_>>() {
            let item = self.take_item(index)?;
            if unfinished.contains(&index) {
                self.unfinished_items.push_back(item);
            } else {
                self.redelivered_items.insert(index, Some(item));
            }
        }
        self.unfinished_indexes = Vec::from_iter(unfinished);
        if self.next_index < self.restored_index {
            self.take_item(self.restored_index - 1)?;
        }
        self.has_ended = !state.own::<bool>(FINISHED)?.is_empty() && self.resumable != Some(true);
        if self.has_ended && self.items.next().is_some() {
            return Err(format!(
                "its iterator ended after {0} items in an earlier run, and now has more. If it is the same input with \
                 items appended, call `.resumable(true)` to skip the first {0}. If it is other input, start once with \
                 `Config::discard_state` for this stage, or use another state directory",
                self.restored_index
            )
            .into());
        }
        Ok(())
    }
}

/// Only a spout that no job owns yet can be cloned, so there is no restored state to copy.
impl<I: Iterator + Clone> Clone for Iter<I> {
    fn clone(&self) -> Self {
        Self { blocking: self.blocking, resumable: self.resumable, ..iter(self.items.clone()) }
    }
}

impl<I: Iterator + fmt::Debug> fmt::Debug for Iter<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Iter").field("items", &self.items).field("next_index", &self.next_index).finish()
    }
}
