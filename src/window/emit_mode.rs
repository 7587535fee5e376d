//! The differences between an aggregation, a join and a roll-up, which share one window operator.

/// Determines the results (*rows*) that a window emits, for events of type `T` and an aggregate state of type `S`.
pub(super) trait EmitMode<T, S>: 'static {
    /// Whether the input events are an upstream window's rows, each of which replaces its earlier versions.
    const ACCEPTS_REVISIONS: bool = false;

    /// Whether a revision adds to a window's earlier rows instead of replacing them.
    const IS_INCREMENTAL: bool = false;

    /// Called with the state of a window's last result, before late events are merged into it for a revision.
    fn mark_emitted(_: &mut S) {}

    /// Whether a later event is certain to replace this event, as a final result replaces an early one. If so, a closed
    /// window ignores it.
    fn is_provisional(_: &T) -> bool {
        false
    }

    /// Whether a closed window with this state has a result.
    fn has_final_result(_: &S) -> bool {
        true
    }
}

/// The mode in which each emitted row, including a revision, is the complete result of its window.
pub(super) struct FullResults;

impl<T, S> EmitMode<T, S> for FullResults {}
