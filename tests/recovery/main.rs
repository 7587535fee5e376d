//! Checkpoints, the journal and what survives a crash.
#![cfg(all(feature = "testing", feature = "http"))]

mod checkpoints;
mod client;
mod damage;
mod dead_letters;
#[path = "../support/dependency.rs"]
mod dependency;
#[cfg(target_os = "linux")]
#[path = "../support/disk_faults.rs"]
mod disk_faults;
mod encoding;
#[cfg(target_os = "linux")]
mod faults;
mod fixture;
mod journal;
mod kills;
mod kit;
mod line_source;
mod outages;
mod panics;
#[path = "../support/process.rs"]
mod process;
#[cfg(feature = "pubsub-emulator")]
mod pubsub;
mod refusals;
mod secrets;
mod support;
mod timing;
#[path = "../support/totals.rs"]
mod totals;
#[path = "../support/wait.rs"]
mod wait;
