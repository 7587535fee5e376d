//! The operations on a [`Lineage`], which maps each tuple of a batch to the tracked tuple that it derives from.
//!
//! A *run* is a sequence of consecutive tuples that share one ack token. A tuple's *slot* is the index of its tracked
//! tuple in the tracked batch. Its *path* distinguishes it from other tuples with that slot; see `history.rs`.

use super::token::Run;
use super::{AckToken, Lineage, Span, extend_path};

/// The slots and paths of consecutive tuples. `paths` may be shorter than `slots`; a missing path is 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct RunSlots<'a> {
    pub(crate) slots: &'a [u16],
    paths: &'a [u64],
}

impl RunSlots<'_> {
    #[inline]
    pub(crate) fn get_path(&self, index: usize) -> u64 {
        self.paths.get(index).copied().unwrap_or(0)
    }
}

impl Lineage {
    pub(crate) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Clears a lineage from which `take` has removed every run, for reuse.
    pub(crate) fn reset(&mut self) {
        self.slots.clear();
        self.paths.clear();
        (self.closed, self.taken) = (0, 0);
    }

    /// Initializes the lineage of a newly tracked batch (a root) of `len` tuples, as one run with `token`.
    pub(crate) fn set_root(&mut self, len: u16, token: AckToken) {
        self.slots.extend(0..len);
        self.close(Some(token));
    }

    /// Assigns `slot` to the tuples added to the batch since the last call. `len` is the batch's new length.
    #[inline]
    pub(crate) fn mark(&mut self, len: usize, slot: u16) {
        while self.slots.len() < len {
            self.slots.push(slot);
        }
    }

    /// Appends one tuple to the run being built.
    #[inline]
    pub(crate) fn push(&mut self, slot: u16, path: u64) {
        if path != 0 {
            self.paths.resize(self.slots.len(), 0);
            self.paths.push(path);
        }
        self.slots.push(slot);
    }

    /// Returns the number of tuples, including those that `take` has removed.
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    /// Iterates over the length and the token of each run that `take` has not removed.
    pub(crate) fn iter_runs(&self) -> impl Iterator<Item = (usize, Option<&AckToken>)> {
        self.runs.iter().map(|run| (run.len, run.token.as_ref()))
    }

    /// Iterates over the slot and the path of each tuple that `take` has not removed.
    pub(crate) fn iter_slots_and_paths(&self) -> impl Iterator<Item = (u16, u64)> {
        (self.taken..self.slots.len()).map(|index| (self.slots[index], self.paths.get(index).copied().unwrap_or(0)))
    }

    /// Releases every token, and clears the lineage.
    pub(crate) fn release(&mut self) {
        self.runs.drain(..).filter_map(|run| run.token).for_each(AckToken::release);
        self.reset();
    }

    /// Marks the tuples added since the last run as untracked. `len` is the batch's new length.
    pub(crate) fn skip(&mut self, len: usize) {
        self.slots.resize(len, 0);
        self.close(None);
    }

    /// Closes the run being built with a token derived from `parent`. Returns whether the run has any tuples.
    pub(crate) fn inherit(&mut self, parent: Option<&AckToken>) -> bool {
        let marked = &self.slots[self.closed..];
        let any = !marked.is_empty();
        if any {
            self.close(parent.map(|parent| parent.derive(Span::enclosing(marked))));
        }
        any
    }

    /// Closes the run being built with `token`.
    pub(crate) fn close(&mut self, token: Option<AckToken>) {
        let len = self.slots.len() - self.closed;
        self.closed = self.slots.len();
        if len > 0 {
            self.runs.push_back(Run { len, token });
        }
    }

    /// Removes the first run, or its first `max_len` tuples, and returns their token and slots.
    pub(crate) fn take(&mut self, max_len: usize) -> Option<(Option<AckToken>, RunSlots<'_>)> {
        let run = self.runs.front_mut()?;
        let (front, rest) = self.slots[self.taken..][..run.len].split_at(max_len.min(run.len));
        let taken = RunSlots { slots: front, paths: self.paths.get(self.taken..).unwrap_or_default() };
        self.taken += front.len();
        if rest.is_empty() {
            return self.runs.pop_front().map(|run| (run.token, taken));
        }
        run.len = rest.len();
        let token = run.token.as_mut().map(|whole| {
            let (front, rest) = (whole.derive(Span::enclosing(front)), whole.derive(Span::enclosing(rest)));
            std::mem::replace(whole, rest).release_silently();
            front
        });
        Some((token, taken))
    }

    /// Undoes `take` for the last `len` tuples that it removed. They get a token derived from `parent`.
    pub(crate) fn put_back(&mut self, len: usize, parent: Option<&AckToken>) {
        self.taken -= len;
        let token = parent.map(|parent| parent.derive(Span::enclosing(&self.slots[self.taken..][..len])));
        self.runs.push_front(Run { len, token });
    }

    /// Moves the lineage of the first `len` tuples to `chunk`.
    pub(crate) fn split_into(&mut self, mut len: usize, chunk: &mut Self) {
        while len > 0
            && let Some((token, run)) = self.take(len)
        {
            len -= run.slots.len();
            if run.paths.is_empty() {
                chunk.slots.extend_from_slice(run.slots);
            } else {
                run.slots.iter().enumerate().for_each(|(index, &slot)| chunk.push(slot, run.get_path(index)));
            }
            chunk.close(token);
        }
    }

    /// Fills the empty lineage `copy` for a copy of the batch, with a duplicate of each token.
    pub(crate) fn duplicate(&self, copy: &mut Self) {
        copy.slots.extend_from_slice(&self.slots[self.taken..]);
        copy.paths.extend_from_slice(self.paths.get(self.taken..).unwrap_or_default());
        copy.closed = copy.slots.len();
        let runs = self.runs.iter().map(|run| Run { len: run.len, token: run.token.as_ref().map(AckToken::duplicate) });
        copy.runs.extend(runs);
    }

    /// Extends each tuple's path with the copy number `ordinal`, if the tracking task has enabled `logs_parts`.
    pub(crate) fn mark_as_copy(&mut self, ordinal: u64) {
        if self.iter_runs().any(|(_, token)| token.is_some_and(logs_parts)) {
            self.paths.resize(self.slots.len(), 0);
            self.paths.iter_mut().for_each(|path| *path = get_copy_path(*path, ordinal));
        }
    }

    /// Distributes this lineage among the output batches `parts`. `moves` lists `(tuple index, index in parts)` pairs
    /// in tuple order.
    pub(crate) fn scatter<P: AsMut<Self>>(&mut self, moves: &[(u32, u32)], parts: &mut [P]) {
        let (mut moves, mut first) = (moves, 0);
        while let Some((token, run)) = self.take(usize::MAX) {
            let (run_moves, end) = (moves, first + run.slots.len());
            moves = &run_moves[run_moves.partition_point(|&(tuple, _)| (tuple as usize) < end)..];
            let run_moves = &run_moves[..run_moves.len() - moves.len()];
            if token.as_ref().is_some_and(logs_parts) {
                for copies in run_moves.chunk_by(|left, right| left.0 == right.0) {
                    let index = copies[0].0 as usize - first;
                    let path = run.get_path(index);
                    for (ordinal, &(_, part)) in (0..).zip(copies) {
                        let path = if copies.len() > 1 { get_copy_path(path, ordinal) } else { path };
                        parts[part as usize].as_mut().push(run.slots[index], path);
                    }
                }
            } else {
                for &(tuple, part) in run_moves {
                    parts[part as usize].as_mut().slots.push(run.slots[tuple as usize - first]);
                }
            }
            first = end;
            parts.iter_mut().for_each(|part| _ = part.as_mut().inherit(token.as_ref()));
            token.into_iter().for_each(if run_moves.is_empty() {
                AckToken::release
            } else {
                AckToken::release_silently
            });
        }
        self.reset();
    }
}

fn logs_parts(token: &AckToken) -> bool {
    token.has_event_log(|event_log| event_log.mode.logs_parts)
}

/// Returns the path of copy number `ordinal` of the tuple at `path`, for a `tee` or a grouping that copies tuples.
///
/// The original is copy 0, and gets a new path too. Otherwise copy 1 of copy 0 would equal copy 0 of copy 1.
fn get_copy_path(path: u64, ordinal: u64) -> u64 {
    // The complement keeps copy numbers distinct from a stage's output indexes, which also count up from 0.
    extend_path(path, !ordinal)
}

impl AsMut<Self> for Lineage {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}
