//! The catalog of a job's durable feeds: matches them with the stored ones, and commits them with each checkpoint.
//!
//! A feed keeps its items in a directory of its own. The checkpoint has one [`CatalogEntry`] for it, under
//! [`JOB_STATE`](super::JOB_STATE), so the entry depends neither on the name of a stage nor on its task count.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::disk::{self, create_state_error, to_io_error};
use super::{Restored, Snapshot};
use crate::Error;

const FEEDS: &str = "feeds";

/// The storage of one feed, as a participant in the job's two-phase commit.
pub(crate) trait FeedStore: Send + Sync {
    /// Reads and checks the first `item_count` items, which are committed. It modifies no file.
    fn load(&self, directory: &Path, item_count: u64) -> Result<(), Error>;

    /// Creates the files of an empty feed. It is called instead of `load`.
    fn create(&self, directory: &Path) -> Result<(), Error>;

    /// Deletes the uncommitted items, and starts serving the feed.
    fn start(&self) -> Result<(), Error>;

    /// Blocks until the items of all rounds up to `round` are on disk, and returns the feed's item count with them.
    fn prepare(&self, round: u64) -> Result<u64, Error>;

    /// Publishes the items that the last `prepare` covered.
    fn commit(&self);

    /// Stops all access to the directory.
    fn stop(&self);
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct CatalogEntry {
    /// The name of the feed's directory. It is random, and is never reused for another feed.
    id: String,
    path: String,
    /// The stages that publish to the feed. They distinguish equal paths on different ports.
    stages: Vec<String>,
    /// The number of committed items since the feed was created.
    items: u64,
}

struct RegisteredFeed {
    entry: CatalogEntry,
    store: Arc<dyn FeedStore>,
}

pub(crate) struct FeedCatalog {
    root: PathBuf,
    feeds: Mutex<Vec<RegisteredFeed>>,
    /// The entries of the restored checkpoint.
    stored_entries: Mutex<Vec<CatalogEntry>>,
    start_callbacks: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

impl FeedCatalog {
    pub(super) fn new(state_directory: &Path) -> Self {
        let (feeds, stored_entries, start_callbacks) = Default::default();
        Self { root: state_directory.join(FEEDS), feeds, stored_entries, start_callbacks }
    }

    /// Calls `callback` once every feed has started. It is never called if the job fails to start.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) fn call_after_start(&self, callback: impl FnOnce() + Send + 'static) {
        self.start_callbacks.lock().push(Box::new(callback));
    }

    /// Registers that `stage` publishes to the feed at `path`, whose storage is `store`.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) fn register(&self, path: &str, stage: &str, store: Arc<dyn FeedStore>) {
        let mut feeds = self.feeds.lock();
        let index = feeds.iter().position(|feed| Arc::ptr_eq(&feed.store, &store)).unwrap_or_else(|| {
            feeds.push(RegisteredFeed { entry: CatalogEntry { path: path.into(), ..CatalogEntry::default() }, store });
            feeds.len() - 1
        });
        let stages = &mut feeds[index].entry.stages;
        if !stages.iter().any(|known| known == stage) {
            stages.push(stage.into());
        }
    }

    /// Loads each registered feed that the checkpoint's `job_state` lists. It modifies no file.
    pub(super) fn load(&self, job_state: Option<&Restored>, is_discarded: impl Fn(&str) -> bool) -> Result<(), Error> {
        let stored = job_state.map_or(Ok(Vec::new()), |state| state.all::<CatalogEntry>(FEEDS));
        let mut unmatched = stored.map_err(|cause| create_state_error(cause.to_string()))?;
        self.stored_entries.lock().clone_from(&unmatched);
        let mut feeds = self.feeds.lock();
        let has_discarded_stage = |entry: &CatalogEntry| entry.stages.iter().any(|stage| is_discarded(stage));
        unmatched.retain(|stored| !has_discarded_stage(stored));

        // Match by path and stage first. Then match by path alone, where that is unambiguous.
        for requires_stage in [true, false] {
            for index in 0..feeds.len() {
                let entry = &feeds[index].entry;
                let is_match = |stored: &CatalogEntry| {
                    stored.path == entry.path
                        && (!requires_stage || stored.stages.iter().any(|stage| entry.stages.contains(stage)))
                };
                let is_rival = |feed: &&RegisteredFeed| feed.entry.id.is_empty() && feed.entry.path == entry.path;
                let is_ambiguous = !requires_stage
                    && (unmatched.iter().filter(|stored| is_match(stored)).count() > 1
                        || feeds.iter().filter(is_rival).count() > 1);
                let can_match = entry.id.is_empty() && !is_ambiguous && !has_discarded_stage(entry);
                let Some(position) = unmatched.iter().position(is_match).filter(|_| can_match) else { continue };
                let (CatalogEntry { id, items, .. }, feed) = (unmatched.remove(position), &mut feeds[index]);
                feed.store.load(&self.root.join(&id), items)?;
                (feed.entry.id, feed.entry.items) = (id, items);
            }
        }
        for CatalogEntry { path, stages, .. } in unmatched {
            log::warn!("deleting the stored feed {path} of {stages:?}: no durable feed of this topology matches it");
        }
        Ok(())
    }

    /// Creates the feeds that `load` did not find. If the catalog has changed, returns an updated copy of `job_state`.
    pub(super) fn create_missing(&self, job_state: Option<&Snapshot>) -> Result<Option<Snapshot>, Error> {
        let mut feeds = self.feeds.lock();
        for feed in feeds.iter_mut().filter(|feed| feed.entry.id.is_empty()) {
            feed.entry.id = format!("{:016x}", crate::base::random::create_rng().u64(..));
            feed.store.create(&self.root.join(&feed.entry.id))?;
        }
        if feeds.iter().map(|feed| &feed.entry).eq(self.stored_entries.lock().iter()) {
            return Ok(None);
        }
        let mut snapshot = Snapshot::new(0, 1);
        job_state.into_iter().for_each(|job_state| snapshot.copy_sections_from(job_state));
        snapshot.sections.retain(|section| section.name != FEEDS);
        feeds.iter().try_for_each(|feed| put_entry(&feed.entry, &mut snapshot)).map(|()| Some(snapshot))
    }

    /// Deletes the directories that the catalog does not list, and starts the feeds. The catalog must be on disk.
    pub(super) fn start(&self) -> Result<(), Error> {
        let feeds = self.feeds.lock();
        let is_id = |name: &str| name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        for name in disk::list_file_names(&self.root)? {
            if is_id(&name) && !feeds.iter().any(|feed| feed.entry.id == name) {
                let path = self.root.join(name);
                fs::remove_dir_all(&path).map_err(to_io_error("remove", &path))?;
            }
        }
        // A process that was killed may have renamed its last checkpoint into place without syncing the directory.
        if let Some(state_directory) = self.root.parent().filter(|_| !feeds.is_empty()) {
            disk::sync_dir(state_directory).map_err(to_io_error("sync", state_directory))?;
        }
        feeds.iter().try_for_each(|feed| feed.store.start())?;
        self.start_callbacks.lock().drain(..).for_each(|callback| callback());
        Ok(())
    }

    /// Blocks until the items of checkpoint `round` are on disk, and adds the catalog to `job_state`.
    pub(crate) fn prepare(&self, round: u64, job_state: &mut Snapshot) -> Result<(), Error> {
        self.feeds.lock().iter_mut().try_for_each(|feed| {
            feed.entry.items = feed.store.prepare(round)?;
            put_entry(&feed.entry, job_state)
        })
    }

    /// Publishes the items of the checkpoint that was last prepared, which must be on disk.
    pub(crate) fn commit(&self) {
        self.feeds.lock().iter().for_each(|feed| feed.store.commit());
    }
}

fn put_entry(entry: &CatalogEntry, job_state: &mut Snapshot) -> Result<(), Error> {
    job_state.put(FEEDS, entry).map_err(|cause| create_state_error(cause.to_string()))
}

impl Drop for FeedCatalog {
    fn drop(&mut self) {
        self.feeds.get_mut().iter().for_each(|feed| feed.store.stop());
    }
}

impl fmt::Debug for FeedCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FeedCatalog").field("root", &self.root).finish_non_exhaustive()
    }
}
