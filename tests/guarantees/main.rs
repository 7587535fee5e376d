//! The five guarantees of `docs/guarantees.md`, each on the cases that once broke it. Time is virtual where it matters.

#![cfg(feature = "testing")]

mod checkpoints;
mod dead_letters;
mod outages;
mod retries;
mod support;
#[path = "../support/wait.rs"]
mod wait;
mod watermarks;
