//! Many kinds of input with no peer, each at its usual size and at ten times that.

use crate::{Spread, digits, docs};

type Run<'a> = Box<dyn FnMut(u64) -> f64 + 'a>;

/// Cases that each give one figure, at scale 1 and at scale 10.
#[must_use = "call `run`"]
pub struct Sweep<'a> {
    title: String,
    unit: &'a str,
    cases: Vec<(String, Run<'a>)>,
}

impl<'a> Sweep<'a> {
    /// `unit` heads the figures.
    pub fn new(title: impl Into<String>, unit: &'a str) -> Self {
        Self { title: title.into(), unit, cases: Vec::new() }
    }

    /// Adds a case, which `run` measures once at the scale that it is given. `CASE` keeps those whose name contains it.
    pub fn case(mut self, name: impl Into<String>, run: impl FnMut(u64) -> f64 + 'a) -> Self {
        let name = name.into();
        if std::env::var("CASE").map_or(true, |only| name.contains(&only)) {
            self.cases.push((name, Box::new(run)));
        }
        self
    }

    /// Runs three rounds and prints the table.
    pub fn run(mut self) {
        if !crate::wanted(&self.title) || self.cases.is_empty() {
            return;
        }
        let round = |_| self.cases.iter_mut().map(|(_, run)| [1, 10].map(run)).collect();
        let rounds: Vec<Vec<_>> = (0..crate::rounds(3)).map(round).collect();
        let mut rows = vec![[&self.title, self.unit, "At ten times the size", "Ratio"].map(String::from).to_vec()];
        for (case, (name, _)) in self.cases.iter().enumerate() {
            let median =
                |figure: fn([f64; 2]) -> f64| digits(Spread::of(rounds.iter().map(|round| figure(round[case]))).median);
            rows.push(vec![
                name.clone(),
                median(|[usual, _]| usual),
                median(|[_, large]| large),
                median(|[usual, large]| large / usual),
            ]);
        }
        docs::record(&self.title, &docs::table(&rows));
    }
}
