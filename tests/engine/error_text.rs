//! A panic in an error's `Display` implementation is handled like any other panic in user code.

use std::fmt;

use spoutline::{Emitter, ErrorKind, Next, Outcome, Spout, Topology, sink};

use crate::support::run;

#[derive(Debug)]
struct PanickingError(&'static str);

impl fmt::Display for PanickingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0[..10])
    }
}

impl std::error::Error for PanickingError {}

struct Broken;

impl Spout for Broken {
    type Item = u32;

    fn next(&mut self, _: &mut Emitter<u32>) -> Outcome<Next> {
        Err(PanickingError("short").into())
    }
}

#[test]
fn panic_in_error_display_stops_the_job() {
    let topology = Topology::new("broken");
    topology.spout("broken", Broken).blocking().sink("discard", sink::discard());

    let error = run(topology).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Panic);
    assert!(error.to_string().starts_with("stage `broken` panicked"), "{error}");
}
