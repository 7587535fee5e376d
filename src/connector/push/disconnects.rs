//! Requests from the host to close a principal's streams, on their way to the sink's thread.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

/// The names of the principals to disconnect. The sink's thread empties it in each iteration.
#[derive(Debug, Default)]
pub(super) struct DisconnectQueue {
    /// `None` while no thread serves clients.
    names: Mutex<Option<HashSet<String>>>,
    has_names: AtomicBool,
}

impl DisconnectQueue {
    /// Starts or stops accepting names.
    pub(super) fn set_open(&self, is_open: bool) {
        *self.names.lock() = is_open.then(HashSet::new);
    }

    pub(super) fn push(&self, name: &str) {
        if let Some(names) = &mut *self.names.lock() {
            names.insert(name.to_owned());
            self.has_names.store(true, SeqCst);
        }
    }

    /// Removes and returns all names. Takes no lock if there are none.
    #[inline]
    pub(super) fn take(&self) -> Option<HashSet<String>> {
        if !self.has_names.load(SeqCst) {
            return None;
        }
        let mut names = self.names.lock();
        self.has_names.store(false, SeqCst);
        names.as_mut().map(std::mem::take)
    }
}
