//! A Rust bolt for a Java topology: it splits sentences into words.
//!
//! ```java
//! builder.setBolt("split", new RustBolt("./shell_bolt").emits("default", new Fields("word", "index", "fraction")), 2)
//!     .shuffleGrouping("sentences");
//! ```

mod support;

use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use spoutline::{Outcome, cluster};

/// Splits the `sentence` of each tuple into words. A Storm worker starts it, as a shell bolt.
#[derive(clap::Parser)]
struct Flags {}

#[derive(Deserialize)]
struct Sentence {
    sentence: String,
}

#[derive(Serialize)]
struct Word {
    word: String,
    /// The word's index in its sentence, from 0.
    index: usize,
    /// The word's length as a fraction of the sentence's.
    fraction: f64,
}

fn split(Sentence { sentence }: Sentence) -> Vec<Word> {
    let fraction = |word: &str| word.len() as f64 / sentence.len() as f64;
    let words = sentence.split_whitespace().enumerate();
    words.map(|(index, word)| Word { word: word.into(), index, fraction: fraction(word) }).collect()
}

fn run(_: Flags) -> Outcome {
    Ok(cluster::shell_bolt(|java| {
        java.output("default", java.input().flat_map(split));
        Ok(())
    })?)
}

fn main() -> ExitCode {
    support::main(run)
}
