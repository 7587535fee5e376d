//! Several contenders doing the same work.

use crate::{PERCENTILES, Spread, Target, digits, docs, plot};

/// Which way a figure improves.
#[derive(Clone, Copy)]
pub enum Better {
    /// A rate.
    Higher,
    /// A time or a size.
    Lower,
}

type Run<'a, const N: usize> = Box<dyn FnMut() -> [f64; N] + 'a>;

/// Several contenders doing the same work, each run giving `N` figures. The first contender is ours.
#[must_use = "call `run`"]
pub struct Comparison<'a, const N: usize> {
    title: String,
    columns: [(&'a str, Better); N],
    contenders: Vec<(String, Run<'a, N>)>,
    targets: Vec<Target>,
    is_latency: bool,
}

impl Comparison<'_, 5> {
    /// Compares [`percentiles`](crate::percentiles), from p50 in column 0 to p99.99 in column 4, and plots them.
    pub fn latency(title: impl Into<String>) -> Self {
        Self { is_latency: true, ..Self::new(title, PERCENTILES.map(|(name, _)| (name, Better::Lower))) }
    }
}

impl<'a, const N: usize> Comparison<'a, N> {
    /// `columns` gives each figure's heading, with its unit.
    pub fn new(title: impl Into<String>, columns: [(&'a str, Better); N]) -> Self {
        Self { title: title.into(), columns, contenders: Vec::new(), targets: Vec::new(), is_latency: false }
    }

    /// Adds a contender, which `run` measures once.
    pub fn with(mut self, name: impl Into<String>, run: impl FnMut() -> [f64; N] + 'a) -> Self {
        self.contenders.push((name.into(), Box::new(run)));
        self
    }

    /// Adds a row to the table of targets.
    pub fn target(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    /// Runs five rounds and prints the table. A lead above 1 means that the first contender did better.
    pub fn run(self) {
        if !crate::wanted(&self.title) {
            return;
        }
        let (names, mut runs): (Vec<_>, Vec<_>) = self.contenders.into_iter().unzip();
        let rounds = (0..crate::rounds(5)).map(|_| runs.iter_mut().map(|run| run().to_vec()).collect()).collect();
        let results = Results { names, better: self.columns.map(|(_, better)| better).to_vec(), rounds };

        // Five leads would make a table of percentiles too wide to read, so it has only that of p99.
        let has_lead = |column| results.names.len() > 1 && (!self.is_latency || column == 2);
        let mut rows = vec![vec![self.title.clone()]];
        rows.extend(results.names.iter().map(|name| vec![name.clone()]));
        for (column, (heading, _)) in self.columns.iter().enumerate() {
            rows[0].push(heading.to_string());
            rows[0].extend(has_lead(column).then(|| "First row's lead".into()));
            for (who, row) in rows[1..].iter_mut().enumerate() {
                row.push(digits(results.figure(who, column).median));
                let lead = || if who == 0 { String::new() } else { results.lead(0, who, column).text("×") };
                row.extend(has_lead(column).then(lead));
            }
        }
        let mut text = docs::table(&rows);
        if self.is_latency {
            let medians = |who| (0..N).map(|column| results.figure(who, column).median).collect();
            let lines: Vec<_> = results.names.iter().enumerate().map(|(who, name)| (&**name, medians(who))).collect();
            text += &docs::picture(&self.title, &plot::percentiles(&self.title, &lines));
        }
        docs::record(&self.title, &text);
        self.targets.iter().for_each(|target| docs::record_target(&self.title, target.judge(&results)));
    }
}

/// The figures of a comparison.
pub(crate) struct Results {
    pub names: Vec<String>,
    pub better: Vec<Better>,
    /// By round, contender and column.
    pub rounds: Vec<Vec<Vec<f64>>>,
}

impl Results {
    pub fn figure(&self, who: usize, column: usize) -> Spread {
        Spread::of(self.rounds.iter().map(|round| round[who][column]))
    }

    pub fn lead(&self, ours: usize, peer: usize, column: usize) -> Spread {
        Spread::of(self.rounds.iter().map(|round| match self.better[column] {
            Better::Higher => round[ours][column] / round[peer][column],
            Better::Lower => round[peer][column] / round[ours][column],
        }))
    }
}
