//! The results of publishing, for one message and for a list.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::time::deadline_after;
use crate::connector::pubsub::Error;
use crate::connector::pubsub::wire::MessageIds;
use crate::sync::watch::Watch;

/// The result of one request, shared by the receipts of its messages.
pub(super) type ResultSlot = Watch<Option<Result<MessageIds, Error>>>;

/// The result of publishing one message, once there is one. Dropping it does not affect the message.
pub struct Receipt {
    pub(super) result_slot: Arc<ResultSlot>,
    pub(super) index: usize,
}

impl Receipt {
    pub(super) fn from_error(error: Error) -> Self {
        Self { result_slot: Arc::new(ResultSlot::new(Some(Err(error)))), index: 0 }
    }

    /// Waits for the message's id, or for the reason why it was not confirmed.
    pub fn wait(&self) -> Result<String, Error> {
        self.result_slot.wait(|ids| self.get_result(ids))
    }

    /// As [`wait`](Self::wait), but returns `None` if there is no result after `timeout`, which may be zero.
    pub fn wait_for(&self, timeout: Duration) -> Option<Result<String, Error>> {
        self.result_slot.wait_until(Some(deadline_after(Instant::now(), timeout)), |ids| self.get_result(ids))
    }

    fn get_result(&self, ids: &Option<Result<MessageIds, Error>>) -> Option<Result<String, Error>> {
        ids.as_ref().map(|ids| ids.as_ref().map(|ids| ids.get(self.index).into()).map_err(Error::clone))
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receipt").field(&self.result_slot.read(|ids| self.get_result(ids))).finish()
    }
}

/// Some messages of a list were not confirmed. The others were published.
#[derive(Clone)]
pub struct PublishError {
    first: Error,
    results: Vec<Result<String, Error>>,
}

impl PublishError {
    /// The ids, unless there is a failure among `results` or in `closed`.
    pub(super) fn check(results: Vec<Result<String, Error>>, closed: Result<(), Error>) -> Result<Vec<String>, Self> {
        match results.iter().find_map(|result| result.as_ref().err()).cloned().or(closed.err()) {
            Some(first) => Err(Self { first, results }),
            None => Ok(results.into_iter().flatten().collect()),
        }
    }

    /// The error of the first message that failed.
    pub fn first(&self) -> &Error {
        &self.first
    }

    /// For each message, in the order given, its id or its error.
    pub fn results(&self) -> &[Result<String, Error>] {
        &self.results
    }
}

impl fmt::Display for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let failed = self.results.iter().filter(|result| result.is_err()).count();
        write!(f, "{} ({failed} of {} messages failed)", self.first, self.results.len())
    }
}

impl fmt::Debug for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for PublishError {}
