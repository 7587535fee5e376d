//! The `pubsub` example, as a process. It gets no environment but a loopback emulator.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use spoutline::pubsub::Message;

use crate::support::*;

on_both_emulators!(the_commands_make_a_round_trip, a_killed_subscriber_loses_no_message);

fn create_command(arguments: &str) -> Command {
    let mut command =
        Command::new(std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples/pubsub"));
    command.args(arguments.split_whitespace()).env_clear().env("NO_GCE_CHECK", "true");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts the example on the fixture's emulator, with the fixture's project in place of `P`.
fn spawn(fixture: &Fixture, arguments: &str) -> Child {
    let arguments = arguments.replace(" P ", &format!(" {} ", fixture.client.project()));
    create_command(&arguments).env("PUBSUB_EMULATOR_HOST", &fixture.host).spawn().unwrap()
}

fn run(fixture: &Fixture, arguments: &str, input: &[u8]) -> Output {
    let mut child = spawn(fixture, arguments);
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

fn parse_output(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn get_error_text(output: Output) -> String {
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && output.stdout.is_empty() && text.lines().count() == 1, "{text}");
    text
}

fn the_commands_make_a_round_trip(fixture: Fixture) {
    assert!(run(&fixture, "create-topic P topic", b"").status.success());
    assert!(run(&fixture, "create-subscription P topic sub", b"").status.success());
    assert!(parse_output(run(&fixture, "publish P topic", "\u{feff}one\r\n\r\n\"twö\"\nlast".as_bytes())).is_empty());
    fixture.publish([Message::default().with_attribute("k", "v")]);
    let mut lines = parse_output(run(&fixture, "subscribe P sub --max 1", b""));
    assert_eq!(lines.len(), 1);
    lines.extend(parse_output(run(&fixture, "subscribe P sub --max 3", b"")));
    lines.sort_by_key(|line| line["data"].to_string());
    let line = |data| json!({ "data": data, "attributes": {} });
    assert_eq!(lines, [json!({ "data": "", "attributes": { "k": "v" } }), line("\"twö\""), line("last"), line("one")]);

    assert!(get_error_text(run(&fixture, "create-topic P topic", b"")).contains("ALREADY_EXISTS"));
    assert!(get_error_text(run(&fixture, "publish P absent", b"x\n")).contains("NOT_FOUND"));
    assert!(get_error_text(run(&fixture, "subscribe P absent", b"")).contains("NOT_FOUND"));
}

fn a_killed_subscriber_loses_no_message(fixture: Fixture) {
    let fixture = fixture.set_up(Default::default());
    fixture.publish(format_numbers(0..6_000));
    let data = |line: std::io::Result<String>| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["data"].as_str().unwrap().to_owned()
    };

    // The first subscriber's output is not read past one line, so it blocks while it holds leases.
    let mut killed = spawn(&fixture, "subscribe P sub");
    let mut killed_lines = BufReader::new(killed.stdout.take().unwrap()).lines().map(data);
    let seen = Arc::new(Mutex::new(BTreeSet::from_iter(killed_lines.next())));
    if let Some(emulator) = &fixture.embedded {
        wait_until("it to hold messages", || emulator.leased("sub") > 500);
    }
    let mut remaining = spawn(&fixture, "subscribe P sub");
    let (lines, shared) = (BufReader::new(remaining.stdout.take().unwrap()).lines(), seen.clone());
    let reader = std::thread::spawn(move || lines.map(data).for_each(|data| _ = shared.lock().insert(data)));
    wait_until("the second to work", || seen.lock().len() > 1);

    killed.kill().unwrap();
    killed.wait().unwrap();
    seen.lock().extend(killed_lines);
    wait_until("every message", || {
        fixture.embedded.iter().for_each(|emulator| emulator.advance(std::time::Duration::from_millis(50)));
        seen.lock().len() == 6_000
    });
    remaining.kill().unwrap();
    remaining.wait().unwrap();
    reader.join().unwrap();
    assert!(seen.lock().iter().eq(&format_numbers(0..6_000)));
}

#[test]
fn with_no_arguments_it_makes_a_round_trip_by_itself() {
    let lines = parse_output(create_command("").output().unwrap());
    assert_eq!(lines.iter().map(|line| &line["data"]).collect::<Vec<_>>(), ["hello", "from", "spoutline"]);
}

#[test]
fn the_emulator_helpers_refuse_to_work_without_an_emulator() {
    for arguments in ["create-topic test topic", "create-subscription test topic sub"] {
        assert!(
            get_error_text(create_command(arguments).output().unwrap()).contains("PUBSUB_EMULATOR_HOST is not set")
        );
    }
    assert!(get_error_text(create_command("publish test topic").output().unwrap()).contains("no credentials found"));
}

#[test]
fn an_emulator_that_never_answers_is_an_error() {
    // A server of our own that does not speak HTTP, so that the port is nobody else's.
    let mock = crate::mock::Mock::start(|_, _| (7, String::new()));
    let output =
        create_command("subscribe test sub").env("PUBSUB_EMULATOR_HOST", mock.address.to_string()).output().unwrap();
    assert!(get_error_text(output).contains(&format!("cannot reach {}", mock.address)));
}

#[test]
fn a_line_without_end_is_refused_before_it_is_all_read() {
    let fixture = Fixture::new();
    let mut child = spawn(&fixture, "publish P topic");
    let written = child.stdin.take().unwrap().write_all(&[b"fine\n", &vec![b'x'; 20 << 20][..]].concat());
    let text = get_error_text(child.wait_with_output().unwrap());
    assert!(written.is_err() && text.contains("line 2:") && text.contains("1 published"), "{text}");
}

#[test]
fn data_that_is_not_text_is_printed_without_loss() {
    let fixture = Fixture::new();
    parse_output(run(&fixture, "publish P topic", b"caf\xe9\n"));
    assert_eq!(
        parse_output(run(&fixture, "subscribe P sub --max 1", b"")),
        [json!({ "data": "caf\u{fffd}", "attributes": {}, "data_base64": "Y2Fm6Q==" })]
    );
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_acks_nothing_unprinted() {
    let fixture = Fixture::new();
    let mut child = spawn(&fixture, "subscribe P sub");
    drop(child.stdout.take());
    fixture.publish(format_numbers(0..10));
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
    assert_eq!((fixture.emulator().backlog("sub"), fixture.emulator().leased("sub")), (10, 0));
}

#[cfg(unix)]
#[test]
fn a_signal_drains_both_commands() {
    let fixture = Fixture::new();
    let (mut publisher, subscriber) = (spawn(&fixture, "publish P topic"), spawn(&fixture, "subscribe P sub"));
    let mut input = publisher.stdin.take().unwrap();
    input.write_all(b"x\n").unwrap();
    wait_until("the ack", || !fixture.get_item_counts(spoutline::pubsub::emulator::Rpc::Acknowledge).is_empty());
    for (child, signal, lines) in [(publisher, "-TERM", 0), (subscriber, "-INT", 1)] {
        assert!(Command::new("kill").args([signal, &child.id().to_string()]).status().unwrap().success());
        assert_eq!(parse_output(child.wait_with_output().unwrap()).len(), lines);
    }
}
