//! The batch model: computes each node's expected output from all of its input, less dead letters, and compares it with
//! what the job did.

use std::collections::{BTreeMap, BTreeSet};

use super::environment::{Environment, Observation};
use super::event::{Event, Total, Version};
use super::records::{DeadLetters, read_dead_letters};
use super::scenario::{Operator, Port, Scenario, Shape, WindowOptions};
use super::topology::ROLL_UP_KEY_COUNT;

/// The events of each window, by key, start and end.
type WindowContents = BTreeMap<(u8, i64, i64), Vec<Event>>;

#[derive(Clone, Default)]
struct ExpectedStream {
    /// The last version of each event.
    events: Vec<Event>,
    /// Whether an upstream window can treat an event differently in a replay: as late, or in a session with other
    /// bounds. Output that a crashed run has delivered cannot be retracted, so it may then differ from `events`.
    is_replay_dependent: bool,
}

struct Model<'a> {
    scenario: &'a Scenario,
    observed: &'a Environment,
    letters: DeadLetters,
}

pub(super) fn check_results(scenario: &Scenario, observed: &Environment) -> Result<(), String> {
    let model = Model { scenario, observed, letters: read_dead_letters(scenario, observed)? };
    let mut streams = BTreeMap::new();
    for (index, node) in scenario.nodes.iter().enumerate() {
        let inputs: Vec<_> = node.inputs.iter().filter_map(|port| streams.remove(port)).collect();
        let outputs = model.evaluate_node(index, &inputs).map_err(|reason| format!("node {index}: {reason}"))?;
        streams.extend(outputs.into_iter().enumerate().map(|(output, stream)| (Port { node: index, output }, stream)));
    }
    Ok(())
}

impl Model<'_> {
    fn evaluate_node(&self, node: usize, inputs: &[ExpectedStream]) -> Result<Vec<ExpectedStream>, String> {
        let mut is_replay_dependent = inputs.iter().any(|input| input.is_replay_dependent);
        let events: Vec<_> = inputs.iter().flat_map(|input| input.events.iter().copied()).collect();
        let outputs = match self.scenario.nodes[node].operator {
            Operator::Source(_) => vec![self.scenario.inputs[node].clone()],
            Operator::Map => vec![events.iter().map(|event| event.replace_id(node)).collect()],
            Operator::TryMap => vec![self.remove_failed(node, events)?],
            Operator::FlatMap => vec![events.iter().flat_map(|event| event.expand_parts(node)).collect()],
            Operator::Filter | Operator::Split => {
                let (selected, others) = events.iter().partition(|event| event.is_selected(node));
                vec![selected, others]
            }
            Operator::Tee => vec![events.clone(), events],
            Operator::Merge | Operator::Retry { .. } => vec![events],
            Operator::CountWindow { .. } | Operator::ProcessingTimeWindow { .. } => vec![events],
            Operator::Dedup => vec![self.remove_duplicates(node, events)?],
            Operator::MapWithState => vec![self.check_totals(node, events, is_replay_dependent)?],
            Operator::Process | Operator::StatefulBolt => {
                vec![self.check_totals(node, self.remove_failed(node, events)?, is_replay_dependent)?]
            }
            Operator::Window(options) | Operator::Join(options) => {
                self.check_lateness(node, options)?;
                is_replay_dependent |= self.letters.rejecting_nodes.contains(&node)
                    || (matches!(options.shape, Shape::Sessions { .. })
                        && !self.scenario.nodes[node].has_ordered_input);
                let sides: Vec<_> =
                    inputs.iter().map(|input| self.assign_windows(node, options.shape, input)).collect();
                match &sides[..] {
                    [left, right] => vec![join_sides(node, left, right)],
                    _ => vec![compute_rows(node, &sides[0])],
                }
            }
            Operator::RollUp { length } => {
                let mut windows = WindowContents::new();
                for row in events {
                    let start = row.start - row.start.rem_euclid(length);
                    windows.entry((row.key % ROLL_UP_KEY_COUNT, start, start + length)).or_default().push(row);
                }
                vec![compute_rows(node, &windows)]
            }
            Operator::Sink { .. } => {
                self.check_writes(node, events, is_replay_dependent)?;
                self.check_write_order(node)?;
                Vec::new()
            }
        };
        Ok(outputs.into_iter().map(|events| ExpectedStream { events, is_replay_dependent }).collect())
    }

    fn is_accepted(&self, node: usize, event: &Event) -> bool {
        self.observed.nodes[node].attempts.get(&(event.id, event.value)).is_some_and(|attempts| attempts.is_accepted)
    }

    /// Whether `root_id` has a dead letter or, in a job with no destination for one, may be among its reported losses.
    fn is_given_up(&self, root_id: u64) -> bool {
        let is_loss_reported =
            self.observed.reported_loss.is_some() && !self.scenario.settings.has_dead_letter_destination();
        self.letters.failed_roots.contains(&root_id)
            || (is_loss_reported && self.observed.undeliverable_roots.contains(&root_id))
    }

    /// Returns the `events` that `node` has accepted. Each other event must have failed there, and have a dead letter.
    fn remove_failed(&self, node: usize, mut events: Vec<Event>) -> Result<Vec<Event>, String> {
        for event in events.iter().filter(|event| !self.is_accepted(node, event)) {
            match self.observed.nodes[node].attempts.get(&(event.id, event.value)) {
                Some(attempts) if attempts.failed_roots.iter().any(|&root_id| self.is_given_up(root_id)) => {}
                Some(attempts) => {
                    return Err(format!("{event:?} failed {} time(s), and has no dead letter", attempts.count));
                }
                None => return Err(format!("{event:?} never arrived")),
            }
        }
        events.retain(|event| self.is_accepted(node, event));
        Ok(events)
    }

    /// One event for each group of duplicates, unless all of the group have failed.
    fn remove_duplicates(&self, node: usize, events: Vec<Event>) -> Result<Vec<Event>, String> {
        let mut groups = BTreeMap::<u64, Vec<Event>>::new();
        for event in events {
            groups.entry(event.dedup_key).or_default().push(event);
        }
        let mut distinct = Vec::new();
        for group in groups.into_values() {
            match group.iter().find(|event| self.is_accepted(node, event)) {
                Some(event) => distinct.push(event.normalize_duplicate(node)),
                None => _ = self.remove_failed(node, group)?,
            }
        }
        Ok(distinct)
    }

    /// Checks that the final state of each key includes each of its `events` exactly once. Returns `events`.
    fn check_totals(&self, node: usize, events: Vec<Event>, is_replay_dependent: bool) -> Result<Vec<Event>, String> {
        let mut expected = BTreeMap::<u8, Total>::new();
        for event in &events {
            expected.entry(event.key).or_default().add_event(event);
        }
        self.compare_last_values("key", &expected, &self.observed.nodes[node].totals, is_replay_dependent)?;
        Ok(events)
    }

    /// Checks that the last write for each id is the expected event.
    fn check_writes(&self, node: usize, events: Vec<Event>, is_replay_dependent: bool) -> Result<(), String> {
        let failed_ids: BTreeSet<_> =
            events.iter().filter(|event| !self.is_accepted(node, event)).map(|event| event.id).collect();
        let expected = self.remove_failed(node, events)?.iter().map(|event| (event.id, event.value)).collect();
        let mut actual = BTreeMap::<u64, Vec<_>>::new();
        for &Observation { run, value: event } in self.observed.nodes[node].writes.values() {
            if !failed_ids.contains(&event.id) {
                actual.entry(event.id).or_default().push(Observation { run, value: event.value });
            }
        }
        self.compare_last_values("id", &expected, &actual, is_replay_dependent)
    }

    fn compare_last_values<K: Ord + std::fmt::Display>(
        &self,
        label: &str,
        expected: &BTreeMap<K, Total>,
        actual: &BTreeMap<K, Vec<Observation<Total>>>,
        is_replay_dependent: bool,
    ) -> Result<(), String> {
        for key in expected.keys().chain(actual.keys()) {
            let (expected, history) = (expected.get(key), actual.get(key).map_or(&[][..], Vec::as_slice));
            let is_left_over = |observation: &&Observation<Total>| {
                is_replay_dependent
                    && self.observed.crashed_runs.contains(&observation.run)
                    && Some(&observation.value) != expected
            };
            let last = history.iter().rfind(|observation| !is_left_over(observation));
            if last.map(|observation| &observation.value) != expected {
                let counts: Vec<_> =
                    history.iter().map(|observation| (observation.run, observation.value.count)).collect();
                return Err(format!("{label} {key}: expected {expected:?}, got {last:?}; runs and counts: {counts:?}"));
            }
        }
        Ok(())
    }

    /// Checks that, for each key of an upstream stateful stage, the last output that the sink `node` wrote is the
    /// newest. Two cases are exempt: the last write is a dead letter that was redelivered after a restart, or the job
    /// has stopped retrying the newest output.
    fn check_write_order(&self, node: usize) -> Result<(), String> {
        let mut outputs = BTreeMap::<(usize, u8), Vec<(Version, u64)>>::new();
        for Observation { value: event, .. } in self.observed.nodes[node].writes.values() {
            if let Some(version) = event.version {
                outputs.entry((version.node, event.key)).or_default().push((version, event.root_id));
            }
        }
        for ((_, key), writes) in outputs {
            let (Some(last), Some(newest)) = (writes.last(), writes.iter().max()) else { continue };
            if last.0 != newest.0 && !self.letters.redelivered_roots.contains(&last.1) && !self.is_given_up(newest.1) {
                let counts: Vec<_> = writes.iter().map(|(version, _)| (version.run, version.count)).collect();
                return Err(format!("key {key}: the last output is not the newest; runs and counts: {counts:?}"));
            }
        }
        Ok(())
    }

    /// Checks that the window `node` has revised a result, or rejected a late event, only if its input and its
    /// `options` allow that.
    fn check_lateness(&self, node: usize, options: WindowOptions) -> Result<(), String> {
        let is_ordered = self.scenario.nodes[node].has_ordered_input;
        if let Some(row) = self.observed.nodes[node].revised_row.filter(|_| is_ordered) {
            return Err(format!("ordered input has caused the revision {row:?}"));
        }
        let may_reject = options.allowed_lateness.is_some()
            || options.retention_bytes.is_some()
            || matches!(options.shape, Shape::Sessions { .. })
            || (matches!(self.scenario.nodes[node].operator, Operator::Window(_)) && self.counts_revisions(node));
        if self.letters.rejecting_nodes.contains(&node) && (is_ordered || !may_reject) {
            return Err(format!("an event was rejected as late; is the input ordered: {is_ordered}"));
        }
        Ok(())
    }

    /// Whether the output of `node` reaches a stage that would count a revision twice.
    fn counts_revisions(&self, node: usize) -> bool {
        let nodes = self.scenario.nodes.iter().enumerate();
        let mut consumers = nodes.filter(|(_, consumer)| consumer.inputs.iter().any(|port| port.node == node));
        consumers.any(|(index, consumer)| match consumer.operator {
            Operator::Window(_) | Operator::Join(_) | Operator::Dedup => true,
            Operator::CountWindow { .. } | Operator::ProcessingTimeWindow { .. } => true,
            Operator::MapWithState | Operator::Process | Operator::StatefulBolt => true,
            Operator::RollUp { .. } => false,
            _ => self.counts_revisions(index),
        })
    }

    fn assign_windows(&self, node: usize, shape: Shape, input: &ExpectedStream) -> WindowContents {
        let mut events = input.events.clone();
        events.retain(|event| !self.letters.late_events.contains(&(node, event.id)));
        events.sort_by_key(|event| (event.key, event.timestamp));
        let mut windows = WindowContents::new();
        match shape {
            Shape::Sliding { length, slide } => {
                for event in events {
                    let mut start = event.timestamp - event.timestamp.rem_euclid(slide);
                    while start + length > event.timestamp {
                        windows.entry((event.key, start, start + length)).or_default().push(event);
                        start -= slide;
                    }
                }
            }
            Shape::Sessions { gap } => {
                for session in
                    events.chunk_by(|left, right| left.key == right.key && right.timestamp - left.timestamp < gap)
                {
                    let (first, last) = (session[0], session[session.len() - 1]);
                    windows.insert((first.key, first.timestamp, last.timestamp + gap), session.to_vec());
                }
            }
        }
        windows
    }
}

fn compute_rows(node: usize, windows: &WindowContents) -> Vec<Event> {
    let mut rows = Vec::new();
    for (&(key, start, end), events) in windows {
        rows.push(Event::new_row(node, key, (start, end), Total::from_events(events)));
    }
    rows
}

fn join_sides(node: usize, left_windows: &WindowContents, right_windows: &WindowContents) -> Vec<Event> {
    let mut pairs = Vec::new();
    for (window @ &(_, start, end), left_events) in left_windows {
        for left in left_events {
            for right in right_windows.get(window).into_iter().flatten() {
                pairs.push(Event::new_pair(node, (start, end), left, right));
            }
        }
    }
    pairs
}
