//! A metric whose value can rise and fall.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A value that any thread can set. Created by [`Context::gauge`](crate::Context::gauge).
///
/// Clones share the value. Reports omit the gauge until it is first set.
#[derive(Clone, Debug)]
pub struct Gauge(Arc<AtomicU64>);

impl Default for Gauge {
    fn default() -> Self {
        Self(Arc::new(f64::NAN.to_bits().into()))
    }
}

impl Gauge {
    /// Replaces the value, with one atomic store. NaN unsets it.
    pub fn set(&self, value: f64) {
        self.0.store(value.to_bits(), Ordering::Relaxed);
    }

    /// Returns the value, or `None` if it is unset.
    pub fn get(&self) -> Option<f64> {
        Some(f64::from_bits(self.0.load(Ordering::Relaxed))).filter(|value| !value.is_nan())
    }
}
