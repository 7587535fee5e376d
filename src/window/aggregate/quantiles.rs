//! Approximate quantiles from a log-linear histogram whose buckets are under 1% wide. Independent of event order.

use serde::Deserialize;

use super::closures::from_add;
use super::{Aggregate, Number};
use crate::window::tuple_encoding::serialize_as_tuple;

/// The quantiles of `value` at `fractions`: `[0.5, 0.99]` gives the median and the 99th percentile.
///
/// Each is a value that occurred, less than 1% from the exact quantile, and exact for integers up to 256. The state has
/// at most 128 buckets for each power of two that the values span. NaN is skipped. The result is NaN if all values are,
/// or for a fraction outside 0 to 1.
pub fn quantiles<T, N: Number, F, const Q: usize>(fractions: [f64; Q], value: F) -> impl Aggregate<T, Out = [f64; Q]>
where
    F: Fn(&T) -> N + Clone + Send + 'static,
{
    let description = format!("quantiles({})", fractions.map(|fraction| fraction.to_string()).join(", "));
    let add = move |buckets: &mut Buckets, event: &T| add_value(buckets, value(event).total().into());
    from_add(description, Buckets::new(), add, merge_buckets, move |buckets| find_quantiles(&buckets, fractions))
}

#[derive(Clone, Deserialize)]
struct Bucket {
    /// The lowest value that has been counted in the bucket.
    min: f64,
    count: u64,
}

serialize_as_tuple!(Bucket { min, count });

/// The non-empty buckets, in ascending order.
type Buckets = Vec<Bucket>;

/// Returns the sign, the exponent and the top seven mantissa bits of `value`, as an integer that sorts like it.
#[inline]
fn get_bucket_key(value: f64) -> i64 {
    let bits = value.to_bits() as i64;
    (bits ^ ((bits >> 63) & i64::MAX)) >> 45
}

#[inline]
fn add_value(buckets: &mut Buckets, value: f64) {
    if value.is_nan() {
        return;
    }
    match buckets.binary_search_by_key(&get_bucket_key(value), |bucket| get_bucket_key(bucket.min)) {
        Ok(index) => buckets[index] = Bucket { min: buckets[index].min.min(value), count: buckets[index].count + 1 },
        Err(index) => buckets.insert(index, Bucket { min: value, count: 1 }),
    }
}

fn merge_buckets(buckets: &mut Buckets, others: &Buckets) {
    buckets.extend_from_slice(others);
    // The stable sort finds the two sorted runs, and merges them in one pass.
    buckets.sort_by(|a, b| a.min.total_cmp(&b.min));
    buckets.dedup_by(|next, kept| {
        let same = get_bucket_key(next.min) == get_bucket_key(kept.min);
        kept.count += if same { next.count } else { 0 };
        same
    });
}

fn find_quantiles<const Q: usize>(buckets: &[Bucket], fractions: [f64; Q]) -> [f64; Q] {
    let event_count: u64 = buckets.iter().map(|bucket| bucket.count).sum();
    fractions.map(|fraction| {
        // Scaled down slightly, because 0.07 * 100.0 is just above 7.
        let (rank, mut cumulative_count) = (fraction * event_count as f64 * (1.0 - 4.0 * f64::EPSILON), 0);
        let found = buckets.iter().find(|bucket| {
            cumulative_count += bucket.count;
            cumulative_count as f64 >= rank
        });
        found.filter(|_| (0.0..=1.0).contains(&fraction)).map_or(f64::NAN, |bucket| bucket.min)
    })
}
