//! zstd bodies, and the messages for malformed JSON.

use std::io::Write;

use serde_json::value::RawValue;
use spoutline::listener::Limits;

use crate::setup::post;
use crate::support::{Fixture, Mode, create_limits, start_job};

const ZSTD: &[&str] = &["Content-Encoding: zstd"];

/// Compresses `bytes` as a frame that does not state its size.
fn compress_stream(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn start_bytes_job(limits: Limits) -> Fixture<Vec<u8>> {
    start_job(Mode::Workers.bind().limits(limits), |listener| listener.bytes("/"))
}

#[test]
fn zstd_body_can_have_several_frames_and_any_window_size() {
    let fixture = start_bytes_job(Limits { body_bytes: 300_000, ..create_limits() });
    let skippable_frame = b"\x50\x2a\x4d\x18\x02\0\0\0ab";
    // A frame that asks for a window of 1 GiB, and has one raw block.
    let large_window_frame = b"\x28\xb5\x2f\xfd\x00\xa0\x19\0\0end";
    let mut random = fastrand::Rng::with_seed(1);
    for size in [0, 1, 8192, 150_000, 300_000 - 8] {
        let bytes = Vec::from_iter((0..size).map(|index| if index % 64 == 0 { random.u8(..) } else { 0 }));
        let first_frame = zstd::bulk::compress(b"start", 1).unwrap();
        let body = [&first_frame[..], skippable_frame, &compress_stream(&bytes), large_window_frame].concat();
        post(&fixture.listener, "/", ZSTD, body).assert_status(200);
        post(&fixture.listener, "/", ZSTD, compress_stream(&bytes)).assert_status(200);
        assert!(fixture.items.take() == [[b"start", &bytes[..], b"end"].concat(), bytes], "size {size}");
    }
}

#[test]
fn invalid_or_oversized_zstd_body_is_rejected() {
    let fixture = start_bytes_job(Limits { body_bytes: 100_000, ..create_limits() });
    let (frame, oversized) = (compress_stream(b"some text"), vec![0; 100_001]);
    for body in [&frame[..frame.len() - 6], b"not compressed at all", &[&frame[..], b"x"].concat()] {
        post(&fixture.listener, "/", ZSTD, body).assert_status(400).assert_body_contains("not valid zstd");
    }
    for body in [compress_stream(&oversized), zstd::bulk::compress(&oversized, 1).unwrap()] {
        post(&fixture.listener, "/", ZSTD, body).assert_status(413).assert_body_contains("expands past");
    }
    let fixture = start_bytes_job(Limits { buffered_bytes: 4 << 20, ..create_limits() });
    let body = compress_stream(&vec![0; 8 << 20]);
    post(&fixture.listener, "/", ZSTD, body).assert_status(413).assert_body_contains("buffered_bytes");
}

#[test]
fn syntax_error_has_the_same_message_for_raw_and_typed_items() {
    let raw = start_job(Mode::Inline.bind(), |listener| listener.json::<Box<RawValue>>("/").keep_arrays());
    let typed = start_job(Mode::Inline.bind(), |listener| listener.json::<serde_json::Value>("/"));
    for (body, message) in [
        (r#"{"a":1,}"#, "line 1, column 8: trailing comma"),
        ("[1,]", "line 1, column 4: trailing comma"),
        ("{\"a\":[1,\n ]}", "line 2, column 2: trailing comma"),
        ("{},", "line 1, column 3: trailing comma"),
        ("[1],\n", "line 1, column 4: trailing comma"),
        (r#"{"a":nil}"#, "expected value, but found `nil}`"),
        (r#"{"a":-Infinity}"#, "invalid number at `-Infinity}`"),
        (r#"{"a":007}"#, "invalid number at `007}`"),
        (r#"{"a":1 /* b */}"#, "expected `,` or `}`, but found `/* b */}`"),
        (r#"{"a"=1}"#, "expected `:`, but found `=1}`"),
    ] {
        raw.post(body).assert_status(400).assert_body_contains(message);
        typed.post(body).assert_status(400).assert_body_contains(message);
    }
}

#[test]
fn type_mismatch_is_not_reported_as_a_syntax_error() {
    let fixture = start_job(Mode::Inline.bind(), |listener| listener.json::<(Result<u8, u8>,)>("/").keep_arrays());
    fixture.post(r#"[{"Ok":1},2]"#).assert_status(400).assert_body_contains("more elements");
    fixture.post("[7]").assert_status(400).assert_body_contains("type");
    fixture.post(r#"[{"Ok":1,"Err":2}]"#).assert_status(400).assert_body_contains("type");
}
