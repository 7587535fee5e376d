//! Rendering a topology as Mermaid or DOT text.

use super::Topology;

impl Topology {
    /// Renders the stages added so far as a Mermaid flowchart, with task counts and groupings.
    pub fn to_mermaid(&self) -> String {
        let escape = |text: &str| -> String {
            let plain = |c: char| c.is_alphanumeric() || " -_.×".contains(c);
            text.chars().map(|c| if plain(c) { c.into() } else { format!("#{};", u32::from(c)) }).collect()
        };
        let node = |index, label: &str| format!("    s{index}[\"{}\"]\n", escape(label));
        let edge = |from, to, label: &str| match label {
            "" => format!("    s{from} --> s{to}\n"),
            _ => format!("    s{from} -->|{label}| s{to}\n"),
        };
        format!("flowchart LR\n{}", self.draw(node, edge))
    }

    /// Renders the same diagram as [`to_mermaid`](Self::to_mermaid) in Graphviz DOT.
    pub fn to_dot(&self) -> String {
        let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
        let node = |index, label: &str| format!("    s{index} [label=\"{}\"];\n", escape(label));
        let edge = |from, to, label: &str| format!("    s{from} -> s{to} [label=\"{label}\"];\n");
        let body = self.draw(node, edge);
        format!("digraph \"{}\" {{\n    rankdir=LR;\n    node [shape=box];\n{body}}}\n", escape(&self.name))
    }

    fn draw(&self, node: impl Fn(usize, &str) -> String, edge: impl Fn(usize, usize, &str) -> String) -> String {
        let mut text = String::new();
        for (index, stage) in self.graph.lock().nodes.iter().enumerate() {
            text += &match stage.tasks {
                1 => node(index, &stage.name),
                tasks => node(index, &format!("{} × {tasks}", stage.name)),
            };
            text.extend(stage.edges.iter().map(|input| edge(input.from, index, input.label)));
        }
        text
    }
}
