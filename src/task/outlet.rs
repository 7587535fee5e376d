//! The outlets that discard output or wrap other outlets: tee, split and map.

use std::time::Instant;

use crate::base::dataflow::Downstream;
use crate::base::time::earliest;
use crate::channel::batch::{Batch, Tail};
use crate::channel::outlet::Outlet;
use crate::{Either, Outcome};

/// A sink's outlet.
pub(crate) struct Discard;

impl<T> Outlet<T> for Discard {
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome {
        batch.lineage.release();
        batch.items.clear();
        (batch.tail, batch.progress, batch.annotations) = (Tail::default(), None, None);
        Ok(())
    }

    fn room(&mut self) -> Outcome<usize> {
        Ok(u16::MAX.into())
    }

    fn get_backlog_len(&self) -> usize {
        0
    }
}

/// Sends every tuple to both outlets.
pub(crate) struct Tee<T> {
    pub(crate) outlets: (Box<dyn Outlet<T>>, Box<dyn Outlet<T>>),
    pub(crate) copy: Batch<T>,
}

impl<T: Clone + Send> Outlet<T> for Tee<T> {
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome {
        batch.copy_to(&mut self.copy, 1);
        batch.lineage.mark_as_copy(0);
        (self.copy.tail, self.copy.progress) = (batch.tail, batch.progress.clone());
        self.outlets.0.send(batch)?;
        self.outlets.1.send(&mut self.copy)
    }

    fn room(&mut self) -> Outcome<usize> {
        Ok(self.outlets.0.room()?.min(self.outlets.1.room()?))
    }

    fn get_backlog_len(&self) -> usize {
        self.outlets.0.get_backlog_len() + self.outlets.1.get_backlog_len()
    }

    fn poll(&mut self, now: Instant) -> Outcome {
        self.outlets.0.poll(now)?;
        self.outlets.1.poll(now)
    }

    fn get_deadline(&self) -> Option<Instant> {
        earliest(self.outlets.0.get_deadline(), self.outlets.1.get_deadline())
    }

    fn get_downstream(&self) -> Downstream {
        self.outlets.0.get_downstream().union(self.outlets.1.get_downstream())
    }
}

/// Sends each tuple to the left or the right outlet.
pub(crate) struct Split<L, R> {
    left: (Box<dyn Outlet<L>>, Batch<L>),
    right: (Box<dyn Outlet<R>>, Batch<R>),
    moves: Vec<(u32, u32)>,
    /// The number of tuples that the last batch sent to the left and to the right outlet.
    shares: [usize; 2],
}

impl<L, R> Split<L, R> {
    pub(crate) fn new(left: Box<dyn Outlet<L>>, right: Box<dyn Outlet<R>>) -> Self {
        Self { left: (left, Batch::default()), right: (right, Batch::default()), moves: Vec::new(), shares: [1, 1] }
    }
}

impl<L: Send, R: Send> Outlet<Either<L, R>> for Split<L, R> {
    fn send(&mut self, batch: &mut Batch<Either<L, R>>) -> Outcome {
        let (left, right) = (&mut self.left.1, &mut self.right.1);
        self.moves.clear();
        if !batch.lineage.is_empty() {
            self.moves.extend((0..).zip(batch.items.iter().map(|item| matches!(item, Either::Right(_)).into())));
        }
        for item in batch.items.drain(..) {
            match item {
                Either::Left(item) => left.items.push(item),
                Either::Right(item) => right.items.push(item),
            }
        }
        batch.lineage.scatter(&self.moves, &mut [&mut left.lineage, &mut right.lineage]);
        (left.progress, right.progress, left.annotations) =
            (batch.progress.clone(), batch.progress.take(), batch.annotations.take());
        batch.reset();
        (left.tail, right.tail) = (batch.tail, std::mem::take(&mut batch.tail));
        if left.items.len() + right.items.len() > 0 {
            self.shares = [left.items.len(), right.items.len()];
        }
        self.left.0.send(left)?;
        self.right.0.send(right)
    }

    fn room(&mut self) -> Outcome<usize> {
        // A slow side that receives few tuples must not limit the size of every batch.
        let [left, right] = self.shares;
        let (total, rooms) = (left + right, (self.left.0.room()?, self.right.0.room()?));
        Ok(scale_capacity(rooms.0, left, total).min(scale_capacity(rooms.1, right, total)))
    }

    fn get_backlog_len(&self) -> usize {
        self.left.0.get_backlog_len() + self.right.0.get_backlog_len()
    }

    fn poll(&mut self, now: Instant) -> Outcome {
        self.left.0.poll(now)?;
        self.right.0.poll(now)
    }

    fn get_deadline(&self) -> Option<Instant> {
        earliest(self.left.0.get_deadline(), self.right.0.get_deadline())
    }

    fn get_downstream(&self) -> Downstream {
        self.left.0.get_downstream().union(self.right.0.get_downstream())
    }
}

/// Transforms each tuple, without a separate stage.
pub(crate) struct Map<U, F> {
    outlet: Box<dyn Outlet<U>>,
    convert: F,
    converted: Batch<U>,
}

impl<U, F> Map<U, F> {
    pub(crate) fn new(outlet: Box<dyn Outlet<U>>, convert: F) -> Self {
        Self { outlet, convert, converted: Batch::default() }
    }
}

impl<T, U: Send, F: FnMut(T) -> U + Send> Outlet<T> for Map<U, F> {
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome {
        let converted = &mut self.converted;
        converted.items.extend(batch.items.drain(..).map(&mut self.convert));
        std::mem::swap(&mut converted.lineage, &mut batch.lineage);
        converted.annotations = batch.annotations.take();
        (converted.tail, converted.progress) = (std::mem::take(&mut batch.tail), batch.progress.take());
        batch.reset();
        self.outlet.send(converted)
    }

    fn room(&mut self) -> Outcome<usize> {
        self.outlet.room()
    }

    fn get_backlog_len(&self) -> usize {
        self.outlet.get_backlog_len()
    }

    fn poll(&mut self, now: Instant) -> Outcome {
        self.outlet.poll(now)
    }

    fn get_deadline(&self) -> Option<Instant> {
        self.outlet.get_deadline()
    }

    fn get_downstream(&self) -> Downstream {
        self.outlet.get_downstream()
    }

    fn needs_keys(&self) -> bool {
        self.outlet.needs_keys()
    }
}

/// Returns the batch size that would fill the `room` of a receiver that got `share` of the last batch's `total` tuples.
///
/// The result is 0 only if `room` is 0.
pub(super) fn scale_capacity(room: usize, share: usize, total: usize) -> usize {
    let all = room.saturating_mul(total);
    all.checked_div(share).unwrap_or(all.saturating_mul(2)).max(room.min(1))
}
