//! A durable feed's part in the job's start, checkpoints and end.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use super::files::FeedFiles;
use super::queue::LogPosition;
use super::writer::{FeedWriter, NotifySink};
use crate::connector::push::backlog::Backlog;
use crate::connector::push::state::PathState;
use crate::storage::FeedStore;
use crate::{Context, Error, ErrorKind};

/// In a job with a state directory, makes the clients of `path` wait until the job has started. The port is served from
/// the first `open`, and a client that joined before the feed was loaded would lose its position.
pub(in crate::connector::push) fn delay_clients_until_started(path: &PathState, notify_sink: NotifySink, cx: &Context) {
    let Some(directory) = &cx.directory else { return };
    let queue = Arc::clone(&path.log_queue);
    queue.is_loading.store(true, SeqCst);
    directory.feeds.call_after_start(move || {
        queue.is_loading.store(false, SeqCst);
        notify_sink();
    });
}

pub(super) struct DurableFeed {
    path: Arc<PathState>,
    notify_sink: NotifySink,
    /// Set between `load` or `create`, and `start`.
    loaded: Mutex<Option<(FeedFiles, Backlog)>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl DurableFeed {
    pub(super) fn new(path: &Arc<PathState>, notify_sink: NotifySink) -> Self {
        Self { path: Arc::clone(path), notify_sink, loaded: Mutex::default(), thread: Mutex::default() }
    }
}

impl FeedStore for DurableFeed {
    fn load(&self, directory: &Path, item_count: u64) -> Result<(), Error> {
        let settings = *self.path.settings.lock();
        *self.loaded.lock() = Some(FeedFiles::load(directory, item_count, settings)?);
        Ok(())
    }

    fn create(&self, directory: &Path) -> Result<(), Error> {
        let settings = *self.path.settings.lock();
        *self.loaded.lock() = Some(FeedFiles::create(directory, settings)?);
        Ok(())
    }

    fn start(&self) -> Result<(), Error> {
        let (mut files, backlog) = self.loaded.lock().take().expect("`load` or `create` precedes `start`");
        files.begin_run()?;
        let queue = &self.path.log_queue;
        {
            let mut state = queue.state.lock();
            state.committed = LogPosition { item_count: files.log.get_end_number(), byte_count: 0 };
            (state.prepared, state.first_seq) = (state.committed, backlog.first_seq);
            state.restored_backlog = Some(backlog);
        }
        queue.has_request.store(true, SeqCst);
        (self.notify_sink)();

        let writer = FeedWriter::new(Arc::clone(&self.path), Arc::clone(&self.notify_sink), files);
        let spawned = thread::Builder::new().name("spoutline-feed".into()).spawn(|| writer.run());
        let to_error = |error| Error::new(ErrorKind::Io, format!("sink: cannot start a feed's writer thread: {error}"));
        *self.thread.lock() = Some(spawned.map_err(to_error)?);
        Ok(())
    }

    fn prepare(&self, round: u64) -> Result<u64, Error> {
        let queue = &self.path.log_queue;
        let mut state = queue.state.lock();
        // An earlier failure may have ended, so report only that of a later append.
        let error_count = state.write_error_count;
        while state.count_unwritten_bytes(round) > 0 {
            let write_error = state.write_error.as_deref().filter(|_| state.write_error_count > error_count);
            if let Some(cause) = write_error.or(state.is_writer_stopped.then_some("its writer thread has ended")) {
                return Err(Error::new(ErrorKind::Io, format!("the feed {} is not stored: {cause}", self.path.name)));
            }
            queue.progress_made.wait(&mut state);
        }
        while let Some(entry) = state.round_ends.first_entry().filter(|entry| *entry.key() <= round) {
            state.prepared = entry.remove();
        }
        Ok(state.prepared.item_count)
    }

    fn commit(&self) {
        let queue = &self.path.log_queue;
        let mut state = queue.state.lock();
        if state.committed.item_count < state.prepared.item_count {
            state.committed = state.prepared;
            queue.notify_writer(&mut state);
        }
    }

    fn stop(&self) {
        let Some(thread) = self.thread.lock().take() else { return };
        let queue = &self.path.log_queue;
        {
            let mut state = queue.state.lock();
            state.is_stop_requested = true;
            queue.notify_writer(&mut state);
        }
        let _ = thread.join();
    }
}
