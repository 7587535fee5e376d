//! The stream methods that select a grouping. The routing itself is in `channel/grouping.rs`.

use std::hash::Hash;
use std::sync::Arc;

use super::Stream;
use super::wiring::MakeGrouping;
use crate::base::key_hash::{get_task_index, key_hash};
use crate::channel::grouping::Grouping;

/// # Groupings
///
/// Any grouping also prevents the next stage from being fused (chained), so that it can run on another core.
impl<T: Send + 'static, P> Stream<T, P> {
    /// Sends whole batches to the task with the shortest queue.
    pub fn shuffle(self) -> Self {
        self.group("shuffle", || Grouping::Shuffle)
    }

    /// Like [`shuffle`](Self::shuffle), but prefers a task on the sender's worker while that task has capacity.
    pub fn local_or_shuffle(self) -> Self {
        self.group("local or shuffle", || Grouping::Local)
    }

    /// Sends tuples with equal keys to the same task. First attempts from one sending task keep their order.
    ///
    /// If the compiler says that a "lifetime may not live long enough", the key is borrowed: use
    /// [`by_key_ref`](Self::by_key_ref). For a window or keyed state, use [`key_by`](Self::key_by).
    pub fn by_key<K: Hash>(self, key: impl Fn(&T) -> K + Clone + Send + Sync + 'static) -> Self {
        self.choose("by key", move |item, tasks| get_task_index(key_hash(&key(item)), tasks))
    }

    /// Like [`by_key`](Self::by_key), for a key that is borrowed from the tuple, as in `|order| &order.customer`.
    pub fn by_key_ref<K: Hash + ?Sized>(self, key: impl Fn(&T) -> &K + Clone + Send + Sync + 'static) -> Self {
        self.choose("by key", move |item, tasks| get_task_index(key_hash(key(item)), tasks))
    }

    /// Spreads each key over two tasks, choosing the less loaded one, to balance hot keys. Order is not preserved.
    pub fn partial_key<K: Hash>(self, key: impl Fn(&T) -> K + Clone + Send + Sync + 'static) -> Self {
        let hash = move |item: &T| key_hash(&key(item));
        self.group("partial key", move || Grouping::partial_key(hash.clone()))
    }

    /// Sends every tuple to every task.
    pub fn all(self) -> Self
    where
        T: Clone,
    {
        self.group("all", Grouping::all)
    }

    /// Sends every tuple to task 0.
    pub fn global(self) -> Self {
        self.group("global", || Grouping::Global)
    }

    /// Sends each tuple to the task index that `task` returns, given the tuple and the task count.
    ///
    /// An index that is out of range stops the job.
    pub fn direct(self, task: impl FnMut(&T, usize) -> usize + Clone + Send + Sync + 'static) -> Self {
        self.choose("direct", task)
    }

    /// Like [`direct`](Self::direct), but `tasks` appends any number of task indexes, possibly none, to the given list.
    pub fn custom(self, tasks: impl FnMut(&T, usize, &mut Vec<usize>) + Clone + Send + Sync + 'static) -> Self
    where
        T: Clone,
    {
        self.group("custom", move || Grouping::multicast(tasks.clone()))
    }

    fn choose(self, label: &'static str, task: impl FnMut(&T, usize) -> usize + Clone + Send + Sync + 'static) -> Self {
        self.group(label, move || Grouping::unicast(task.clone()))
    }

    fn group(mut self, label: &'static str, make: impl Fn() -> Grouping<T> + Send + Sync + 'static) -> Self {
        let make: MakeGrouping<T> = Arc::new(make);
        self.sources.iter_mut().for_each(|source| (source.grouping, source.label) = (Some(make.clone()), label));
        self
    }
}
