//! The seeded simulation: no acknowledged event is dropped, and none is counted twice.

#![cfg(feature = "testing")]

mod simulation;
