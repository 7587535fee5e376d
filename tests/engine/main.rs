//! The engine, through its public API.

mod abort_report;
mod acks;
mod blocking_order;
mod error_text;
mod groupings;
mod handles;
mod held_turns;
mod job;
mod last_flush;
mod many_holds;
mod open_timeout;
mod operators;
mod primes;
mod properties;
mod scenarios;
mod slow_keys;
mod support;
#[cfg(feature = "testing")]
mod test_kit;
#[path = "../support/wait.rs"]
mod wait;
