//! The spout that emits what the host application sends through an [`InputHandle`].

use std::ops::Range;

use crate::api::kit::{InputHandle, SourceQueue};
use crate::{Context, Emitter, Failure, Needs, Next, Outcome, Spout, Tracking};

/// Creates a handle, and the spout that emits what the handle sends. The queue between them holds `capacity` items.
///
/// The spout ends once every clone of the handle is dropped. A drain refuses new items and processes those accepted.
/// Its tuples are tracked, with no timeout.
///
/// ```
/// use spoutline::{Config, Topology, sink, spout};
///
/// let (input, spout) = spout::input(1024);
/// let (output, sink) = sink::output(1024);
/// let topology = Topology::new("double");
/// topology.spout("in", spout).map(|n: u32| n * 2).sink("out", sink);
/// let job = topology.start(Config::default())?;
///
/// input.send_with_receipt(21)?.wait()?;
/// assert_eq!(output.try_recv(), Some(42));
/// drop(input);
/// job.join()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn input<T>(capacity: usize) -> (InputHandle<T>, Input<T>) {
    let (handle, queue) = SourceQueue::new(capacity);
    (handle, Input(queue))
}

/// The spout that [`input()`] returns.
pub struct Input<T>(SourceQueue<T>);

impl<T: Send + 'static> Spout for Input<T> {
    type Item = T;

    fn tracking(&self) -> Option<Tracking> {
        Some(Tracking { timeout: None, ..Tracking::default() })
    }

    fn needs(&self) -> Needs {
        Needs::default().refuse("its handle is in another process; use a listener or Pub/Sub")
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.0.open(cx)
    }

    fn next(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        Ok(self.0.emit(out))
    }

    fn drain(&mut self, out: &mut Emitter<T>) -> Outcome<Next> {
        self.0.close();
        self.next(out)
    }

    fn ack(&mut self, ids: Range<u64>) {
        self.0.ack(ids);
    }

    fn fail(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.0.fail(id, failure)
    }

    fn reject(&mut self, id: u64, failure: Failure) -> Result<(), Failure> {
        self.0.fail(id, failure)
    }

    fn on_final_failure(&mut self, id: u64, failure: &Failure) {
        self.0.record_final_failure(id, failure);
    }

    fn queued(&self) -> usize {
        self.0.count_queued()
    }

    fn close(&mut self, _: &Context) -> Outcome {
        self.0.close();
        Ok(())
    }
}

opaque_debug!(Input<T>);
