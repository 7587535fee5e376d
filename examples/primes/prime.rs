//! Two primality tests, both exact over all of `u64`.

/// Tries each odd divisor up to the square root.
pub fn by_trial_division(n: u64) -> bool {
    if n < 4 || n.is_multiple_of(2) {
        return n == 2 || n == 3;
    }
    let mut divisor = 3;
    while divisor < 1 << 32 && divisor * divisor <= n {
        if n.is_multiple_of(divisor) {
            return false;
        }
        divisor += 2;
    }
    true
}

/// Sieves by the small primes, then runs Miller-Rabin with bases that are known to reject every composite.
pub fn is_prime(n: u64) -> bool {
    for small in [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53] {
        if n.is_multiple_of(small) {
            return n == small;
        }
    }
    if n < 59 * 59 {
        return n > 1;
    }
    // Base 2 is tested first, because it rejects nearly every composite. The base sets are Jaeschke's and Sinclair's.
    let modulus = Modulus::new(n);
    modulus.is_strong_probable_prime([2])
        && if n < 4_759_123_141 {
            modulus.is_strong_probable_prime([7, 61])
        } else {
            modulus.is_strong_probable_prime([325, 9_375, 28_178, 450_775, 9_780_504, 1_795_265_022])
        }
}

/// Arithmetic modulo an odd `n` in Montgomery form, where `x` is stored as `x * 2^64` and products need no division.
struct Modulus {
    n: u64,
    /// The inverse of `n` modulo 2^64.
    inverse: u64,
    one: u64,
}

impl Modulus {
    fn new(n: u64) -> Self {
        // Newton's iteration doubles the correct bits, and the initial value has five.
        let refine = |inverse: u64, _| inverse.wrapping_mul(2u64.wrapping_sub(n.wrapping_mul(inverse)));
        Self { n, inverse: (0..4).fold(n.wrapping_mul(3) ^ 2, refine), one: n.wrapping_neg() % n }
    }

    fn multiply(&self, a: u64, b: u64) -> u64 {
        let product = u128::from(a) * u128::from(b);
        let multiple = u128::from((product as u64).wrapping_mul(self.inverse)) * u128::from(self.n);
        let (difference, borrowed) = ((product >> 64) as u64).overflowing_sub((multiple >> 64) as u64);
        if borrowed { difference.wrapping_add(self.n) } else { difference }
    }

    /// Whether `n` is a strong probable prime to all of `bases`, which must be below `n`. The bases are processed
    /// together for instruction-level parallelism.
    fn is_strong_probable_prime<const N: usize>(&self, bases: [u64; N]) -> bool {
        let (minus_one, twos) = (self.n - self.one, (self.n - 1).trailing_zeros());
        let mut squares = bases.map(|base| (u128::from(base) * u128::from(self.one) % u128::from(self.n)) as u64);
        let (mut powers, mut exponent) = (squares, (self.n - 1) >> twos >> 1);
        while exponent > 0 {
            for (power, square) in powers.iter_mut().zip(&mut squares) {
                *square = self.multiply(*square, *square);
                *power = self.multiply(*power, if exponent & 1 == 1 { *square } else { self.one });
            }
            exponent >>= 1;
        }
        powers.into_iter().all(|power| {
            let squarings = std::iter::successors(Some(power), |&x| Some(self.multiply(x, x)));
            power == self.one || squarings.take(twos as usize).any(|x| x == minus_one)
        })
    }
}
