//! Creates dead letters for the journaled items that a restart must not replay: those that caused a panic, no longer
//! decode, or had already failed.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use bytes::Bytes;
use serde_json::Value;

use super::metrics::JournalMetrics;
use super::record::{RecordDecoder, WHOLE_RECORD, describe_item};
use crate::dead_letter::Kind;
use crate::storage::disk::{ignore_not_found, to_io_error};
use crate::{Emitter, Outcome};

/// Items of one record that must not be replayed.
pub(super) struct ExcludedItems {
    pub(super) number: u64,
    pub(super) record: Bytes,
    /// For each excluded item, its index in the record and the reason for its exclusion. The index [`WHOLE_RECORD`]
    /// excludes the entire record.
    pub(super) reasons: Vec<(u64, String)>,
}

impl ExcludedItems {
    pub(super) fn emit_dead_letters<T: 'static>(
        self,
        decoder: &dyn RecordDecoder<T>,
        metrics: &JournalMetrics,
        out: &mut Emitter<T>,
    ) {
        if self.reasons.is_empty() {
            return;
        }
        let mut describer = decoder.create_describer(&self.record);
        for (index, reason) in self.reasons {
            let (kind, index) =
                if index == WHOLE_RECORD { (Kind::Undecodable, None) } else { (Kind::Failed, Some(index as usize)) };
            let data = describe_item(self.number, index, &reason, describer(&self.record, index));
            out.dead_letter(kind, reason, data);
            metrics.dead_letter_count.add(1);
            out.request_checkpoint();
        }
    }

    /// Removes the items that already have a dead letter in `lines`, which come from the dead-letter file. Redelivering
    /// a second dead letter would count its item twice.
    pub(super) fn remove_recorded<T: 'static>(&mut self, decoder: &dyn RecordDecoder<T>, lines: &[Value]) {
        let mut lines = lines.iter().filter(|line| line["record"] == self.number).peekable();
        if lines.peek().is_none() {
            return;
        }
        // Record numbers start again after `discard_state`, so the body must match too.
        let request = decoder.create_describer(&self.record)(&self.record, None);
        let has_body =
            |line: &&Value| ["body", "body_base64"].iter().all(|name| line["request"][name] == request[name]);
        let failures = lines.filter(has_body).filter_map(|line| line["failed"].as_array()).flatten();
        let recorded: foldhash::HashSet<_> =
            failures.map(|failure| failure["item"].as_u64().unwrap_or(WHOLE_RECORD)).collect();
        self.reasons.retain(|(index, _)| !recorded.contains(index));
    }
}

/// The lines of the dead-letter file at `path` whose `record` is at least `first_number`. A torn line is skipped.
pub(super) fn read_dead_letters(path: &Path, first_number: u64) -> Outcome<Vec<Value>> {
    let file = ignore_not_found(File::open(path)).map_err(to_io_error("read", path))?;
    let mut lines = Vec::new();
    for line in file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n')) {
        let line = serde_json::from_slice::<Value>(&line.map_err(to_io_error("read", path))?).ok();
        lines.extend(line.filter(|line| line["record"].as_u64() >= Some(first_number)));
    }
    Ok(lines)
}
