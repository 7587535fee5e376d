//! The `data` of a window's dead letters: a rejected event, or a window result (a *row*) that failed downstream.
//!
//! `key` and `state` are human-readable JSON, or `null` if JSON cannot represent them. Redelivery reads only `encoded`.

use serde::Serialize;
use serde_json::{Value, json};

use super::Windowed;
use super::key::{Key, Storable};
use crate::base::key_hash::key_hash;
use crate::{Outcome, storage};

fn to_json(value: &impl Serialize) -> Value {
    serde_json::to_value(value).unwrap_or_default()
}

/// Returns the stored encoding of `value` in hexadecimal, or `null` if it cannot be encoded.
fn to_hex(value: &impl Serialize) -> Value {
    let mut bytes = Vec::new();
    storage::encode(&mut bytes, value).map_or(Value::Null, |()| hex::encode(bytes).into())
}

/// Returns a late or absurd event's dead-letter data. `state` is the aggregate's state for the rejected events alone.
pub(super) fn encode_event<K: Key, S: Storable>(key: &K, at: i64, state: &S) -> Value {
    json!({ "key": to_json(key), "at": at, "state": to_json(state), "encoded": to_hex(&(key, at, state)) })
}

/// Returns the hash of `row.key`, and the dead-letter data for `row`.
pub(super) fn encode_row<K: Key, S: Storable>(row: &Windowed<K, S>) -> (u64, Value) {
    let data = json!({
        "key": to_json(&row.key),
        "start": row.start,
        "end": row.end,
        "final": row.is_final,
        "revision": row.revision,
        "state": to_json(&row.value),
        "encoded": to_hex(row),
    });
    (key_hash(&row.key), data)
}

/// Reads the `encoded` field of an event or a row.
pub(super) fn decode<V: Storable>(data: &Value) -> Outcome<V> {
    let text = data["encoded"].as_str().ok_or("the encoded state is missing, or is not a string")?;
    storage::decode(&mut &hex::decode(text)?[..])
}

/// Returns an id that is equal for all revisions of one row.
pub(super) fn get_row_id<K: Key, S>(row: &Windowed<K, S>) -> u64 {
    key_hash(&(key_hash(&row.key), row.start))
}
