//! The state directory's startup protocol: provides each stage's saved state, and writes nothing until all is restored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;

use super::disk::{self, create_corruption_error, create_state_error, ignore_not_found, to_io_error};
use super::feed_catalog::FeedCatalog;
use super::store::{Store, file_name};
use super::{Restored, Snapshot};
use crate::{Error, Outcome};

/// The file that lists the stages whose state is being deleted, so that a crash cannot leave a partial deletion.
const DISCARDING: &str = "discarding";

/// The stage name under which a checkpoint holds job-wide state, such as the checkpoint id. No stage can have it.
pub(crate) const JOB_STATE: &str = "";

const CHECKPOINT_ID: &str = "checkpoint id";

/// Creates a journal in the given directory, and returns the initial snapshot of its stage.
type CreateJournal = fn(&Path) -> Outcome<Snapshot>;

/// The job's state settings, which [`Config`](crate::Config) documents.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) dir: Option<PathBuf>,
    pub(crate) interval: Duration,
    pub(crate) discarded: BTreeSet<String>,
    pub(crate) idempotency_keys: usize,
}

/// An open state directory. It stays locked until the job's last task is dropped.
#[derive(Debug)]
pub(crate) struct Directory {
    /// Declared before `store`, so that the feeds' threads end before the directory is unlocked.
    pub(crate) feeds: FeedCatalog,
    store: Store,
    options: Options,
    /// The id of the checkpoint that the job is restored from. It is 0 in a new directory, and in state format 1.
    pub(crate) checkpoint_id: u64,
    /// The restored snapshots by stage name. Cleared once the job has started.
    saved: Mutex<BTreeMap<String, Arc<[Snapshot]>>>,
    /// The stages that have opened a journal.
    claimed: Mutex<BTreeMap<String, CreateJournal>>,
}

impl Directory {
    /// Locks and reads `dir`, for a job that has these `stages`.
    pub(crate) fn open(dir: &Path, options: &Options, stages: &[&str]) -> Result<Self, Error> {
        let store = Store::open(dir)?;
        let saved = store.load()?;
        let (mut options, path) = (options.clone(), store.dir().join(DISCARDING));
        if let Some(bytes) = ignore_not_found(fs::read(&path)).map_err(to_io_error("read", &path))? {
            let stages: Vec<String> =
                disk::unframe(&bytes).ok_or_else(|| create_corruption_error(&path, "it fails its checksum"))?;
            options.discarded.extend(stages);
        }
        let is_removed = |stage: &&String| {
            *stage != JOB_STATE && !stages.contains(&stage.as_str()) && !options.discarded.contains(*stage)
        };
        if let Some(stage) = saved.keys().find(is_removed) {
            return Err(create_state_error(format!(
                "{} has state of stage `{stage}`, which this topology lacks; give the stage its old name, \
                 or drop that state with `Config::discard_state`",
                store.dir().display()
            )));
        }
        let saved: BTreeMap<_, Arc<[_]>> = saved.into_iter().map(|(stage, tasks)| (stage, tasks.into())).collect();
        let ids = saved.get(JOB_STATE).map(|job| Restored::new(job.clone(), 0, 1).all(CHECKPOINT_ID)).transpose();
        let checkpoint_id = ids
            .map_err(|cause| create_corruption_error(store.dir(), cause))?
            .and_then(|mut ids| ids.pop())
            .unwrap_or(0);
        let feeds = FeedCatalog::new(store.dir());
        Ok(Self { feeds, store, options, checkpoint_id, saved: Mutex::new(saved), claimed: Mutex::default() })
    }

    /// Returns the saved state of `stage`, for its task `index` of `count`.
    pub(crate) fn restored(&self, stage: &str, index: usize, count: usize) -> Option<Restored> {
        let saved = self.saved.lock().get(stage).filter(|_| !self.is_discarded(stage)).cloned();
        saved.map(|saved| Restored::new(saved, index, count).with_checkpoint_id(self.checkpoint_id))
    }

    pub(crate) fn get_path(&self) -> &Path {
        self.store.dir()
    }

    /// Creates the [`JOB_STATE`] snapshot of checkpoint `id`, which initially contains only that id.
    pub(crate) fn new_job_snapshot(id: u64) -> Outcome<Snapshot> {
        let mut snapshot = Snapshot::new(0, 1);
        snapshot.put(CHECKPOINT_ID, &id).map(|()| snapshot)
    }

    pub(crate) fn is_discarded(&self, stage: &str) -> bool {
        stage != JOB_STATE && self.options.discarded.contains(stage)
    }

    /// Registers that `stage` has a journal, and returns the journal's directory. If the checkpoint has no state for
    /// `stage`, `start` calls `create_journal`.
    pub(crate) fn claim_journal(&self, stage: &str, create_journal: CreateJournal) -> PathBuf {
        self.claimed.lock().insert(stage.into(), create_journal);
        self.get_journal_path(stage)
    }

    fn get_journal_path(&self, stage: &str) -> PathBuf {
        self.store.get_journal_root().join(file_name(stage))
    }

    /// Verifies that all saved state was restored, then initializes the directory. Call it once every task is open.
    pub(crate) fn start(&self) -> Result<(), Error> {
        let mut saved = std::mem::take(&mut *self.saved.lock());
        saved.retain(|stage, _| !self.is_discarded(stage));
        let job_state = saved.get(JOB_STATE).map(|job| Restored::new(job.clone(), 0, 1));
        self.feeds.load(job_state.as_ref(), |stage| self.is_discarded(stage))?;
        self.check_all_restored(&saved)?;

        self.store.write_version()?;
        let new_job_state = self.feeds.create_missing(saved.get(JOB_STATE).and_then(|job| job.first()))?;
        let have_feeds_changed = new_job_state.is_some();
        saved.extend(new_job_state.map(|snapshot| (JOB_STATE.to_owned(), Arc::from([snapshot]))));
        let save = |saved: &BTreeMap<String, Arc<[Snapshot]>>| {
            self.save(saved.iter().map(|(stage, tasks)| (stage.as_str(), tasks.iter().collect())))
        };
        if !self.options.discarded.is_empty() {
            self.discard(|| save(&saved))?;
        }
        // Record each new journal in a checkpoint, so that a missing journal file is detected at the next start.
        let before = saved.len();
        for (stage, create_journal) in &*self.claimed.lock() {
            if !saved.contains_key(stage) {
                let dir = self.get_journal_path(stage);
                let snapshot = create_journal(&dir).map_err(io::Error::other).map_err(to_io_error("make", &dir))?;
                saved.insert(stage.clone(), [snapshot].into());
            }
        }
        if saved.len() > before || have_feeds_changed {
            save(&saved)?;
        }
        self.feeds.start()
    }

    /// Deletes the discarded stages' state. If this is interrupted, the next start completes it, whatever its settings.
    fn discard(&self, save_remaining: impl FnOnce() -> Result<u64, Error>) -> Result<(), Error> {
        let (dir, path) = (self.store.dir(), self.store.dir().join(DISCARDING));
        let stages = disk::frame(&self.options.discarded).map_err(io::Error::other);
        stages.and_then(|stages| disk::replace(dir, DISCARDING, [&stages[..]])).map_err(to_io_error("write", &path))?;
        for journal in self.options.discarded.iter().map(|stage| self.get_journal_path(stage)) {
            ignore_not_found(fs::remove_dir_all(&journal)).map_err(to_io_error("remove", &journal))?;
        }
        let journal_root = self.store.get_journal_root();
        ignore_not_found(disk::sync_dir(&journal_root)).map_err(to_io_error("sync", &journal_root))?;
        save_remaining()?;
        fs::remove_file(&path).and_then(|()| disk::sync_dir(dir)).map_err(to_io_error("remove", &path))
    }

    pub(crate) fn interval(&self) -> Duration {
        self.options.interval
    }

    /// Replaces the checkpoint with the snapshots of `stages`, and returns its size in bytes.
    pub(crate) fn save<'a>(
        &self,
        stages: impl IntoIterator<Item = (&'a str, Vec<&'a Snapshot>)>,
    ) -> Result<u64, Error> {
        self.store.save(stages)
    }

    fn check_all_restored(&self, saved: &BTreeMap<String, Arc<[Snapshot]>>) -> Result<(), Error> {
        let advice = "go back to the old stage, or drop that state with `Config::discard_state`";
        for (stage, tasks) in saved {
            let mut sections = tasks.iter().flat_map(Snapshot::iter_nonempty);
            if let Some(unread) = sections.find(|section| !section.read.load(Ordering::Relaxed)) {
                return Err(create_state_error(format!(
                    "the state type has changed: stage `{stage}` saved a section `{}` that it no longer \
                     restores; {advice}",
                    unread.name
                )));
            }
        }
        let known: Vec<_> =
            self.claimed.lock().keys().chain(&self.options.discarded).map(|stage| file_name(stage)).collect();
        let journals = self.store.get_journal_root();
        // Ignore names with a dot, such as `.DS_Store`: `file_name` never produces one.
        match disk::list_file_names(&journals)?.iter().find(|name| !known.contains(name) && !name.contains('.')) {
            Some(name) => Err(create_state_error(format!(
                "{} is the journal of a stage that this topology lacks; {advice}",
                journals.join(name).display()
            ))),
            None => Ok(()),
        }
    }
}
