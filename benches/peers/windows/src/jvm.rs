//! Drives a warm JVM, which does a run for each line that it is sent.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

/// A large heap that is ready for use, the collector for throughput, and the access that Hazelcast and Flink ask for.
const OPTIONS: &str = "-Xms6g -Xmx6g -Xmn3g -XX:+AlwaysPreTouch -XX:+UseParallelGC -XX:+UseTransparentHugePages \
    --add-modules java.se --add-exports java.base/jdk.internal.ref=ALL-UNNAMED \
    --add-opens java.base/java.lang=ALL-UNNAMED --add-opens java.base/java.nio=ALL-UNNAMED \
    --add-opens java.base/java.util=ALL-UNNAMED --add-opens java.base/sun.nio.ch=ALL-UNNAMED \
    --add-opens java.management/sun.management=ALL-UNNAMED \
    --add-opens jdk.management/com.sun.management.internal=ALL-UNNAMED -Dslf4j.internal.verbosity=ERROR";

/// One run, as `jvm/Work.java` reads it. Only the sums have keys and a length.
#[derive(Clone, Copy)]
pub struct Work {
    pub job: &'static str,
    pub events: u64,
    pub keys: u64,
    pub length: u64,
}

impl Work {
    pub fn new(job: &'static str, events: u64) -> Self {
        Self { job, events, keys: 0, length: 0 }
    }
}

pub struct Jvm(Child, BufReader<ChildStdout>);

impl Jvm {
    pub fn start(class: &str) -> Self {
        let mut java = Command::new("java");
        java.args(OPTIONS.split_whitespace()).arg(class).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = java.spawn().expect("java");
        let answers = BufReader::new(child.stdout.take().unwrap());
        Self(child, answers)
    }

    /// Flink and Jet, which start side by side.
    pub fn both() -> [Self; 2] {
        ["JetJobs", "FlinkJobs"].map(Self::start)
    }

    /// Has each do `work`, side by side and untimed.
    pub fn warm_up(jvms: &mut [Self], work: Work) {
        jvms.iter_mut().for_each(|jvm| jvm.ask(work));
        jvms.iter_mut().for_each(|jvm| _ = jvm.answer());
    }

    /// Millions of events a second, if the results add up to what is `expected`.
    pub fn run(&mut self, work: Work, expected: u64) -> [f64; 1] {
        self.ask(work);
        let (nanos, check) = self.answer();
        assert_eq!(check, expected, "wrong results from the peer");
        [work.events as f64 * 1e3 / nanos]
    }

    fn ask(&mut self, Work { job, events, keys, length }: Work) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{job} {events} {keys} {length}").unwrap();
    }

    fn answer(&mut self) -> (f64, u64) {
        let mut answer = String::new();
        self.1.read_line(&mut answer).unwrap();
        let (nanos, check) = answer.trim().split_once(' ').expect("an answer from the peer");
        (nanos.parse().unwrap(), check.parse().unwrap())
    }
}

impl Drop for Jvm {
    fn drop(&mut self) {
        // Closes its input first, which ends it.
        _ = self.0.wait();
    }
}
