//! Cluster tests that need no Java: `fake_storm` implements Storm's side of the protocol, over the pipes of real child
//! processes.

#![cfg(feature = "cluster")]

mod fake_storm;
#[cfg(feature = "http")]
mod http;
mod java;
mod layout;
mod pieces;
mod process;
mod protocol;
#[path = "../support/wait.rs"]
mod wait;
mod windows;
