//! Polling for a condition with a timeout. A suite includes it with `#[path = "../support/wait.rs"] mod wait;`.

#![allow(dead_code, reason = "no suite uses all of this")]

use std::time::{Duration, Instant};

/// Long enough for a loaded machine.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `condition` holds, and fails the test with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting: {description}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Like [`wait_until`], without a description. The panic reports the caller's line.
#[track_caller]
pub fn wait_for(condition: impl FnMut() -> bool) {
    wait_until("the condition", condition);
}
