//! Deserializes the event time `at` of a posted item.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Accepts epoch milliseconds or RFC 3339. Rejects a number that is a date between 1973 and 5138 in another unit.
pub fn deserialize_epoch_millis<'de, D: Deserializer<'de>>(json: D) -> Result<i64, D::Error> {
    let at = Value::deserialize(json)?;
    let unit = match at.as_f64() {
        Some(1e8..1e11) => Some("seconds"),
        Some(1e14..1e17) => Some("microseconds"),
        Some(1e17..1e20) => Some("nanoseconds"),
        _ => None,
    };
    if let Some(unit) = unit {
        return Err(D::Error::custom(format_args!("`at` is {at}, which looks like epoch {unit}; send milliseconds")));
    }
    let millis = match &at {
        Value::Number(number) => number.as_i64().or(number.as_f64().map(|at| at.floor() as i64)),
        Value::String(text) => text.trim().parse::<jiff::Timestamp>().ok().map(|at| at.as_millisecond()),
        _ => None,
    };
    millis.ok_or_else(|| {
        let forms = "a number of epoch milliseconds, or RFC 3339 with its offset, as in \"2027-01-02T12:00:00Z\"";
        D::Error::custom(format_args!("`at` is {:.60}; it must be {forms}", at.to_string()))
    })
}
