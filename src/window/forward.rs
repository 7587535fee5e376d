//! The input stage of an operator that does not pre-aggregate: forwards each event, and emits watermarks.

use super::time::{MAX_TIMESTAMP, TimeOf};
use super::watermark_generator::WatermarkGenerator;
use crate::base::dataflow::{ProgressRole, StageTraits};
use crate::storage::{Restored, Snapshot};
use crate::{Bolt, Context, Outcome, Output, Watermark};

/// Emits `wrap(event, timestamp)` for each event. The timestamp is an `Err` if it is out of range: see
/// `Events::absurd_after`.
pub(super) struct ForwardBolt<C, W> {
    watermark_generator: WatermarkGenerator<C>,
    wrap: W,
    /// The idle flag (`quiet`) of the last watermark emitted. `None` if the flag is never set, because the next stage
    /// is the keyed stage, whose watermark must wait for every input task.
    was_idle: Option<bool>,
    has_ended: bool,
}

impl<C, W> ForwardBolt<C, W> {
    pub(super) fn new<T, U>(watermark_generator: WatermarkGenerator<C>, wrap: W) -> Self
    where
        W: Fn(T, Result<i64, i64>) -> U,
    {
        Self { watermark_generator, wrap, was_idle: None, has_ended: false }
    }

    /// Makes its watermarks carry the idle flag, for use without a keyed stage.
    pub(super) fn standalone(self) -> Self {
        Self { was_idle: Some(false), ..self }
    }
}

impl<T, U, C, W> Bolt<T> for ForwardBolt<C, W>
where
    U: Send + 'static,
    C: TimeOf<T>,
    W: Fn(T, Result<i64, i64>) -> U + Send + 'static,
{
    type Out = U;

    fn get_traits(&self) -> StageTraits {
        StageTraits { progress: ProgressRole::Reads, ..StageTraits::INFALLIBLE }
    }

    fn open(&mut self, cx: &mut Context) -> Outcome {
        self.watermark_generator.open(cx);
        Ok(())
    }

    #[inline(always)]
    fn execute(&mut self, event: T, out: &mut Output<U>) -> Outcome {
        let timestamp = self.watermark_generator.assign_timestamp(&event, out);
        out.emit((self.wrap)(event, timestamp));
        Ok(())
    }

    fn end_batch(&mut self, out: &Output<Self::Out>) {
        self.watermark_generator.end_batch(out);
    }

    fn watermark(&mut self, watermark: Watermark, _: &mut Output<U>) -> Outcome {
        self.watermark_generator.follow(watermark);
        Ok(())
    }

    fn flush(&mut self, out: &mut Output<U>) -> Outcome {
        if !self.has_ended {
            let Watermark { at, quiet } = self.watermark_generator.advance(MAX_TIMESTAMP, out);
            let previous_idle = self.was_idle;
            self.was_idle = previous_idle.map(|_| quiet);
            if self.watermark_generator.raise(at) || previous_idle != self.was_idle {
                out.watermark(Watermark { at, quiet: self.was_idle == Some(true) });
            }
        }
        Ok(())
    }

    fn finish(&mut self, _: &mut Output<U>) -> Outcome {
        self.has_ended = true;
        self.watermark_generator.end();
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.watermark_generator.save(state)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.watermark_generator.restore(state)
    }
}
