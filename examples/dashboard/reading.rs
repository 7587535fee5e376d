//! The dashboard's input and output types.

use std::time::SystemTime;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Number;
use spoutline::window::{Timestamp, Windowed};

#[derive(Deserialize)]
pub struct Reading {
    /// Compared exactly: `tea` and `Tea` are two keys.
    pub key: String,
    #[serde(deserialize_with = "deserialize_summable")]
    value: Number,
    #[serde(deserialize_with = "crate::timestamp::deserialize_epoch_millis")]
    pub at: i64,
}

impl Reading {
    /// The value if it is an integer, or else 0. Integers are summed separately, so that their sum stays exact.
    pub fn integer_value(&self) -> i64 {
        self.value.as_i64().unwrap_or(0)
    }

    /// The value if it is not an integer, or else 0.
    pub fn float_value(&self) -> f64 {
        self.value.as_f64().filter(|_| !self.value.is_i64()).unwrap_or(0.0)
    }

    /// A random sale, from a shop whose sales follow a sine wave. One in 200 is reported 3 to 10 s late.
    pub fn demo() -> Self {
        let delay = if fastrand::u32(..200) == 0 { fastrand::i64(3_000..10_000) } else { 0 };
        let (shop, at) = (fastrand::usize(..4), SystemTime::now().epoch_millis() - delay);
        let wave = 1.2 + (at as f64 / (2e3 + 9e2 * shop as f64)).sin();
        let value = fastrand::u64(1..=(10.0 * wave) as u64 + 2 * shop as u64).into();
        Self { key: ["north", "east", "south", "west"][shop].into(), value, at }
    }
}

/// Rejects values so large that a sum could overflow to infinity, which JSON cannot represent.
fn deserialize_summable<'de, D: Deserializer<'de>>(json: D) -> Result<Number, D::Error> {
    Some(Number::deserialize(json)?)
        .filter(|value| value.as_f64().is_some_and(|value| value.abs() <= 1e280))
        .ok_or_else(|| D::Error::custom("`value` is beyond 1e280"))
}

#[derive(Serialize)]
pub struct Total {
    key: String,
    start: i64,
    end: i64,
    count: u64,
    sum: Sum,
    r#final: bool,
    revision: u32,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Sum {
    Exact(i128),
    Float(f64),
}

impl From<Windowed<String, (u64, i128, f64)>> for Total {
    fn from(window: Windowed<String, (u64, i128, f64)>) -> Self {
        let Windowed { key, start, end, value: (count, integer_value, float_value), is_final, revision, .. } = window;
        let sum =
            if float_value == 0.0 { Sum::Exact(integer_value) } else { Sum::Float(integer_value as f64 + float_value) };
        Self { key, start, end, count, sum, r#final: is_final, revision }
    }
}
