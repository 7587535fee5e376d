//! Windows, keyed state, joins and enrichment, mostly on the test kit's virtual clock.

#![cfg(feature = "testing")]

mod aggregates;
mod backlog;
mod dead_letters;
mod joins;
mod keyed;
mod large;
mod late_model;
mod model;
mod names;
mod restarts;
mod revisions;
mod rollups;
mod stored_format;
mod support;
mod time;
#[path = "../support/wait.rs"]
mod wait;
