//! A Rust bolt in a Java topology, over Storm's stock JSON protocol.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spoutline::cluster::{JavaTopology, shell_bolt};
use spoutline::{Outcome, sink};

use crate::process::{Process, run_if_child};

#[derive(Clone, Deserialize)]
struct Line {
    text: String,
}

#[derive(Serialize)]
struct Word {
    length: usize,
    word: String,
}

fn start_bolt(build: impl FnOnce(&JavaTopology) -> Outcome) -> Process {
    run_if_child(|| shell_bolt(build));
    let context = json!({
        "taskid": 3,
        "componentid": "split",
        "task->component": { "1": "lines", "2": "split", "3": "split", "4": "__acker" },
        "source->stream->fields": { "lines": { "default": ["number", "text"], "orders": ["order"] } },
        "stream->outputfields": { "default": ["word", "length"] },
    });
    Process::start(tempfile::tempdir().unwrap().path(), &json!({ "greeting": "hello" }), &context)
}

fn send(bolt: &mut Process, id: &str, stream: &str, tuple: Value) {
    let from = if stream == "__tick" { "__system" } else { "lines" };
    bolt.send(&json!({ "id": id, "comp": from, "stream": stream, "task": 1, "tuple": tuple }), &[]);
}

fn receive_response(bolt: &Process) -> Value {
    bolt.receive_command(&["emit", "ack", "fail", "metrics"])
}

fn expected_emit(anchor: &str, word: &str) -> Value {
    json!({ "command": "emit", "stream": "default", "tuple": [word, word.len()], "anchors": [anchor], "need_task_ids": false })
}

fn word(word: &str) -> Word {
    Word { length: word.len(), word: word.into() }
}

fn split(java: &JavaTopology) -> Outcome {
    let words = java.input().flat_map(|Line { text }| text.split(' ').map(word).collect::<Vec<_>>());
    java.output("default", words);
    Ok(())
}

#[test]
fn fields_match_by_name_and_emits_are_anchored_before_the_ack() {
    let mut bolt = start_bolt(split);
    (0..200).for_each(|n| send(&mut bolt, &format!("-{n}"), "default", json!([n, format!("wörd {n}")])));
    let messages: Vec<_> = (0..600).map(|_| receive_response(&bolt)).collect();
    for n in 0..200 {
        let id = format!("-{n}");
        let related: Vec<_> =
            messages.iter().filter(|message| message["id"] == id || message["anchors"][0] == id).cloned().collect();
        assert_eq!(
            related,
            [expected_emit(&id, "wörd"), expected_emit(&id, &n.to_string()), json!({ "command": "ack", "id": id })]
        );
    }
    bolt.close_input();
    assert_eq!(bolt.exit_code(), Some(0));
}

#[test]
fn mistyped_tuple_fails_with_the_reason_and_the_bolt_continues() {
    let mut bolt = start_bolt(split);
    send(&mut bolt, "bad", "default", json!([1, 2]));
    let messages = [(); 2].map(|()| bolt.receive_command(&["fail", "error"]).to_string()).concat();
    assert!(messages.contains(r#""id":"bad""#) && messages.contains("expected a string"), "{messages}");
    send(&mut bolt, "tick", "__tick", json!([1]));
    assert_eq!(receive_response(&bolt), json!({ "command": "ack", "id": "tick" }));
    send(&mut bolt, "good", "default", json!([1, "fine"]));
    assert_eq!(receive_response(&bolt), expected_emit("good", "fine"));
}

#[test]
fn output_must_have_exactly_the_declared_fields() {
    let mut bolt = start_bolt(|java| {
        java.output("default", java.input().map(|Line { text }| serde_json::from_str::<Value>(&text).unwrap()));
        Ok(())
    });
    for output in [r#"{"word":"a"}"#, r#"{"word":"a","length":1,"more":2}"#, "7"] {
        send(&mut bolt, "id", "default", json!([1, output]));
        assert_eq!(receive_response(&bolt), json!({ "command": "fail", "id": "id" }));
    }
}

#[test]
fn streams_and_ticks_have_separate_inputs() {
    let mut bolt = start_bolt(|java| {
        let greeting = java.conf("greeting").and_then(Value::as_str).ok_or("no greeting")?.to_owned();
        let orders = java.input_from("lines", "orders").map(|order: Value| word(&order["order"].to_string()));
        java.output("default", java.ticks().map(move |()| word(&greeting)).merge(orders));
        java.input().sink("refuse", sink::try_for_each(|_: Line| Err("rejected")));
        Ok(())
    });
    send(&mut bolt, "1", "__tick", json!([1]));
    assert_eq!(
        [receive_response(&bolt), receive_response(&bolt)],
        [expected_emit("1", "hello"), json!({ "command": "ack", "id": "1" })]
    );
    send(&mut bolt, "2", "orders", json!([u64::MAX]));
    assert_eq!(
        [receive_response(&bolt), receive_response(&bolt)],
        [expected_emit("2", &u64::MAX.to_string()), json!({ "command": "ack", "id": "2" })]
    );
    send(&mut bolt, "3", "default", json!([1, "text"]));
    assert_eq!(receive_response(&bolt), json!({ "command": "fail", "id": "3" }));
}

#[test]
fn undeclared_output_stream_is_rejected() {
    let mut bolt = start_bolt(|java| {
        java.output("words", java.input::<Value>());
        Ok(())
    });
    assert_eq!(bolt.receive_command(&["error"])["msg"], "the Java topology declares no stream `words` for this bolt");
    assert_eq!(bolt.exit_code(), Some(1));
}

#[test]
fn nan_in_input_is_read_as_null() {
    let mut bolt = start_bolt(|java| {
        java.output("default", java.input().map(|tuple: Value| word(&tuple.to_string())));
        Ok(())
    });
    let tuple = r#"{"id":"1","comp":"lines","stream":"default","tuple":[[NaN,NaN],"\"NaN\\"]}"#;
    bolt.send_raw(format!("{tuple}\nend\n").as_bytes());
    let expected = json!({ "number": [null, null], "text": "\"NaN\\" }).to_string();
    assert_eq!(bolt.receive_command(&["emit", "error"]), expected_emit("1", &expected));
}

#[test]
fn number_that_java_cannot_represent_fails_its_tuple() {
    #[derive(Serialize)]
    struct Numbers {
        word: Vec<u64>,
        length: Vec<Option<f64>>,
    }
    let mut bolt = start_bolt(|java| {
        let numbers = |Line { text }| match text.parse() {
            Ok(integer) => Numbers { word: vec![integer], length: vec![None] },
            Err(_) => Numbers { word: vec![], length: vec![text.parse().ok()] },
        };
        java.output("default", java.input().map(numbers));
        Ok(())
    });
    for (text, reason) in [("9223372036854775808", "does not fit Java's `Long`"), ("-inf", "cannot be sent to Java")] {
        send(&mut bolt, "bad", "default", json!([1, text]));
        let messages = [(); 2].map(|()| bolt.receive_command(&["emit", "fail", "error"]).to_string()).concat();
        assert!(messages.contains(r#""id":"bad""#) && messages.contains(reason), "{messages}");
    }
    send(&mut bolt, "good", "default", json!([1, i64::MAX.to_string()]));
    assert_eq!(receive_response(&bolt)["tuple"], json!([[i64::MAX], [null]]));
}

#[test]
fn a_window_holds_its_acks_until_it_closes() {
    let mut bolt = start_bolt(|java| {
        let windows = java.input().key_by(|line: &Line| line.text.clone()).tumbling(Duration::from_millis(300));
        java.output("default", windows.count().map(|count| word(&count.key)));
        Ok(())
    });
    send(&mut bolt, "1", "default", json!([1, "held"]));
    assert_eq!(
        [receive_response(&bolt), receive_response(&bolt)],
        [expected_emit("1", "held"), json!({ "command": "ack", "id": "1" })]
    );
}

#[test]
fn keyed_state_is_rejected_unless_its_loss_is_accepted() {
    let mut bolt = start_bolt(|java| {
        let lines = java.input().key_by(|line: &Line| line.text.clone()).dedup(Duration::MAX);
        java.output("default", lines.map(|line| word(&line.text)));
        Ok(())
    });
    assert!(bolt.receive_command(&["error"])["msg"].as_str().unwrap().contains("accept_state_loss"));
    assert_eq!(bolt.exit_code(), Some(1));
}
