//! The items that a panic was attributed to. The next start makes dead letters of them instead of replaying them.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::record::ItemId;
use crate::storage::disk::{self, create_corruption_error, frame, ignore_not_found, to_io_error, unframe};
use crate::{Error, Outcome};

const FILE_NAME: &str = "condemned";

#[derive(Debug, Default)]
pub(super) struct PoisonItems {
    pub(super) directory: PathBuf,
    /// The panic message for each item.
    reasons: BTreeMap<ItemId, String>,
    /// Whether `reasons` has entries that the file lacks.
    is_dirty: bool,
}

impl PoisonItems {
    /// Reads the entries that earlier runs stored for the records from `first_number` on.
    pub(super) fn load(&mut self, first_number: u64) -> Result<(), Error> {
        let path = self.directory.join(FILE_NAME);
        if let Some(bytes) = ignore_not_found(fs::read(&path)).map_err(to_io_error("read", &path))? {
            let mut stored: BTreeMap<_, _> =
                unframe(&bytes).ok_or_else(|| create_corruption_error(&path, "it fails its checksum"))?;
            self.reasons = stored.split_off(&(first_number, 0));
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, item_id: ItemId, reason: String) {
        self.reasons.insert(item_id, reason);
        self.is_dirty = true;
    }

    /// The panic message for `item_id`, if it must not be replayed.
    pub(super) fn get_reason(&self, item_id: ItemId) -> Option<&String> {
        self.reasons.get(&item_id)
    }

    /// Replaces the file, if this run has added an entry.
    pub(super) fn store(&self) -> Outcome {
        if self.is_dirty {
            disk::replace(&self.directory, FILE_NAME, [&frame(&self.reasons)?[..]])?;
        }
        Ok(())
    }
}
