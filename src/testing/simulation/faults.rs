//! Decides which attempts a stage fails, and logs each decision for the model.

use std::collections::{BTreeMap, BTreeSet};

use super::environment::{NodeLog, SharedEnvironment};
use super::event::{Event, RetrySource, hash_pair};
use super::scenario::{Faults, Operator, Scenario};
use crate::{Outcome, permanent, transient};

/// How many distinct tuples must fail at one task, with no success between them, to be an outage.
const OUTAGE_THRESHOLD: usize = 3;

/// The first attempt and the default number of retries.
const MAX_ATTEMPTS: u32 = 11;

/// The start of the error message for an event that no retry can deliver.
pub(super) const BAD_EVENT: &str = "bad event";

/// The text before the root id (`Event::root_id`), with which each injected error message ends.
pub(super) const ROOT_ID_PREFIX: &str = ", root ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Outage,
    Permanent,
    UnclassifiedBad,
    Flaky,
}

/// Decides whether each attempt at an event fails in one stage. Each task has its own clone.
#[derive(Clone)]
pub(super) struct FaultInjector {
    pub(super) environment: SharedEnvironment,
    pub(super) node: usize,
    faults: Option<Faults>,
    seed: u64,
    /// Whether an event that was accepted once is always accepted. Otherwise the model could not tell whether a crash
    /// has undone the acceptance.
    is_acceptance_final: bool,
    /// The outage number that this task saw at its last failure. `failed_roots` is cleared when it changes.
    outage: Option<usize>,
    /// The root ids that this task has failed in `outage` since its last success, each mapped to its `root_dedup_key`.
    /// No two have the same `root_dedup_key`, because duplicates count as one tuple.
    failed_roots: BTreeMap<u64, u64>,
    /// The ids of the events that this task has failed since its last success with an unclassified error: one that is
    /// neither `permanent` nor `transient`.
    failed_ids: BTreeSet<u64>,
}

impl FaultInjector {
    pub(super) fn new(scenario: &Scenario, node: usize, environment: SharedEnvironment) -> Self {
        let is_sink = matches!(scenario.nodes[node].operator, Operator::Sink { .. });
        let is_acceptance_final = scenario.settings.has_state_directory && !is_sink;
        let (faults, seed) = (scenario.nodes[node].faults, hash_pair(scenario.seed, node as u64));
        let (outage, failed_roots, failed_ids) = Default::default();
        Self { environment, node, faults, seed, is_acceptance_final, outage, failed_roots, failed_ids }
    }

    /// Makes one attempt at `event`.
    pub(super) fn attempt_event(&mut self, event: &Event) -> Outcome {
        let environment = &mut *self.environment.lock();
        let log = &mut environment.nodes[self.node];
        // An event that failed permanently keeps failing, even after `Action::Repair`, until it is redelivered. The job
        // may repeat such an event at sinks that have already received it.
        let is_rejected = log.attempts.get(&(event.id, event.value)).is_some_and(|attempts| attempts.is_rejected);
        let is_repaired =
            environment.is_repaired && (!is_rejected || environment.redelivered_roots.contains(&event.root_id));
        let fault = self.choose_fault(event, log, is_repaired);
        let Event { id, root_id, key, .. } = event;
        log::trace!("node {} attempts event {id} of root {root_id}, key {key}: {fault:?}", self.node);
        if fault.is_none() || std::mem::replace(&mut self.outage, log.outage) != log.outage {
            self.failed_roots.clear();
        }
        let attempts = log.attempts.entry((event.id, event.value)).or_default();
        attempts.count += 1;
        let Some(fault) = fault else {
            attempts.is_accepted = true;
            log.withheld_roots.clear();
            self.failed_ids.clear();
            for (root_id, was_counted) in std::mem::take(&mut log.recently_failed_roots) {
                environment.suspect_roots.insert(root_id);
                // A failure during an outage counts towards the retry limit if the job learns of it only after this
                // success, so count it here too.
                *environment.failure_counts.entry(root_id).or_default() += u32::from(!was_counted);
            }
            return Ok(());
        };
        attempts.failed_roots.insert(event.root_id);
        attempts.is_rejected |= fault == Fault::Permanent;

        let is_transient = fault == Fault::Outage && self.faults.is_some_and(|faults| faults.declares_outages);
        // A failure is no evidence of an outage if its event may be a redelivered dead letter, or has failed before
        // while other events succeeded.
        let is_suspect = [&environment.undeliverable_roots, &environment.suspect_roots]
            .iter()
            .any(|roots| roots.contains(&event.root_id));
        if fault == Fault::Outage && event.retry_source == RetrySource::Job && !is_suspect {
            if self.failed_roots.values().all(|&key| key != event.root_dedup_key) {
                self.failed_roots.insert(event.root_id, event.root_dedup_key);
            }
            if is_transient || self.failed_roots.len() >= OUTAGE_THRESHOLD {
                log.withheld_roots.extend(self.failed_roots.keys());
            }
        }
        self.failed_ids.extend((!is_transient && fault != Fault::Permanent).then_some(event.id));
        let is_counted = !is_transient && self.failed_roots.len() < OUTAGE_THRESHOLD;
        log.recently_failed_roots.insert(event.root_id, is_counted);
        let failure_count = environment.failure_counts.entry(event.root_id).or_default();
        *failure_count += u32::from(is_counted);
        let is_bad = matches!(fault, Fault::Permanent | Fault::UnclassifiedBad);
        if is_bad || *failure_count >= MAX_ATTEMPTS || event.retry_source == RetrySource::Missing {
            environment.undeliverable_roots.insert(event.root_id);
        }

        let cause = match fault {
            Fault::Outage => "outage at event",
            Fault::Flaky => "flaky event",
            Fault::Permanent | Fault::UnclassifiedBad => BAD_EVENT,
        };
        let message = format!("{cause} {id}{ROOT_ID_PREFIX}{root_id}");
        Err(match fault {
            Fault::Permanent => permanent(message),
            _ if is_transient => transient(message),
            _ => message.into(),
        })
    }

    fn choose_fault(&self, event: &Event, log: &mut NodeLog, is_repaired: bool) -> Option<Fault> {
        let faults = self.faults?;
        let attempts = log.attempts.get(&(event.id, event.value));
        let draw = |salt: u64| hash_pair(event.id, self.seed.wrapping_add(salt)) % 100;
        if self.is_acceptance_final && attempts.is_some_and(|attempts| attempts.is_accepted) {
            None
        } else if log.outage.is_some() {
            Some(Fault::Outage)
        } else if !is_repaired && draw(0) < faults.bad_percent {
            Some(Fault::Permanent)
        } else if !is_repaired
            && faults.has_unclassified_bad_event
            && draw(1) < 10
            // Choose only one such event: several failing with no success between them would be an outage.
            && *log.unclassified_bad_ids.get_or_insert((event.id, event.root_id)) == (event.id, event.root_id)
            // One such event after other failures also looks like an outage. Stop failing it after 30 attempts, because
            // the input may have no other event whose success would end that outage.
            && (self.failed_ids.len() < OUTAGE_THRESHOLD || attempts.is_none_or(|attempts| attempts.count < 30))
        {
            Some(Fault::UnclassifiedBad)
        } else {
            // The first attempt fails, or the second, or both.
            let (failing_attempts, attempt) = (1 + draw(2) % 3, attempts.map_or(0, |attempts| attempts.count));
            let fails = draw(3) < faults.flaky_percent && attempt < 2 && failing_attempts >> attempt & 1 == 1;
            fails.then_some(Fault::Flaky)
        }
    }
}
