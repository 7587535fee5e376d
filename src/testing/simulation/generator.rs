//! Draws a scenario's settings, topology, input and script from its seed.

use fastrand::Rng;

use super::event::{Event, RetrySource, hash_pair};
use super::scenario::{
    Action, Faults, Grouping, Node, Operator, Port, Runtime, START_TIME, Scenario, Settings, Shape, SourceKind,
    SourceOptions, WindowOptions,
};

/// An output that no node takes yet.
#[derive(Clone, Copy)]
struct OpenStream {
    port: Port,
    /// One bit for each source upstream.
    source_mask: u8,
    is_ordered: bool,
    /// Whether its events are the rows of one window, identified by key and start.
    has_rows: bool,
    may_be_revised: bool,
    /// Whether a stateful stage may consume the stream. False if the window upstream would then have to reject late
    /// events, and the model could not identify them.
    may_feed_state: bool,
}

struct Generator {
    rng: Rng,
    settings: Settings,
    nodes: Vec<Node>,
    open_streams: Vec<OpenStream>,
}

pub(super) fn generate_scenario(seed: u64, runtime: Runtime) -> Scenario {
    let mut rng = Rng::with_seed(hash_pair(seed, 0));
    let (has_state_directory, has_dead_letter_stream) = (draw_percent(&mut rng, 45), draw_percent(&mut rng, 60));
    let can_redeliver = runtime == Runtime::Virtual && (has_state_directory || has_dead_letter_stream);
    let settings = Settings {
        runtime,
        has_state_directory,
        has_dead_letter_stream,
        redelivers: draw_percent(&mut rng, 30) && can_redeliver,
        batch_size: choose(&mut rng, &[None, None, Some(1), Some(3), Some(8)]),
        max_tasks: choose(&mut rng, &[1, 2, 3]),
        checkpoint_millis: choose(&mut rng, &[20, 200, 1_000]),
        has_short_outage_timeout: draw_percent(&mut rng, 20) && has_state_directory,
    };
    let is_ordered = draw_percent(&mut rng, 35);
    let (source_count, operator_count) = (choose(&mut rng, &[1, 1, 2, 2, 3]), rng.usize(1..=7));
    let mut generator = Generator { rng, settings, nodes: Vec::new(), open_streams: Vec::new() };
    let inputs: Vec<_> = (0..source_count).map(|_| generator.add_source(is_ordered)).collect();
    for source in 0..source_count {
        if let Operator::Source(SourceOptions { kind: SourceKind::Untracked, .. }) = generator.nodes[source].operator {
            let stream = generator.open_streams[source];
            generator.open_streams[source] = generator.add_node(Operator::Retry { buffer: None }, &[stream]);
        }
    }
    (0..operator_count).for_each(|_| generator.add_operator());
    while let Some(stream) = generator.open_streams.pop() {
        let hold_millis = choose(&mut generator.rng, &[None, None, None, Some(1), Some(30)]);
        generator.add_node(Operator::Sink { hold_millis }, &[stream]);
    }
    let Generator { mut rng, nodes, .. } = generator;
    let script = generate_script(&mut rng, settings, &nodes, &inputs);
    Scenario { seed, settings, nodes, inputs, script }
}

impl Generator {
    /// Adds a source, and returns its events.
    fn add_source(&mut self, is_ordered: bool) -> Vec<Event> {
        use SourceKind::{Cloned, Reloaded, Sender, Untracked};
        let (rng, source) = (&mut self.rng, self.nodes.len());
        let options = SourceOptions {
            kind: choose(rng, &[Cloned, Cloned, Reloaded, Sender, Sender, Untracked]),
            is_live: !is_ordered && draw_percent(rng, 80),
            max_pending: choose(rng, &[4, 32, 16_384, 16_384]),
            ends_early: !self.settings.redelivers && draw_percent(rng, 25),
        };
        let events = generate_events(rng, source, options.kind, is_ordered);
        let stream = OpenStream {
            // An event that is resent or redelivered arrives behind newer ones.
            is_ordered: is_ordered && options.kind != Sender && !self.settings.redelivers,
            source_mask: 1 << source,
            ..self.add_node(Operator::Source(options), &[])
        };
        self.open_streams.push(stream);
        events
    }

    fn add_operator(&mut self) {
        let first = self.take_stream();
        let has_second = !self.open_streams.is_empty();
        let has_join = self.nodes.iter().any(|node| matches!(node.operator, Operator::Join(_)));
        let operator = loop {
            let rng = &mut self.rng;
            break match rng.u32(..29) {
                0 => Operator::Map,
                1..=4 => Operator::TryMap,
                5 => Operator::Filter,
                6..=7 => Operator::FlatMap,
                8..=10 => Operator::Tee,
                11 => Operator::Split,
                12..=14 if has_second => Operator::Merge,
                15..=16 => Operator::Retry { buffer: choose(rng, &[None, None, Some(4), Some(1_000)]) },
                17..=25 if first.has_rows && rng.bool() => Operator::RollUp { length: choose(rng, &[1_000, 4_000]) },
                _ if !first.may_feed_state => continue,
                17 => Operator::MapWithState,
                18 => Operator::Process,
                19 => Operator::StatefulBolt,
                20 => Operator::Dedup,
                21 => {
                    let length = rng.u32(1..=4);
                    Operator::CountWindow { length, slide: rng.u32(1..=length) }
                }
                28 => Operator::ProcessingTimeWindow { length: choose(rng, &[50, 1_000]) },
                22..=25 => Operator::Window(self.generate_window(first.has_rows, true)),
                26..=27 if !has_join && has_second && self.open_streams.iter().all(|other| other.may_feed_state) => {
                    Operator::Join(self.generate_window(false, false))
                }
                _ => continue,
            };
        };
        let mut inputs = vec![first];
        if matches!(operator, Operator::Merge | Operator::Join(_)) {
            let second = self.take_stream();
            let may_share_ids = first.source_mask & second.source_mask != 0;
            inputs.push(if may_share_ids { self.add_node(Operator::Map, &[second]) } else { second });
        }
        let output = self.add_node(operator, &inputs);
        self.open_streams.push(output);
        if matches!(operator, Operator::Tee | Operator::Split) {
            self.open_streams.push(OpenStream { port: Port { output: 1, ..output.port }, ..output });
        }
    }

    fn take_stream(&mut self) -> OpenStream {
        self.open_streams.swap_remove(self.rng.usize(..self.open_streams.len()))
    }

    fn generate_window(&mut self, may_follow: bool, may_be_sessions: bool) -> WindowOptions {
        let (rng, may_reject) = (&mut self.rng, self.settings.has_dead_letter_destination());
        let (length, slide) = choose(rng, &[(1_000, 1_000), (250, 250), (1_000, 500), (1_500, 400), (300, 500)]);
        WindowOptions {
            shape: match may_be_sessions && may_reject && draw_percent(rng, 25) {
                true => Shape::Sessions { gap: choose(rng, &[150, 600]) },
                false => Shape::Sliding { length, slide },
            },
            lag: choose(rng, &[0, 100, 1_000]),
            follows_watermarks: may_follow && rng.bool(),
            has_early_results: may_be_sessions && draw_percent(rng, 15),
            allowed_lateness: (may_reject && draw_percent(rng, 15)).then(|| choose(rng, &[0, 1_000])),
            retention_bytes: (may_reject && draw_percent(rng, 25)).then(|| choose(rng, &[1, 1_000, 4_000])),
        }
    }

    /// Adds a node, and returns its first output.
    fn add_node(&mut self, operator: Operator, inputs: &[OpenStream]) -> OpenStream {
        use Grouping::{ByKey, Default, Global, LocalOrShuffle, PartialKey, Shuffle};
        let merged = OpenStream {
            port: Port { node: self.nodes.len(), output: 0 },
            source_mask: inputs.iter().fold(0, |mask, input| mask | input.source_mask),
            is_ordered: inputs.iter().all(|input| input.is_ordered),
            has_rows: matches!(inputs, [OpenStream { has_rows: true, .. }]),
            may_be_revised: inputs.iter().any(|input| input.may_be_revised),
            may_feed_state: inputs.iter().all(|input| input.may_feed_state),
        };
        let can_fail = match operator {
            Operator::TryMap | Operator::Dedup | Operator::Process | Operator::StatefulBolt => true,
            Operator::Sink { .. } => draw_percent(&mut self.rng, 75),
            _ => false,
        };
        let rng = &mut self.rng;
        let faults = can_fail.then(|| Faults {
            flaky_percent: choose(rng, &[0, 5, 30]),
            bad_percent: choose(rng, &[0, 0, 4, 20]),
            has_unclassified_bad_event: draw_percent(rng, 15) && self.settings.runtime == Runtime::Virtual,
            // Except in a sink, outages are `transient` if the input has revisions. Otherwise a revision could run out
            // of retries, and later stages would keep an earlier revision that the model cannot identify.
            declares_outages: rng.bool() || (merged.may_be_revised && !matches!(operator, Operator::Sink { .. })),
        });
        self.nodes.push(Node {
            operator,
            inputs: inputs.iter().map(|input| input.port).collect(),
            grouping: choose(rng, &[Default, Default, Shuffle, Shuffle, LocalOrShuffle, ByKey, PartialKey, Global]),
            faults,
            has_ordered_input: merged.is_ordered,
        });
        let final_only = OpenStream { has_rows: false, may_be_revised: false, ..merged };
        let rows = OpenStream { has_rows: true, may_be_revised: true, ..merged };
        match operator {
            Operator::Window(_) => OpenStream { may_feed_state: self.settings.has_dead_letter_destination(), ..rows },
            Operator::RollUp { .. } => OpenStream { may_feed_state: false, is_ordered: false, ..rows },
            Operator::CountWindow { .. } | Operator::ProcessingTimeWindow { .. } => {
                OpenStream { is_ordered: false, ..final_only }
            }
            Operator::Join(_) | Operator::Dedup => final_only,
            Operator::MapWithState | Operator::Process | Operator::StatefulBolt => final_only,
            Operator::FlatMap => OpenStream { has_rows: false, ..merged },
            _ => merged,
        }
    }
}

fn generate_events(rng: &mut Rng, source: usize, kind: SourceKind, is_ordered: bool) -> Vec<Event> {
    let (key_count, max_interval) = (choose(rng, &[1, 2, 5]), choose(rng, &[30, 200, 400]));
    let max_delay = if is_ordered { 0 } else { choose(rng, &[0, 300, 3_000, 20_000]) };
    let retry_source = if kind == SourceKind::Sender { RetrySource::Sender } else { RetrySource::Job };
    let mut timestamp = START_TIME - choose(rng, &[0, 0, 3_000, 20_000]);
    let (mut arrivals, mut event) = (Vec::new(), Event::default());
    for index in 0..rng.u64(5..=60) {
        let id = 1_000 * (source as u64 + 1) + index;
        if index == 0 || draw_percent(rng, 75) {
            timestamp += rng.i64(0..=max_interval);
            event = Event { dedup_key: id, key: rng.u8(..key_count), timestamp, retry_source, ..Event::default() };
        }
        let delay = if draw_percent(rng, 30) { rng.i64(0..=max_delay) } else { 0 };
        arrivals.push((timestamp + delay, Event { id, root_id: id, root_dedup_key: event.dedup_key, ..event }));
    }
    arrivals.sort_by_key(|&(arrival_time, _)| arrival_time);
    arrivals.into_iter().map(|(_, event)| event).collect()
}

/// Draws the sequence of arrivals, pauses, outages and restarts that the driver applies to a job.
fn generate_script(rng: &mut Rng, settings: Settings, nodes: &[Node], inputs: &[Vec<Event>]) -> Vec<Action> {
    let fallible_nodes: Vec<_> = (0..nodes.len()).filter(|&node| nodes[node].faults.is_some()).collect();
    let has_outages = !fallible_nodes.is_empty() && draw_percent(rng, 60);
    let has_restarts = settings.has_state_directory && draw_percent(rng, 85);
    // With restarts, redeliver only at the end of the script: a dead letter that holds only an in-memory copy of its
    // tuple cannot be redelivered again after a crash has undone its effect.
    let redelivers_early = settings.redelivers
        && !((has_restarts || settings.has_short_outage_timeout) && settings.has_dead_letter_stream);
    let mut unsent_counts: Vec<_> = inputs.iter().map(Vec::len).collect();
    let (mut script, max_burst) = (Vec::new(), choose(rng, &[4, 10, 30]));
    while unsent_counts.iter().any(|&count| count > 0) {
        let source = rng.usize(..inputs.len());
        let count = rng.usize(1..=max_burst).min(unsent_counts[source]);
        if count == 0 {
            continue;
        }
        unsent_counts[source] -= count;
        script.push(Action::Send(source, count));
        for _ in 0..if settings.runtime == Runtime::Virtual { rng.usize(..4) } else { 0 } {
            match rng.u32(..40) {
                0..=9 => script.push(Action::Step(rng.usize(1..=20))),
                10..=21 => script.push(Action::Advance(choose(rng, &[0, 5, 20, 100, 300]))),
                22..=24 => script.push(Action::Advance(choose(rng, &[1_500, 3_000, 12_000]))),
                25 => script.push(Action::Suspend(choose(rng, &[50, 1_000, 5_000, 35_000]))),
                26 => script.push(Action::StepWallClock(rng.i64(-30_000..=30_000))),
                27..=29 if has_outages => {
                    script.push(Action::BeginOutage(choose(rng, &fallible_nodes)));
                    script.push(Action::Advance(choose(rng, &[0, 0, 500, 2_000, 15_000, 45_000])));
                }
                30..=33 if has_outages => script.push(Action::EndOutages),
                34..=35 if has_restarts => script.extend([Action::Step(rng.usize(..30)), Action::Crash]),
                36 if has_restarts => script.push(Action::Drain),
                37 if redelivers_early => script.push(Action::Redeliver),
                38 if redelivers_early && rng.bool() => script.extend([Action::Repair, Action::Redeliver]),
                _ => {}
            }
        }
    }
    if has_outages {
        script.extend([Action::Advance(choose(rng, &[0, 2_000, 20_000])), Action::EndOutages]);
    }
    if settings.redelivers {
        script.extend([Action::Advance(choose(rng, &[100, 15_000])), Action::Repair, Action::Redeliver]);
    }
    script
}

fn choose<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

fn draw_percent(rng: &mut Rng, percent: u32) -> bool {
    rng.u32(..100) < percent
}
