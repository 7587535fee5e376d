//! Tuples from a spout on one core to a sum on the other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use spoutline::{Bolt, Outcome, Output, Spout, Topology, spout};

/// What crosses from one core to the other.
pub trait Tuple: Clone + Default + Send + Sync + 'static {
    fn make(n: u64) -> Self;
    fn number(&self) -> u64;
}

impl Tuple for u64 {
    #[inline]
    fn make(n: u64) -> Self {
        n
    }
    #[inline]
    fn number(&self) -> u64 {
        *self
    }
}

/// 104 bytes, all written and all read.
impl Tuple for [u64; 13] {
    #[inline]
    fn make(n: u64) -> Self {
        [n; 13]
    }
    #[inline]
    fn number(&self) -> u64 {
        self.iter().fold(0, |all, n| all ^ n)
    }
}

/// 24 bytes on the heap.
impl Tuple for String {
    #[inline]
    fn make(n: u64) -> Self {
        "user-0000000000000000000"[..23 + (n & 1) as usize].to_owned()
    }
    #[inline]
    fn number(&self) -> u64 {
        self.as_bytes()[self.len() - 1] as u64 + self.len() as u64
    }
}

#[derive(Clone, Copy)]
pub struct Work {
    pub tuples: u64,
    /// Whether the tuples go by key to a sum on each core.
    pub keyed: bool,
}

#[derive(Clone, Default)]
struct Sum(u64, Arc<AtomicU64>);

impl<T: Tuple> Bolt<T> for Sum {
    type Out = ();

    fn execute(&mut self, tuple: T, _: &mut Output<()>) -> Outcome {
        self.0 += tuple.number();
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<()>) -> Outcome {
        self.1.fetch_add(self.0, Relaxed);
        Ok(())
    }
}

/// The same, but it sends its spent tuples back to be freed, as `sink::for_each_ref` does.
#[derive(Clone)]
struct GivingBack<T>(Sum, Vec<T>);

impl<T: Tuple> Bolt<T> for GivingBack<T> {
    type Out = ();

    fn execute(&mut self, tuple: T, _: &mut Output<()>) -> Outcome {
        self.0.0 += tuple.number();
        self.1.push(tuple);
        Ok(())
    }

    fn give_back(&mut self, buffer: &mut Vec<T>) {
        std::mem::swap(&mut self.1, buffer);
    }

    fn finish(&mut self, out: &mut Output<()>) -> Outcome {
        Bolt::<T>::finish(&mut self.0, out)
    }
}

/// The sum of the tuples' numbers.
pub fn run<T: Tuple>(work: Work, acked: bool, give_back: bool) -> u64 {
    let (topology, sum, source) = (Topology::new("sum"), Sum::default(), spout::iter((0..work.tuples).map(T::make)));
    let tuples = if acked { topology.spout("source", source.reliable()) } else { topology.spout("source", source) };
    let tuples = if work.keyed { tuples.by_key(T::number).tasks(2) } else { tuples.shuffle().tasks(1) };
    if give_back {
        tuples.sink("sum", GivingBack(sum.clone(), Vec::new()));
    } else {
        tuples.sink("sum", sum.clone());
    }
    let report = topology.start(crate::config()).unwrap().join().unwrap();
    assert_eq!(report.stages[0].acked, if acked { work.tuples } else { 0 });
    sum.1.load(Relaxed)
}
