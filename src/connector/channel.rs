//! The spout over a crossbeam channel.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Select, Sender, TryRecvError, bounded};

use crate::{Context, Emitter, Next, Outcome, Spout};

/// Emits what arrives on `receiver`, and ends when all its senders are dropped.
///
/// When the job drains, the spout emits the items that are in the channel at that moment. A channel cannot wake a
/// worker, so an extra thread watches it. An [`InputHandle`](crate::spout::InputHandle) needs no thread, and rejects
/// items sent after a drain. For a `std::sync::mpsc` receiver, use `spout::iter(receiver).blocking()`.
pub fn channel<T>(receiver: Receiver<T>) -> Channel<T> {
    Channel { receiver, watcher: None, drain_count: None, waker: None, is_idle: false.into() }
}

/// The spout that [`channel()`] makes.
#[derive(Debug)]
pub struct Channel<T> {
    receiver: Receiver<T>,
    /// The thread that watches `receiver`. Each `()` sent makes it wake the task once, when an item is available.
    /// Dropping the sender stops the thread.
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
    /// During a drain, how many items must still be emitted.
    drain_count: Option<usize>,
    /// The task's waker, from `open`.
    waker: Option<Waker>,
    /// Whether `next` has found the channel empty, and `queued` has not reported an item since.
    is_idle: AtomicBool,
}

impl<T: Send + 'static> Spout for Channel<T> {
    type Item = T;

    fn open(&mut self, cx: &mut Context) -> Outcome {
        let ((request_sender, requests), items, waker) = (bounded(1), self.receiver.clone(), cx.waker());
        let watcher = thread::Builder::new().name("spoutline-watch".into()).spawn(move || {
            let mut select = Select::new();
            select.recv(&items);
            select.recv(&requests);
            while requests.recv().is_ok() {
                if select.ready() == 0 {
                    waker.wake_by_ref();
                }
            }
        })?;
        (self.watcher, self.waker) = (Some((request_sender, watcher)), Some(cx.waker()));
        Ok(())
    }

    fn next(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        while out.room() > 0 {
            match self.receiver.try_recv() {
                Ok(item) => _ = out.emit(item),
                Err(TryRecvError::Disconnected) => return Ok(Next::Done),
                Err(TryRecvError::Empty) => {
                    self.watcher.iter().for_each(|(request_sender, _)| _ = request_sender.try_send(()));
                    *self.is_idle.get_mut() = true;
                    return Ok(Next::Idle);
                }
            }
        }
        Ok(Next::More)
    }

    fn drain(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        let remaining = self.drain_count.get_or_insert(self.receiver.len());
        let count = out.room().min(*remaining);
        *remaining -= count;
        out.emit_all(self.receiver.try_iter().take(count));
        Ok(if *remaining == 0 { Next::Done } else { Next::More })
    }

    fn queued(&self) -> usize {
        let count = self.drain_count.unwrap_or_else(|| self.receiver.len());
        // Another receiver can take these items before the watcher sees them. Without a further turn, queries and the
        // idle timeout would then wait for items that this task never emits.
        if count > 0 && self.is_idle.load(Relaxed) {
            self.is_idle.store(false, Relaxed);
            self.waker.iter().for_each(Waker::wake_by_ref);
        }
        count
    }

    fn close(&mut self, _: &Context) -> Outcome {
        if let Some((request_sender, watcher)) = self.watcher.take() {
            drop(request_sender);
            watcher.join().map_err(|_| "the channel's watcher panicked")?;
        }
        Ok(())
    }
}
