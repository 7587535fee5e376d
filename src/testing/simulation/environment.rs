//! The state that outlasts a simulated job's restarts: its sources' input, outages, and a log of what each stage saw. A
//! *root id* (`Event::root_id`) identifies the source event or window result that an event derives from.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;

use super::event::{Event, Total};
use crate::dead_letter::Record;

pub(super) type SharedEnvironment = Arc<Mutex<Environment>>;

#[derive(Default)]
pub(super) struct Environment {
    /// The number of restarts so far.
    pub(super) run: usize,
    pub(super) crashed_runs: BTreeSet<usize>,
    pub(super) sources: Vec<SourceState>,
    pub(super) nodes: Vec<NodeLog>,
    /// Whether the script is over, so that sources end.
    pub(super) is_closed: bool,
    pub(super) is_repaired: bool,
    /// By root id, the number of failed attempts that the job may count towards the retry limit.
    pub(super) failure_counts: HashMap<u64, u32>,
    /// The root ids that the job was allowed to stop retrying.
    pub(super) undeliverable_roots: HashSet<u64>,
    /// The root ids that a stage failed before it succeeded with another event. The job may suspect that they are bad
    /// input, so their failures are no evidence of an outage.
    pub(super) suspect_roots: HashSet<u64>,
    /// The root ids whose sender knows that they have failed permanently.
    pub(super) rejected_roots: HashSet<u64>,
    /// The dead letters, in the order of their delivery.
    pub(super) records: Vec<Record>,
    /// The ids of the records that the job has accepted for redelivery.
    pub(super) redelivered_ids: HashSet<String>,
    /// The root ids of those records.
    pub(super) redelivered_roots: HashSet<u64>,
    /// The message of the error of kind `Lost` that some run has ended with.
    pub(super) reported_loss: Option<String>,
}

#[derive(Default)]
pub(super) struct SourceState {
    pub(super) arrived_count: usize,
    /// For a `SourceKind::Sender`, the indexes of the events that it will not send again: acked, or given up.
    pub(super) settled_indexes: BTreeSet<usize>,
    pub(super) waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct NodeLog {
    /// The number of the current outage, if there is one.
    pub(super) outage: Option<usize>,
    /// The root ids whose failures in this run have revealed `outage` to the job, which must then be unhealthy.
    pub(super) withheld_roots: BTreeSet<u64>,
    /// The root ids that any task has failed since the stage's last success, each with whether its latest failure
    /// counted towards the retry limit.
    pub(super) recently_failed_roots: BTreeMap<u64, bool>,
    /// The id and the root id of the one event that keeps failing with an *unclassified* error, which is neither
    /// `permanent` nor `transient`. `None` until that event is chosen.
    pub(super) unclassified_bad_ids: Option<(u64, u64)>,
    /// The stage's attempts at each event, by the event's `id` and `value`.
    pub(super) attempts: HashMap<(u64, Total), Attempts>,
    /// The events that a sink has written, keyed by the order in which it received them.
    pub(super) writes: BTreeMap<u64, Observation<Event>>,
    pub(super) received_count: u64,
    /// By key, each value that a stateful stage's state has had.
    pub(super) totals: BTreeMap<u8, Vec<Observation<Total>>>,
    /// The first revised result (`revision` above 0) that a window has emitted.
    pub(super) revised_row: Option<Event>,
}

/// What a fallible stage has done with one event.
#[derive(Default)]
pub(super) struct Attempts {
    pub(super) count: u64,
    pub(super) is_accepted: bool,
    /// Whether some attempt has failed with a permanent error.
    pub(super) is_rejected: bool,
    /// The `root_id` that the event had in each failed attempt.
    pub(super) failed_roots: BTreeSet<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Observation<T> {
    pub(super) run: usize,
    pub(super) value: T,
}

impl Environment {
    /// Adds `record`, unless it was delivered before.
    pub(super) fn add_record(&mut self, record: Record) {
        if self.records.iter().all(|known| known.id != record.id) {
            log::trace!("dead letter {record}");
            self.records.push(record);
        }
    }

    /// Whether the job has seen an outage of `node`, and must still retry every event whose failure revealed it.
    pub(super) fn is_outage_evident(&self, node: usize) -> bool {
        let roots = &self.nodes[node].withheld_roots;
        !roots.is_empty() && roots.iter().all(|root_id| !self.undeliverable_roots.contains(root_id))
    }

    pub(super) fn wake_sources(&self) {
        self.sources.iter().flat_map(|source| &source.waker).for_each(Waker::wake_by_ref);
    }
}
