//! Property tests: the items of a request do not depend on its formatting, framing or packet boundaries.

use std::io::Read;
use std::net::Shutdown;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use crate::client::build_post;
use crate::support::*;

fn create_runner(cases: u32) -> TestRunner {
    TestRunner::new(Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })
}

fn generate_value() -> impl Strategy<Value = Value> {
    let text = || r#"[a-c\[\]{}",\\\n é😀]{0,8}"#;
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e9..1e9).prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            btree_map(text(), inner, 0..3).prop_map(Value::from_iter)
        ]
    })
}

/// Generates a request, and the items that it contains.
fn generate_request() -> impl Strategy<Value = (Vec<u8>, Vec<Value>)> {
    (vec(generate_value(), 1..5), any::<[bool; 6]>(), 1..40usize).prop_map(|(items, choices, chunk)| {
        let [array, pretty, crlf, has_bom, gzipped, chunked] = choices;
        let write = |value: &Value| if pretty { format!("{value:#}") } else { value.to_string() };
        let mut text = match &items[..] {
            _ if array || matches!(items[..], [Value::Array(_)]) => write(&items.clone().into()),
            lines => lines.iter().map(write).collect::<Vec<_>>().join("\n\n"),
        };
        text = text.replace('\n', if crlf { "\r\n" } else { "\n" });
        text.insert_str(0, if has_bom { "\u{feff}" } else { "" });
        let (coding, body) = if gzipped { ("Content-Encoding: gzip", gzip(text)) } else { ("X: y", text.into()) };
        if !chunked {
            return (build_post("/", &[coding], body), items);
        }
        let mut bytes =
            format!("PUT / HTTP/1.1\r\nHost: test\r\n{coding}\r\nTransfer-Encoding: Chunked\r\n\r\n").into_bytes();
        for piece in body.chunks(chunk) {
            bytes.extend([format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat());
        }
        bytes.extend(b"0\r\nTrailer: yes\r\n\r\n");
        (bytes, items)
    })
}

in_both_modes! {
    fn any_pipeline_in_any_packets_gives_its_items_in_order(mode) {
        let fixture = start_job(mode.bind().workers(2), |listener| listener.json::<Value>("/"));
        let outcome = create_runner(150).run(&(vec(generate_request(), 1..5), 1..200usize), |(requests, packet)| {
            let (bytes, items): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
            let mut client = fixture.connect();
            for packet in bytes.concat().chunks(packet) {
                client.send(packet);
                std::thread::yield_now();
            }
            bytes.iter().for_each(|_| drop(client.read_response().assert_status(200)));
            prop_assert_eq!(fixture.items.take(), items.concat());
            Ok(())
        });
        outcome.unwrap();
    }

    fn corrupted_request_gets_a_reply_and_admits_items_only_with_200(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<Value>("/"));
        let mutations = vec((any::<prop::sample::Index>(), any::<u8>()), 1..4);
        let outcome = create_runner(300).run(&(generate_request(), mutations), |((mut bytes, _), mutations)| {
            mutations.iter().for_each(|(index, byte)| *index.get_mut(&mut bytes) = *byte);
            let (mut client, mut replies) = (fixture.connect(), String::new());
            client.send(&bytes).socket().shutdown(Shutdown::Write).unwrap();
            client.0.read_to_string(&mut replies).unwrap();
            prop_assert!(replies.starts_with("HTTP/1.1 ") && !replies.starts_with("HTTP/1.1 500"), "{}", replies);
            prop_assert!(fixture.items.take().is_empty() || replies.starts_with("HTTP/1.1 200"));
            Ok(())
        });
        outcome.unwrap();
        wait_for(|| fixture.listener.stats().buffered_bytes == 0);
    }
}
