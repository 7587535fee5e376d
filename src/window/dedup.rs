//! Deduplication: keyed state that records whether a key has been seen.
//!
//! If a downstream stage can fail, duplicates are flagged and forwarded to this stage's retry point, which tracks and
//! retries its output. The retry point drops a duplicate once the first occurrence is delivered, and emits the
//! duplicate if the first occurrence fails permanently.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::key::KeyOf;
use super::operator_metrics::{CounterKind, OperatorMetrics};
use super::process::KeyedStateKind;
use super::time::TimeOf;
use super::{Events, KeyState, Process};
use crate::base::key_hash::key_hash;
use crate::base::ordering_key::{DUPLICATE, to_ordering_key};
use crate::{Outcome, Output, Stream};

#[derive(Clone)]
struct Dedup {
    ttl: Duration,
    metrics: Arc<OperatorMetrics>,
    /// Whether to emit a replayed tuple even if its key has been seen. Set on a cluster, where the spout replays a
    /// failed tuple through this stage.
    passes_replays: bool,
}

impl<K: Hash, T: Clone + Send + 'static> Process<K, T> for Dedup {
    type State = bool;
    type Out = T;

    fn expiry(&self) -> Duration {
        self.ttl
    }

    #[inline]
    fn event(&mut self, event: T, id: &mut KeyState<K, bool>, out: &mut Output<T>) -> Outcome {
        if !std::mem::replace(id.state, true) || (self.passes_replays && out.attempt() > 1) {
            out.emit(event);
            return Ok(());
        }
        self.metrics.increment(CounterKind::Duplicate);
        if out.needs_keys {
            out.emit(event);
            out.set_ordering_key(|| to_ordering_key(key_hash(id.key)) | DUPLICATE);
        }
        Ok(())
    }
}

impl<T: Clone + Send + 'static, C: TimeOf<T>, K: KeyOf<T>> Events<T, C, K> {
    /// Emits the first event with each key, and counts and drops the others.
    ///
    /// A duplicate is held while the first event with its key is pending downstream, and is emitted if that event fails
    /// permanently. A key expires once it has not been seen for `memory`.
    pub fn dedup(self, memory: Duration) -> Stream<T> {
        let passes_replays = self.on_cluster();
        let create_process =
            |metrics: &Arc<OperatorMetrics>| Dedup { ttl: memory, metrics: metrics.clone(), passes_replays };
        self.add_keyed_state(KeyedStateKind::Dedup, create_process, &())
    }
}
