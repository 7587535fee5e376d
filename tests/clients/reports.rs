//! Collects the `<<CLIENT VALUE>>` lines that the client programs print.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(60);

type ValuesByClient = BTreeMap<String, Vec<Value>>;

#[derive(Default)]
pub struct Reports {
    values: Mutex<ValuesByClient>,
    has_changed: Condvar,
}

impl Reports {
    /// Returns a pipe for a program's output.
    pub fn create_pipe(self: &Arc<Self>) -> Stdio {
        let (reports, (reader, writer)) = (self.clone(), std::io::pipe().unwrap());
        std::thread::spawn(move || {
            for line in BufReader::new(reader).lines().map_while(Result::ok) {
                let report = line.split_once("<<").and_then(|(_, rest)| rest.rsplit_once(">>")?.0.split_once(' '));
                if let Some((client, value)) = report {
                    let value = serde_json::from_str(value).unwrap_or_else(|_| value.into());
                    reports.values.lock().entry(client.into()).or_default().push(value);
                    reports.has_changed.notify_all();
                }
            }
        });
        writer.into()
    }

    fn wait_for_client(&self, client: &str, expectation: &str, is_met: impl Fn(&[Value]) -> bool) {
        let (mut values, deadline) = (self.values.lock(), Instant::now() + TIMEOUT);
        while !values.get(client).is_some_and(|values| is_met(values)) {
            let has_timed_out = self.has_changed.wait_until(&mut values, deadline).timed_out();
            assert!(!has_timed_out, "{client} did not report {expectation}: {:?}", values.get(client));
        }
    }

    /// Asserts that `client` reports the items 1 to `last`, and nothing else but the notices that close a stream.
    pub fn expect_items(&self, client: &str, last: u64) {
        self.wait_for_client(client, &format!("items 1 to {last}"), |values| {
            let is_closing = |value: &Value| matches!(value["notice"].as_str(), Some("end" | "cutoff"));
            let items: Vec<_> = values.iter().filter(|value| !is_closing(value)).collect();
            let is_prefix = items.iter().zip(1u64..).all(|(item, expected)| item["n"] == expected);
            assert!(is_prefix && items.len() as u64 <= last, "{client} reported {values:?}");
            items.len() as u64 == last
        });
    }

    /// Waits until `client` has reported a value that contains `text`.
    pub fn expect_text(&self, client: &str, text: &str) {
        self.wait_for_client(client, text, |values| values.iter().any(|value| value.to_string().contains(text)));
    }
}
