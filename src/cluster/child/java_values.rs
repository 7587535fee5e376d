//! Converts items to JSON for a Java topology, and rejects numbers that a `Long` or a `Double` would not receive
//! unchanged.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::encoded_batch::{decode, encode};
use crate::Outcome;

pub(super) fn to_java(item: &impl Serialize) -> Outcome<Value> {
    let value = serde_json::to_value(item)?;
    if let Some(number) = find_scalar(&value, &|value| value.is_u64() && !value.is_i64()) {
        return Err(format!("{number} does not fit Java's `Long`; send it as a string, or cast it to `i64`").into());
    }
    // JSON encodes NaN and the infinities as `null`. MessagePack preserves them, so use it to tell them from `None`.
    if find_scalar(&value, &Value::is_null).is_some() {
        let mut bytes = Vec::new();
        encode(item, &mut bytes)?;
        if !decode::<Numbers>(&mut &bytes[..])?.are_finite() {
            return Err("NaN and the infinities cannot be sent to Java; send `None` or a string".into());
        }
    }
    Ok(value)
}

fn find_scalar<'a>(value: &'a Value, predicate: &impl Fn(&Value) -> bool) -> Option<&'a Value> {
    match value {
        Value::Array(values) => values.iter().find_map(|value| find_scalar(value, predicate)),
        Value::Object(values) => values.values().find_map(|value| find_scalar(value, predicate)),
        _ => predicate(value).then_some(value),
    }
}

/// Deserializes any value, keeping only its numbers.
#[derive(Deserialize)]
#[serde(untagged)]
enum Numbers {
    Scalar(f64),
    List(Vec<Self>),
    StringMap(HashMap<String, Self>),
    IntegerMap(HashMap<i64, Self>),
    Other(IgnoredAny),
}

impl Numbers {
    fn are_finite(&self) -> bool {
        match self {
            Self::Scalar(number) => number.is_finite(),
            Self::List(values) => values.iter().all(Self::are_finite),
            Self::StringMap(values) => values.values().all(Self::are_finite),
            Self::IntegerMap(values) => values.values().all(Self::are_finite),
            Self::Other(_) => true,
        }
    }
}
