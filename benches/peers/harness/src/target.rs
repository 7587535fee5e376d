//! What a comparison has to show, and whether it did.

use crate::comparison::Results;

/// A row of the table of targets.
#[must_use]
pub struct Target {
    id: String,
    work: String,
    goal: Goal,
    ours: Option<String>,
    against: Vec<String>,
    column: usize,
}

enum Goal {
    Lead(f64),
    Bound(f64),
}

impl Target {
    /// The first contender's median lead over the best of the others must reach `lead`.
    pub fn new(id: impl Into<String>, work: impl Into<String>, lead: f64) -> Self {
        Self { id: id.into(), work: work.into(), goal: Goal::Lead(lead), ours: None, against: Vec::new(), column: 0 }
    }

    /// The first contender's own median must not pass `most`.
    pub fn bound(id: impl Into<String>, work: impl Into<String>, most: f64) -> Self {
        Self { goal: Goal::Bound(most), ..Self::new(id, work, 0.0) }
    }

    /// Judges this contender, in place of the first.
    pub fn ours(self, name: &str) -> Self {
        Self { ours: Some(name.into()), ..self }
    }

    /// Counts only these as peers.
    pub fn against(self, names: &[&str]) -> Self {
        Self { against: names.iter().map(ToString::to_string).collect(), ..self }
    }

    /// Judges this column, in place of column 0.
    pub fn column(self, column: usize) -> Self {
        Self { column, ..self }
    }

    /// The row's cells: id, work, peer, goal, result and verdict.
    pub(crate) fn judge(&self, results: &Results) -> [String; 6] {
        let find = |name| results.names.iter().position(|known| known == name).unwrap_or_else(|| panic!("no {name}"));
        let ours = self.ours.as_ref().map_or(0, find);
        let (peer, goal, result, is_met) = match self.goal {
            Goal::Bound(most) => {
                let figure = results.figure(ours, self.column);
                (String::new(), format!("At most {most}"), figure.text(""), figure.median <= most)
            }
            Goal::Lead(goal) => {
                let peers: Vec<_> = match self.against.is_empty() {
                    true => (0..results.names.len()).filter(|who| *who != ours).collect(),
                    false => self.against.iter().map(find).collect(),
                };
                let leads = peers.into_iter().map(|peer| (peer, results.lead(ours, peer, self.column)));
                let (best, lead) = leads.min_by(|a, b| a.1.median.total_cmp(&b.1.median)).expect("a peer");
                (
                    results.names[best].clone(),
                    format!("{}×", (goal * 100.0).round() / 100.0),
                    lead.text("×"),
                    lead.median >= goal,
                )
            }
        };
        [self.id.clone(), self.work.clone(), peer, goal, result, if is_met { "Met" } else { "**Missed**" }.into()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Better;

    #[test]
    fn a_target_is_judged_against_the_best_peer_round_by_round() {
        let round = |figures: [f64; 3]| figures.map(|figure| vec![figure, figure]).to_vec();
        let results = Results {
            names: ["ours", "slow", "fast"].map(String::from).to_vec(),
            better: vec![Better::Higher, Better::Lower],
            rounds: vec![round([10.0, 1.0, 5.0]), round([90.0, 3.0, 30.0]), round([8.0, 2.0, 8.0])],
        };
        let judge = |target: Target| target.judge(&results)[2..].join(" | ");
        assert_eq!(judge(Target::new("P", "", 2.0)), "fast | 2× | 2.00× (1.00 to 3.00) | Met");
        assert_eq!(
            judge(Target::new("P", "", 11.0).against(&["slow"])),
            "slow | 11× | 10.0× (4.00 to 30.0) | **Missed**"
        );
        assert_eq!(
            judge(Target::new("P", "", 1.0).ours("fast").column(1)),
            "slow | 1× | 0.200× (0.100 to 0.250) | **Missed**"
        );
        assert_eq!(judge(Target::bound("P", "", 9.0)), " | At most 9 | 10.0 (8.00 to 90.0) | **Missed**");
    }
}
