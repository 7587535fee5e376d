//! The listener, over real sockets. Most tests run twice: with workers, which is the default, and inline.

#![cfg(feature = "http")]

/// Makes two tests of each function, one for each [`support::Mode`].
macro_rules! in_both_modes {
    ($(fn $name:ident($mode:ident) $body:block)*) => {$(
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            fn run($mode: crate::support::Mode) $body

            #[test]
            fn workers() {
                run(crate::support::Mode::Workers);
            }

            #[test]
            fn inline() {
                run(crate::support::Mode::Inline);
            }
        }
    )*};
}

mod access;
mod bodies;
mod client;
#[path = "../support/dependency.rs"]
mod dependency;
mod event_time;
mod failures;
mod hosts;
mod idempotency;
mod lifecycle;
mod limits;
mod properties;
mod protocol;
mod replies;
#[cfg(target_os = "linux")]
mod resources;
mod support;
#[cfg(feature = "tls")]
mod tls;
#[path = "../support/totals.rs"]
mod totals;
#[path = "../support/wait.rs"]
mod wait;
