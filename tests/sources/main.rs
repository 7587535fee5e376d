//! Iterator spouts and blocking spouts in jobs with a state directory.

#![cfg(feature = "testing")]

mod blocking;
mod blocking_output;
mod iterators;
mod support;
#[path = "../support/wait.rs"]
mod wait;
