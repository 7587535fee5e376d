//! Watermarks, and how a task combines those of its input channels.

/// A marker in a stream, which asserts that no later tuple has an event time before `at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Watermark {
    /// Event time, in milliseconds since the Unix epoch.
    pub at: i64,
    /// Whether the source is idle, so that it must not hold back the watermark of active inputs.
    pub quiet: bool,
}

/// Computes a task's watermark: the minimum over its active inputs, or the maximum if all are idle.
#[derive(Debug)]
pub(crate) struct WatermarkCombiner {
    /// The latest watermark of each input, or `None` once that input has ended.
    inputs: Vec<Option<Watermark>>,
    current: Watermark,
}

impl WatermarkCombiner {
    pub(crate) fn new(inputs: usize) -> Self {
        let start = Watermark { at: i64::MIN, quiet: false };
        Self { inputs: vec![Some(start); inputs], current: start }
    }

    /// Records the watermark of `input`, or its end if `to` is `None`. Returns the combined watermark if it changed.
    pub(crate) fn advance(&mut self, input: usize, to: Option<Watermark>) -> Option<Watermark> {
        self.inputs[input] = to;
        let open = || self.inputs.iter().flatten();
        let min_active = open().filter(|input| !input.quiet).map(|input| input.at).min();
        let at = min_active.or_else(|| open().map(|input| input.at).max())?;
        let now = Watermark { at: at.max(self.current.at), quiet: min_active.is_none() };
        (std::mem::replace(&mut self.current, now) != now).then_some(now)
    }
}
