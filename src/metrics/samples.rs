//! Custom metrics that connectors and user code add to a job's report.

/// Named metrics and health problems, collected for each report. See [`Context::observe`](crate::Context::observe).
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    /// The stage whose observer is running.
    pub(crate) stage: String,
    samples: Vec<Sample>,
    problems: Vec<String>,
}

/// The value of one metric.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The stage that published it.
    pub stage: String,
    /// The metric's name.
    pub name: String,
    /// A one-sentence description of the metric.
    pub help: String,
    /// The labels that distinguish it from other samples with the same name and stage.
    pub labels: Vec<(String, String)>,
    /// Whether it is a counter or a gauge.
    pub kind: SampleKind,
    /// The metric's value.
    pub value: f64,
}

/// The metric type of a [`Sample`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleKind {
    /// A value that only increases.
    Counter,
    /// A value that can rise and fall.
    Gauge,
}

impl Metrics {
    /// Publishes a counter. Values with the same stage, name and labels are summed.
    pub fn counter(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: u64) {
        self.add(SampleKind::Counter, name, help, labels, value as f64);
    }

    /// Publishes a cumulative duration as a counter. By Prometheus convention, `name` ends in `_seconds`.
    pub fn seconds(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: std::time::Duration) {
        self.add(SampleKind::Counter, name, help, labels, value.as_secs_f64());
    }

    /// Publishes a gauge. Values with the same stage, name and labels are summed.
    pub fn gauge(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        self.add(SampleKind::Gauge, name, help, labels, value);
    }

    /// Marks the job as unhealthy in this report.
    pub fn unhealthy(&mut self, reason: impl std::fmt::Display) {
        self.problems.push(format!("stage `{}`: {reason}", self.stage));
    }

    /// Returns all published samples.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// Returns every reason passed to [`Metrics::unhealthy`].
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    fn add(&mut self, kind: SampleKind, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        let labels: Vec<_> = labels.iter().map(|&(label, text)| (label.to_owned(), text.to_owned())).collect();
        match self.samples.iter_mut().find(|old| old.name == name && old.stage == self.stage && old.labels == labels) {
            Some(old) => old.value += value,
            None => {
                let (stage, name, help) = (self.stage.clone(), name.to_owned(), help.to_owned());
                self.samples.push(Sample { stage, name, help, labels, kind, value });
            }
        }
    }
}
