//! Messages exchanged with Google's own Python client, which speaks gRPC, through Google's emulator.

use std::io::Write;
use std::process::{Command, Stdio};

use spoutline::pubsub::Message;

use crate::support::*;

/// Runs `google_client.py`, which takes and gives messages as JSON.
fn run_python_client(fixture: &Fixture, arguments: [&str; 2], input: &[Message]) -> Vec<u8> {
    let mut child = Command::new(std::env::var("GOOGLE_CLIENT_PYTHON").expect("run this through .ci/checks/pubsub"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pubsub/google_client.py"))
        .args([&fixture.host, fixture.client.project()])
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(&serde_json::to_vec(input).unwrap()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    output.stdout
}

/// Every byte value, text that needs escaping, no data, a large payload, and two keys whose order counts.
fn create_messages() -> Vec<Message> {
    let edge_cases = [
        Message::new((0..=255).collect::<Vec<u8>>()),
        Message::new("häälä ✓").with_attribute("ünï", "\"quoted\" \\ \n"),
        Message::default().with_attribute("only", ""),
        Message::new(vec![0xfb; 300_000]),
    ];
    edge_cases
        .into_iter()
        .chain(format_numbers(0..100).iter().flat_map(|n| [create_keyed_message("a", n), create_keyed_message("b", n)]))
        .collect()
}

/// Sorts the unordered messages, and keeps the order within each key.
fn sort_by_key(mut messages: Vec<Message>) -> Vec<Message> {
    messages.sort_by_cached_key(|message| {
        (message.ordering_key.clone(), message.ordering_key.is_empty().then(|| message.data.clone()))
    });
    messages
}

#[test]
#[ignore = "needs Google's emulator and Python client"]
fn we_receive_what_googles_client_publishes() {
    let fixture = Fixture::google().set_up(create_ordered_settings());
    run_python_client(&fixture, ["publish", "topic"], &create_messages());
    let received = fixture.receive("sub", create_messages().len()).into_iter().map(Message::from);
    assert!(sort_by_key(received.collect()) == sort_by_key(create_messages()));
}

#[test]
#[ignore = "needs Google's emulator and Python client"]
fn googles_client_receives_what_we_publish() {
    let fixture = Fixture::google().set_up(create_ordered_settings());
    fixture.publish(create_messages());
    let received = run_python_client(&fixture, ["receive", &create_messages().len().to_string()], &[]);
    assert!(sort_by_key(serde_json::from_slice(&received).unwrap()) == sort_by_key(create_messages()));
}
