//! A dead-letter [`Record`], its JSON form, and the [`Mailbox`] through which a task receives redelivered records.
//!
//! Both types are defined here because they are mutually recursive: a record refers to its retry point's mailbox.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Failure;
use crate::ack::{History, OutputId};
use crate::base::copier::Copier;
use crate::base::failure::Finality;
use crate::sync::notifier::TaskNotifier;

/// Why an item became a dead letter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// A stage failed it, and no retry is left.
    #[default]
    Failed,
    /// Its window can no longer be revised.
    Late,
    /// Its timestamp is too far ahead of the wall clock.
    Absurd,
    /// Its source could not decode it.
    Undecodable,
}

/// An item that a job could not process. It serializes as the JSON object that the state directory's files hold, and
/// `Display` writes that as one line.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// A unique id. A record that is delivered again after a crash keeps its id.
    pub id: String,
    /// The stage that failed the item.
    pub stage: String,
    /// The stage that [`data`](Self::data) comes from, and that the record is redelivered to.
    pub origin: String,
    /// The category of the failure.
    pub kind: Kind,
    /// The error message.
    pub reason: String,
    #[serde(default)]
    pub(crate) redelivery: Redelivery,
    /// The source's bytes or position, or a window's key and state. `Null` if the origin cannot serialize the item.
    #[serde(flatten, with = "flattened_data")]
    pub data: Value,
    /// Returns a clone of the tuple, which exists only in memory.
    #[serde(skip)]
    copy: Option<Arc<dyn Fn() -> Box<dyn Any> + Send + Sync>>,
    /// The mailbox of the retry point that created the record, if one did.
    #[serde(skip)]
    pub(crate) mailbox: Option<Weak<Mailbox>>,
    /// The tuple's ordering key and sequence number at that retry point.
    #[serde(skip)]
    pub(crate) output_id: Option<OutputId>,
}

/// The stored fields that determine where a record is redelivered, and which stages process it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Redelivery {
    /// Whether a redelivery would apply the tuple, or one derived from it, to state a second time.
    is_applied: bool,
    /// The index of the origin's task that receives the record, unless `key_hash` is set.
    pub(crate) task: usize,
    #[serde(skip_serializing_if = "Option::is_none", with = "optional_hex")]
    pub(crate) key_hash: Option<u64>,
    /// The index of the failed item among those that `data` decodes to. `None` means all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) item_index: Option<usize>,
    /// The stages that failed the tuple. Only the branches that lead to them receive it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stages: Vec<String>,
    /// [`History::parts`], with each part id in hexadecimal, so that no JSON reader rounds it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    parts: BTreeMap<String, u32>,
}

/// Serializes a 64-bit hash in hexadecimal, because JSON readers that parse numbers as floats would round it.
mod optional_hex {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(hash: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
        hash.map(|hash| format!("{hash:016x}")).serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        text.map(|text| u64::from_str_radix(&text, 16).map_err(D::Error::custom)).transpose()
    }
}

/// Serializes the fields of `data` as fields of the record. If `data` is not an object, or one of its field names is
/// reserved, it is nested under `"data"` instead.
mod flattened_data {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use serde_json::{Map, Value};

    const RESERVED_FIELDS: [&str; 7] = ["id", "stage", "origin", "kind", "reason", "redelivery", "data"];

    pub(super) fn serialize<S: Serializer>(data: &Value, serializer: S) -> Result<S::Ok, S::Error> {
        match data {
            Value::Null => Map::new().serialize(serializer),
            Value::Object(fields) if !RESERVED_FIELDS.iter().any(|&name| fields.contains_key(name)) => {
                fields.serialize(serializer)
            }
            other => serializer.collect_map([("data", other)]),
        }
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
        let mut fields = Map::deserialize(deserializer)?;
        Ok(fields.remove("data").unwrap_or(if fields.is_empty() { Value::Null } else { Value::Object(fields) }))
    }
}

impl Record {
    /// Returns a clone of the tuple as the [`origin`](Self::origin) stage emitted it. Returns `None` if its type is not
    /// `T`, or if the record has no copy: one is kept only for a `Clone` type, in this run of the job.
    pub fn item<T: 'static>(&self) -> Option<T> {
        self.copy.as_ref()?().downcast().ok().map(|item| *item)
    }

    /// Returns whether [`JobHandle::redeliver`](crate::JobHandle::redeliver) accepts the record: it has `data` or a
    /// copy of the tuple, and no stateful stage would apply that tuple twice.
    pub fn can_redeliver(&self) -> bool {
        !self.redelivery.is_applied && (self.copy.is_some() || !self.data.is_null())
    }

    /// Creates a record of an item that `origin` itself has rejected. The queue assigns its id on submission.
    pub(crate) fn new(origin: &str, kind: Kind, reason: String) -> Self {
        let (id, redelivery, data, copy, mailbox, output_id) = Default::default();
        let (stage, origin) = (origin.into(), origin.into());
        Self { id, stage, origin, kind, reason, redelivery, data, copy, mailbox, output_id }
    }

    /// Creates the record of a tuple of `origin` that will not be retried after `failure`.
    pub(crate) fn from_failure(origin: &str, failure: &Failure, failed_stages: &[String], history: &History) -> Self {
        let reason = failure.error().map_or_else(|| failure.to_string(), ToString::to_string);
        let stages = if failed_stages.is_empty() { &history.target_stages } else { failed_stages };
        let redelivery = Redelivery {
            is_applied: failure.get_finality() == Finality::Applied || history.is_fully_absorbed,
            stages: stages.to_vec(),
            parts: history.parts.iter().map(|(part_id, &count)| (format!("{part_id:016x}"), count)).collect(),
            ..Redelivery::default()
        };
        Self { stage: failure.stage().unwrap_or(origin).into(), redelivery, ..Self::new(origin, Kind::Failed, reason) }
    }

    pub(crate) fn with_data(self, data: Value) -> Self {
        Self { data, ..self }
    }

    pub(crate) fn with_copy<T: Send + 'static>(self, item: T, copier: Copier<T>) -> Self {
        let item = Mutex::new(item);
        Self { copy: Some(Arc::new(move || Box::new((copier.clone_one)(&item.lock())))), ..self }
    }

    /// Returns the history for a redelivery, which limits it to the branches and the derived tuples that failed.
    pub(crate) fn get_history(&self) -> History {
        let parse = |(part_id, &count): (&String, &u32)| Some((u64::from_str_radix(part_id, 16).ok()?, count));
        let parts = self.redelivery.parts.iter().filter_map(parse).collect();
        History { parts, target_stages: self.redelivery.stages.clone(), ..History::default() }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The records that have been redelivered to one task, and that it has not processed yet.
///
/// The queue is unbounded, because the host already held each of these records in memory.
#[derive(Debug)]
pub(crate) struct Mailbox {
    pub(super) task_notifier: Arc<TaskNotifier>,
    /// `None` once the mailbox is closed, because the task has ended.
    records: Mutex<Option<VecDeque<Record>>>,
    /// Lets [`pop`](Self::pop), which runs in every turn, skip the lock.
    has_records: AtomicBool,
}

impl Mailbox {
    pub(crate) fn new(task_notifier: Arc<TaskNotifier>) -> Arc<Self> {
        Arc::new(Self { task_notifier, records: Mutex::new(Some(VecDeque::new())), has_records: false.into() })
    }

    /// Enqueues a clone of `record` and notifies the task. Returns `false` if the mailbox is closed.
    pub(super) fn push(&self, record: &Record) -> bool {
        let Some(records) = &mut *self.records.lock() else { return false };
        records.push_back(record.clone());
        self.has_records.store(true, Ordering::Relaxed);
        self.task_notifier.notify();
        true
    }

    #[inline]
    pub(crate) fn pop(&self) -> Option<Record> {
        if !self.has_records.load(Ordering::Relaxed) {
            return None;
        }
        let mut records = self.records.lock();
        let record = records.as_mut().and_then(VecDeque::pop_front);
        self.has_records.store(record.is_some(), Ordering::Relaxed);
        record
    }

    /// Closes the mailbox if it is empty. Returns whether it is closed.
    pub(crate) fn try_close(&self) -> bool {
        let mut records = self.records.lock();
        records.take_if(|records| records.is_empty());
        records.is_none()
    }

    /// Returns the `data` of each queued record.
    pub(crate) fn peek_data(&self) -> Vec<Value> {
        self.records.lock().iter().flatten().map(|record| record.data.clone()).collect()
    }
}
