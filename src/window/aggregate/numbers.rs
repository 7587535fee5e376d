//! Sums and means, with no integer overflow and with compensated floating-point addition.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::Aggregate;
use super::closures::from_merge;
use crate::window::Storable;
use crate::window::tuple_encoding::serialize_as_tuple;

/// A type that can be summed: any integer of up to 64 bits, `f32` and `f64`. Also `i128`, so that sums can be rolled
/// up; their total wraps if it does not fit an `i128`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a number that can be summed",
    note = "return an integer of up to 64 bits or a float, by value; for anything else, use `fold`"
)]
pub trait Number: Copy + Send + 'static {
    /// The type of a sum: `i128` for integers, which 2<sup>63</sup> of them cannot overflow, and `f64` for floats.
    type Sum: Send + 'static;

    /// A running sum.
    #[doc(hidden)]
    type Total: Storable + Copy + AddAssign + Into<Self::Sum> + Into<f64>;

    #[doc(hidden)]
    fn total(self) -> Self::Total;
}

/// An `i128`, represented as `low + high * 2^64` with a signed `low`. Carries into `high` are rare, and it needs no
/// 16-byte alignment.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(from = "StoredWideSum")]
pub struct WideSum {
    low: i64,
    high: i64,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum StoredWideSum {
    Low(i64),
    Both(i64, i64),
}

/// Writes a [`StoredWideSum`]. Unlike a derived implementation, it is inlined into the loop that retains closed
/// windows.
impl Serialize for WideSum {
    #[inline(always)]
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.high == 0 { serializer.serialize_i64(self.low) } else { (self.low, self.high).serialize(serializer) }
    }
}

impl From<StoredWideSum> for WideSum {
    #[inline]
    fn from(stored: StoredWideSum) -> Self {
        match stored {
            StoredWideSum::Low(low) => Self { low, high: 0 },
            StoredWideSum::Both(low, high) => Self { low, high },
        }
    }
}

impl AddAssign for WideSum {
    #[inline]
    fn add_assign(&mut self, Self { low, high }: Self) {
        let (sum, wrapped) = self.low.overflowing_add(low);
        self.low = sum;
        if wrapped || high != 0 {
            self.high = self.high.wrapping_add(high).wrapping_add(if wrapped { low.signum() } else { 0 });
        }
    }
}

impl From<WideSum> for i128 {
    #[inline]
    fn from(WideSum { low, high }: WideSum) -> Self {
        (Self::from(high) << 64).wrapping_add(low.into())
    }
}

impl From<WideSum> for f64 {
    #[inline]
    fn from(sum: WideSum) -> Self {
        i128::from(sum) as Self
    }
}

/// A floating-point sum and its accumulated rounding error.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct CompensatedSum {
    sum: f64,
    error: f64,
}

serialize_as_tuple!(CompensatedSum { sum, error });

impl AddAssign for CompensatedSum {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        // Knuth's two-sum, which finds the rounding error exactly.
        let sum = self.sum + other.sum;
        let added = sum - self.sum;
        let error = self.error + other.error + ((self.sum - (sum - added)) + (other.sum - added));
        *self = Self { sum, error };
    }
}

impl From<CompensatedSum> for f64 {
    #[inline]
    fn from(CompensatedSum { sum, error }: CompensatedSum) -> Self {
        if error.is_finite() { sum + error } else { sum }
    }
}

macro_rules! numbers {
    ($sum:ty, $total:ty, |$n:ident| $convert:expr, $($number:ty)+) => {$(
        #[diagnostic::do_not_recommend]
        impl Number for $number {
            type Sum = $sum;
            type Total = $total;

            #[inline]
            fn total(self) -> $total {
                let $n = self;
                $convert
            }
        }
    )+};
}

numbers!(i128, WideSum, |n| WideSum { low: n as i64, high: 0 }, i8 i16 i32 i64 isize u8 u16 u32);
numbers!(i128, WideSum, |n| WideSum { low: n as i64, high: (n as u64 >> 63) as i64 }, u64 usize);
numbers!(i128, WideSum, |n| WideSum { low: n as i64, high: (n.wrapping_sub((n as i64).into()) >> 64) as i64 }, i128);
numbers!(f64, CompensatedSum, |n| CompensatedSum { sum: n as f64, error: 0.0 }, f32 f64);

/// The sum of `value`: an exact `i128` for integers, or an `f64` with compensated rounding errors for floats.
pub fn sum<T, N: Number, F>(value: F) -> impl Aggregate<T, Out = N::Sum>
where
    F: Fn(&T) -> N + Clone + Send + 'static,
{
    from_merge("sum".into(), move |event| value(event).total(), |total, other| *total += *other, Into::<N::Sum>::into)
}

/// The arithmetic mean of `value`.
pub fn mean<T: 'static, N: Number, F>(value: F) -> impl Aggregate<T, Out = f64>
where
    F: Fn(&T) -> N + Clone + Send + 'static,
{
    let merge = |(total, count): &mut (N::Total, u64), &(other_total, other_count): &(N::Total, u64)| {
        *total += other_total;
        *count += other_count;
    };
    let finish = |(total, count): (N::Total, u64)| Into::<f64>::into(total) / count as f64;
    from_merge("mean".into(), move |event| (value(event).total(), 1), merge, finish)
}
