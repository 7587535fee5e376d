//! Each operator at two sizes. Every run has a process of its own, so that its memory can be told.

#[path = "../../../../windows/cases.rs"]
mod cases;

use std::cell::RefCell;
use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::time::Instant;

use harness::Sweep;

use crate::cases::{CASES, EVENTS};

/// Prints the rate, and the process's peak memory in megabytes.
fn run_one(name: &str, scale: u64) {
    let (&(_, case), started) = (CASES.iter().find(|case| case.0 == name).expect("a case"), Instant::now());
    cases::run(case, scale);
    let rate = (EVENTS * scale) as f64 / started.elapsed().as_secs_f64() / 1e6;
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap();
    println!("{rate} {}", peak.parse::<f64>().unwrap() * 1024.0 / 1e6);
}

fn main() {
    if let [_, case, scale] = &std::env::args().collect::<Vec<_>>()[..] {
        return run_one(case, scale.parse().unwrap());
    }
    let peaks = &RefCell::new(HashMap::<_, Vec<f64>>::new());
    let measure = |name: &'static str, scale: u64| {
        let mut process = Command::new(std::env::current_exe().unwrap());
        let output = process.args([name, &scale.to_string()]).stderr(Stdio::inherit()).output().unwrap();
        let answer = String::from_utf8(output.stdout).unwrap();
        let (rate, peak) = answer.trim().split_once(' ').expect("a rate and a size");
        peaks.borrow_mut().entry((name, scale)).or_default().push(peak.parse().unwrap());
        rate.parse().unwrap()
    };
    let (mut rates, mut sizes) =
        (Sweep::new("Each operator", "M events/s"), Sweep::new("Each operator's memory", "MB"));
    for &(name, _) in CASES {
        rates = rates.case(name, move |scale| measure(name, scale));
        sizes = sizes.case(name, move |scale| {
            if peaks.borrow().get(&(name, scale)).is_none_or(Vec::is_empty) {
                measure(name, scale);
            }
            peaks.borrow_mut().get_mut(&(name, scale)).and_then(Vec::pop).unwrap()
        });
    }
    rates.run();
    sizes.run();
}
