//! Reads the dead letters of a simulation, and checks that each had a valid reason.

use std::collections::HashSet;

use serde::Deserialize;

use super::environment::Environment;
use super::event::{Event, get_row_id};
use super::faults::ROOT_ID_PREFIX;
use super::scenario::{Scenario, get_stage_name};
use crate::dead_letter::{Kind, Record};

#[derive(Default)]
pub(super) struct DeadLetters {
    /// The root ids (`Event::root_id`) with a dead letter that was not redelivered, or that their sender has given up.
    pub(super) failed_roots: HashSet<u64>,
    /// The root ids with a dead letter that was redelivered.
    pub(super) redelivered_roots: HashSet<u64>,
    /// The node and the id of each late event with a dead letter that was not redelivered.
    pub(super) late_events: HashSet<(usize, u64)>,
    /// The nodes that have rejected some event as late.
    pub(super) rejecting_nodes: HashSet<usize>,
}

pub(super) fn read_dead_letters(scenario: &Scenario, observed: &Environment) -> Result<DeadLetters, String> {
    let mut letters = DeadLetters { failed_roots: observed.rejected_roots.clone(), ..DeadLetters::default() };
    for record in &observed.records {
        let is_redelivered = observed.redelivered_ids.contains(&record.id);
        let unexpected = || format!("unexpected dead letter {record}");
        if record.kind == Kind::Failed {
            let root_id = parse_root_id(scenario, record).ok_or_else(unexpected)?;
            if is_redelivered { &mut letters.redelivered_roots } else { &mut letters.failed_roots }.insert(root_id);
        } else {
            let (node, events) = find_origin(scenario, record).zip(parse_late_events(record)).ok_or_else(unexpected)?;
            letters.rejecting_nodes.insert(node);
            letters.late_events.extend(events.iter().filter(|_| !is_redelivered).map(|event| (node, event.id)));
        }
    }
    let given_up = letters.failed_roots.union(&letters.redelivered_roots);
    if let Some(root_id) = given_up.filter(|root_id| !observed.undeliverable_roots.contains(root_id)).min() {
        let record = observed.records.iter().find(|record| record.reason.ends_with(&format!(" {root_id}")));
        return Err(format!("root {root_id} was given up while it could be retried: {record:?}"));
    }
    let may_lose = match scenario.settings.has_dead_letter_destination() {
        true => observed.records.iter().any(|record| record.data.is_null() && record.item::<Event>().is_none()),
        false => !observed.undeliverable_roots.is_empty(),
    };
    if let Some(message) = observed.reported_loss.as_ref().filter(|_| !may_lose) {
        return Err(format!("unexpected loss: {message}"));
    }
    Ok(letters)
}

fn find_origin(scenario: &Scenario, record: &Record) -> Option<usize> {
    (0..scenario.nodes.len()).find(|&node| get_stage_name(node) == record.origin)
}

/// Returns the root id in the dead letter's injected error message. If there is none, `record` is a window result whose
/// redelivery the window refused, and the id is derived from its key and start.
pub(super) fn parse_root_id(scenario: &Scenario, record: &Record) -> Option<u64> {
    let origin = find_origin(scenario, record);
    match record.reason.rsplit_once(ROOT_ID_PREFIX) {
        Some((_, root_id)) => root_id.parse().ok(),
        None => Some(get_row_id(origin?, record.data["key"].as_u64()? as u8, record.data["start"].as_i64()?)),
    }
}

/// Returns the events of a late dead letter. Its `state` is a list of events or, for a join, one list for each side.
fn parse_late_events(record: &Record) -> Option<Vec<Event>> {
    let state = &record.data["state"];
    Vec::deserialize(state).or_else(|_| <[Vec<Event>; 2]>::deserialize(state).map(|sides| sides.concat())).ok()
}
