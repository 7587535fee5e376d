//! Reports in Prometheus's text format, version 0.0.4.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use crate::{Report, Sample, SampleKind, StageReport};

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type StageMetric = (&'static str, &'static str, fn(&StageReport) -> f64);

const STAGE_COUNTERS: [StageMetric; 11] = [
    ("received", "Tuples that a bolt has received.", |stage| stage.received as f64),
    ("emitted", "Tuples emitted, excluding replays.", |stage| stage.emitted as f64),
    ("acked", "Tuples that were processed.", |stage| stage.acked as f64),
    ("failed", "Attempts that failed.", |stage| stage.failed as f64),
    ("timed_out", "Attempts that exceeded the message timeout.", |stage| stage.timed_out as f64),
    ("replayed", "Attempts after the first.", |stage| stage.replayed as f64),
    ("dead_letters", "Tuples sent to the dead-letter output.", |stage| stage.dead_letters as f64),
    ("lost", "Failed tuples that were neither retried nor dead-lettered.", |stage| stage.lost as f64),
    ("turns", "Turns that the tasks have had.", |stage| stage.turns as f64),
    ("busy_seconds", "Time in turns; its rate over the task count is the busy share.", |stage| {
        stage.busy.as_secs_f64()
    }),
    ("blocked_seconds", "Time blocked by backpressure.", |stage| stage.blocked.as_secs_f64()),
];

const STAGE_GAUGES: [StageMetric; 4] = [
    ("tasks", "Tasks in the stage.", |stage| stage.cores.len() as f64),
    ("pending", "A spout's tuples that await their ack.", |stage| stage.pending as f64),
    ("queued", "Tuples waiting for the stage.", |stage| stage.queued as f64),
    ("longest_turn_seconds", "The longest turn so far.", |stage| stage.longest_turn.as_secs_f64()),
];

/// Formats `reports` as Prometheus text, for a host that serves its own `/metrics`. Their topology names must differ.
///
/// Every name begins with `spoutline_`, and a counter's ends with `_total`. Each sample has the label `topology` and,
/// except for `healthy`, `ready` and `uptime_seconds`, the label `stage`.
pub fn prometheus<'a>(reports: impl IntoIterator<Item = &'a Report>) -> String {
    let mut exposition = Exposition::default();
    for report in reports {
        let job = [("topology", &*report.name)];
        for (name, help, value) in [
            ("healthy", "1 unless the job has failed or a connector is unhealthy.", report.is_healthy().into()),
            ("ready", "1 while the job is healthy and taking input.", report.is_ready().into()),
            ("uptime_seconds", "How long the job has run.", report.elapsed.as_secs_f64()),
        ] {
            exposition.get_family(name, "gauge", help).add("", &job, value);
        }
        report.stages.iter().for_each(|stage| exposition.add_stage(job[0], stage));
        report.metrics.samples().iter().for_each(|sample| exposition.add_sample(job[0], sample));
    }
    exposition.0.into_values().map(|family| family.lines).collect()
}

type Label<'a> = (&'a str, &'a str);

/// The metric families by name, because the format requires each family's samples to be contiguous.
#[derive(Default)]
struct Exposition(BTreeMap<String, Family>);

struct Family {
    name: String,
    lines: String,
}

impl Exposition {
    fn get_family(&mut self, name: &str, kind: &str, help: &str) -> &mut Family {
        let mut name = format!("spoutline_{}", sanitize_name(name));
        if kind == "counter" && !name.ends_with("_total") {
            name += "_total";
        }
        self.0.entry(name).or_insert_with_key(|name| {
            let help = if help.is_empty() { name.clone() } else { escape(help) };
            Family { name: name.clone(), lines: format!("# HELP {name} {help}\n# TYPE {name} {kind}\n") }
        })
    }

    fn add_stage(&mut self, job: Label<'_>, stage: &StageReport) {
        let labels = [job, ("stage", &stage.name)];
        for (kind, metrics) in [("counter", &STAGE_COUNTERS[..]), ("gauge", &STAGE_GAUGES[..])] {
            for (name, help, value) in metrics {
                self.get_family(&format!("stage_{name}"), kind, help).add("", &labels, value(stage));
            }
        }
        let help = "Emit to ack for a tracked spout; otherwise the time spent on a tuple.";
        let (histogram, count) =
            (self.get_family("stage_latency_seconds", "histogram", help), stage.latency.count() as f64);
        // 10 ns, 30 ns, 100 ns and so on to 30 s.
        for bound in (1..=10).flat_map(|power| [1, 3].map(|step| Duration::from_nanos(step * 10u64.pow(power)))) {
            let (le, within) = (bound.as_secs_f64().to_string(), stage.latency.count_within(bound));
            histogram.add("_bucket", &[labels[0], labels[1], ("le", &le)], within as f64);
        }
        histogram.add("_bucket", &[labels[0], labels[1], ("le", "+Inf")], count);
        histogram.add("_sum", &labels, stage.latency.mean().as_secs_f64() * count);
        histogram.add("_count", &labels, count);
    }

    fn add_sample(&mut self, job: Label<'_>, sample: &Sample) {
        let mut names = vec![job.0.to_owned(), "stage".to_owned()];
        for (name, _) in &sample.labels {
            let mut name = sanitize_name(name);
            while names.contains(&name) || !name.starts_with(|first: char| first.is_ascii_alphabetic()) {
                name.insert_str(0, "exported_");
            }
            names.push(name);
        }
        let values = [job.1, &sample.stage].into_iter().chain(sample.labels.iter().map(|(_, value)| &**value));
        let labels: Vec<_> = names.iter().map(String::as_str).zip(values).collect();
        let kind = if sample.kind == SampleKind::Counter { "counter" } else { "gauge" };
        self.get_family(&sample.name, kind, &sample.help).add("", &labels, sample.value);
    }
}

impl Family {
    fn add(&mut self, suffix: &str, labels: &[Label<'_>], value: f64) {
        let quoted = |(name, value): &Label<'_>| format!("{name}=\"{}\"", escape(value).replace('"', "\\\""));
        let labels: Vec<_> = labels.iter().map(quoted).collect();
        let value = value.to_string().replace("inf", if value > 0.0 { "+Inf" } else { "Inf" });
        let _ = writeln!(self.lines, "{}{suffix}{{{}}} {value}", self.name, labels.join(","));
    }
}

fn sanitize_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_lowercase()
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}
