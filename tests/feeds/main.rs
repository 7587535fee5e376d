//! Durable feeds: what clients receive across drains, crashes and disk faults.
#![cfg(all(feature = "testing", feature = "http"))]

mod changes;
#[allow(dead_code, reason = "the sink's suite uses the rest")]
#[path = "../sink/clients.rs"]
mod clients;
mod commits;
mod crashes;
mod damage;
#[cfg(target_os = "linux")]
#[path = "../support/disk_faults.rs"]
mod disk_faults;
#[cfg(target_os = "linux")]
mod faults;
mod fixture;
#[path = "../support/process.rs"]
mod process;
mod restarts;
#[allow(dead_code, reason = "the recovery suite uses the rest")]
#[path = "../recovery/support.rs"]
mod support;
#[path = "../support/wait.rs"]
mod wait;
