//! A test harness that runs one bolt between a feed and a collecting sink.

use std::time::Duration;

use super::{Feed, TestJob, feed};
use crate::sink::{self, OutputHandle};
use crate::{Bolt, Error, Failure, JobState, Topology};

/// Runs one bolt, and returns what it emits at each step.
///
/// ```
/// use spoutline::testing::TestBolt;
/// use spoutline::{Bolt, Outcome, Output};
///
/// struct Parse;
///
/// impl Bolt<&'static str> for Parse {
///     type Out = u8;
///
///     fn execute(&mut self, text: &'static str, out: &mut Output<u8>) -> Outcome {
///         out.emit(text.parse()?);
///         Ok(())
///     }
/// }
///
/// let mut bolt = TestBolt::new(Parse)?;
/// assert_eq!(bolt.feed(["7", "seven"])?, [7]);
/// assert_eq!(bolt.acked(), [0]);
/// assert_eq!(bolt.failed()[0].1.to_string(), "stage `bolt`: invalid digit found in string");
/// # Ok::<(), spoutline::Error>(())
/// ```
#[derive(Debug)]
pub struct TestBolt<In, Out> {
    job: TestJob,
    feed: Feed<In>,
    output: OutputHandle<Out>,
}

impl<In: Send + 'static, Out: Send + 'static> TestBolt<In, Out> {
    /// Opens `bolt` as a stage called `bolt`, with one task.
    pub fn new(bolt: impl Bolt<In, Out = Out>) -> Result<Self, Error> {
        let ((feed, spout), (output, collect)) = (feed(), sink::collect());
        let topology = Topology::new("test");
        topology.spout("feed", spout).bolt("bolt", bolt).sink("output", collect);
        Ok(Self { job: TestJob::new(topology, 0)?, feed, output })
    }

    /// Sends `items` to the bolt, and returns its output. An error means that the bolt has stopped the job.
    pub fn feed(&mut self, items: impl IntoIterator<Item = In>) -> Result<Vec<Out>, Error> {
        items.into_iter().for_each(|item| _ = self.feed.send(item));
        self.advance(Duration::ZERO)
    }

    /// Advances the clock by `time`, and returns the bolt's output. An error means that the bolt has stopped the job.
    pub fn advance(&mut self, time: Duration) -> Result<Vec<Out>, Error> {
        self.job.advance(time);
        match self.job.report().state {
            JobState::Failed(reason) => {
                self.job.handle().take_result().and(Err(Error::new(crate::ErrorKind::Stage, reason)))
            }
            _ => Ok(self.output.take()),
        }
    }

    /// Returns the ids of the inputs acked so far. Inputs are numbered from 0.
    pub fn acked(&self) -> Vec<u64> {
        self.feed.acked()
    }

    /// Returns the ids of the inputs that have failed so far, each with its failure.
    pub fn failed(&self) -> Vec<(u64, Failure)> {
        self.feed.failed()
    }

    /// Ends the input, closes the bolt, and returns its remaining output.
    pub fn finish(self) -> Result<Vec<Out>, Error> {
        self.job.drain().map(|_| self.output.take())
    }
}
