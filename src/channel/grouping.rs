//! Groupings: the strategies that select the downstream task for each tuple.

use crate::Outcome;
use crate::base::key_hash::get_task_index;
use crate::channel::batch::Batch;

/// How one task partitions its output among the tasks of the next stage.
pub(crate) enum Grouping<T> {
    /// Sends whole batches to the task with the fewest batches in flight.
    Shuffle,
    /// Like `Shuffle`, but prefers a task on the sender's worker while its channel has credit.
    Local,
    /// Sends whole batches to task 0.
    Global,
    /// Routes each tuple individually.
    Scatter(Scatter<T>),
}

/// A function that moves a batch's tuples and their lineage into the output batches, one for each downstream task.
pub(crate) type Scatter<T> = Box<dyn FnMut(&mut Batch<T>, &mut [Batch<T>]) -> Outcome + Send>;

impl<T: 'static> Grouping<T> {
    /// Returns whether any downstream task may receive any batch.
    pub(crate) fn is_shuffle(&self) -> bool {
        matches!(self, Self::Shuffle | Self::Local)
    }

    /// Routes each tuple to the task index that `choose` returns, given the tuple and the task count.
    pub(crate) fn unicast(mut choose: impl FnMut(&T, usize) -> usize + Send + 'static) -> Self {
        let mut moves = Vec::new();
        Self::Scatter(Box::new(move |batch, parts| {
            moves.clear();
            let items = batch.items.drain(..);
            let routed = match batch.lineage.is_empty() {
                true => route_items(items, parts, &mut choose, |_| {}),
                false => route_items(items, parts, &mut choose, |task| moves.push((moves.len() as u32, task))),
            };
            routed.map_err(|task| describe_invalid_task(task, parts.len()))?;
            batch.lineage.scatter(&moves, parts);
            Ok(())
        }))
    }

    /// Routes a clone of each tuple to every task index that `choose` appends to its list.
    pub(crate) fn multicast(mut choose: impl FnMut(&T, usize, &mut Vec<usize>) + Send + 'static) -> Self
    where
        T: Clone,
    {
        let (mut moves, mut chosen) = (Vec::new(), Vec::new());
        Self::Scatter(Box::new(move |batch, parts| {
            let tasks = parts.len();
            moves.clear();
            for (index, item) in batch.items.drain(..).enumerate() {
                choose(&item, tasks, &mut chosen);
                for (item, task) in std::iter::repeat_n(item, chosen.len()).zip(chosen.drain(..)) {
                    parts.get_mut(task).ok_or_else(|| describe_invalid_task(task, tasks))?.items.push(item);
                    moves.push((index as u32, task as u32));
                }
            }
            batch.lineage.scatter(&moves, parts);
            Ok(())
        }))
    }

    pub(crate) fn all() -> Self
    where
        T: Clone,
    {
        Self::Scatter(Box::new(|batch, parts| {
            for (ordinal, part) in (1..).zip(&mut parts[1..]) {
                batch.copy_to(part, ordinal);
            }
            batch.lineage.mark_as_copy(0);
            std::mem::swap(batch, &mut parts[0]);
            Ok(())
        }))
    }

    /// Maps each key to two candidate tasks, and routes a tuple to the one that this sender has sent fewer tuples to.
    pub(crate) fn partial_key(hash: impl Fn(&T) -> u64 + Send + 'static) -> Self {
        let mut sent = Vec::new();
        Self::unicast(move |item, tasks| {
            sent.resize(tasks, 0u64);
            let hash = hash(item);
            let first = get_task_index(hash, tasks);
            let second = (first + 1 + get_task_index(hash << 32, tasks - 1)) % tasks;
            let task = if sent[second] < sent[first] { second } else { first };
            sent[task] += 1;
            task
        })
    }
}

/// Moves each of `items` to the batch in `parts` whose index `choose` returns, and passes that index to `record_task`.
/// Returns the first index that is out of range as an error.
///
/// Never inlined, so that the loop's variables stay in registers.
#[inline(never)]
fn route_items<T>(
    items: std::vec::Drain<'_, T>,
    parts: &mut [Batch<T>],
    choose: &mut impl FnMut(&T, usize) -> usize,
    mut record_task: impl FnMut(u32),
) -> Result<(), usize> {
    for item in items {
        let task = choose(&item, parts.len());
        parts.get_mut(task).ok_or(task)?.items.push(item);
        record_task(task as u32);
    }
    Ok(())
}

#[cold]
fn describe_invalid_task(task: usize, tasks: usize) -> String {
    format!("its grouping returned task index {task}, but the next stage has {tasks} tasks")
}
