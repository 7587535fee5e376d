//! Hidden methods that replace "no method named `tumbling`" on a plain stream with an error that names the right call.

use std::time::Duration;

use super::{Global, ProcessingTime, Windows};
use crate::Stream;

/// A bound that no type satisfies.
#[diagnostic::on_unimplemented(
    message = "a window needs `key_by(..)`, `event_time(..)` or `processing_time()` before it",
    label = "for one window per key, call `key_by` instead of `by_key`",
    note = "`by_key` only routes tuples to tasks; `key_by` gives each key its own windows and state"
)]
pub trait CallKeyByFirst {}

macro_rules! reject_window_methods {
    ($($method:ident($($parameter:ident: $type:ty),+))+) => {
        impl<T: Send + 'static, P> Stream<T, P> {$(
            #[doc(hidden)]
            pub fn $method(self, $($parameter: $type),+) -> Windows<T, ProcessingTime, Global>
            where
                Self: CallKeyByFirst,
            {
                self.processing_time().$method($($parameter),+)
            }
        )+}
    };
}

reject_window_methods! {
    tumbling(length: Duration)
    sliding(length: Duration, slide: Duration)
    sessions(gap: Duration)
    tumbling_count(length: u32)
    sliding_count(length: u32, slide: u32)
}
