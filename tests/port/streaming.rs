//! Streaming routes.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use spoutline::listener::{HttpListener, Limits, ReplyWhen};
use spoutline::net::{Auth, Denied, Principal};

use crate::client::{Client, build_post};
use crate::support::*;

/// Sends the head that `curl -T -` sends.
fn begin_upload(listener: &HttpListener) -> Client {
    let mut client = connect(listener);
    let head = "PUT / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n";
    client.request(head).assert_status(100);
    client
}

fn encode_chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

#[track_caller]
fn read_result(client: &mut Client, status: u16) -> Value {
    serde_json::from_str(&client.read_response().assert_status(status).body).unwrap()
}

#[test]
fn lines_are_admitted_as_they_arrive_and_the_connection_is_reusable() {
    for (is_inline, is_durable) in [(false, false), (true, false), (false, true)] {
        let (listener, directory) = (bind().inline(is_inline), tempfile::tempdir().unwrap());
        let config = if is_durable { create_config().state_dir(directory.path()) } else { create_config() };
        let (_job, items) = try_start_collector(vec![listener.json("/").streaming()], config).unwrap();
        let mut client = begin_upload(&listener);
        for (text, expected) in [("\"a\"\n\"b", "a"), ("\"\r\n\n", "b")] {
            client.send(encode_chunk(text));
            assert_eq!(items.recv_timeout(TEST_TIMEOUT).unwrap(), expected);
        }
        client.send(encode_chunk("\"c\"")).send("0\r\n\r\n").send(build_post("/", &[], ""));
        assert_eq!(read_result(&mut client, 200), json!({ "accepted": 4 }));
        assert_eq!(items.recv_timeout(TEST_TIMEOUT).unwrap(), "c");
        assert_eq!(read_result(&mut client, 200), json!({ "accepted": 0 }));
    }
}

#[test]
fn curl_uploads_its_standard_input_line_by_line() {
    let listener = bind();
    let (_job, items) = start_collector(listener.json("/lines").streaming());
    let mut command = Command::new("curl");
    command.args(["--silent", "--noproxy", "*", "-T", "-", &listener.url("/lines")]);
    let mut curl = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    for text in ["a", "b"] {
        writeln!(curl.stdin.as_ref().unwrap(), "{text:?}").unwrap();
        assert_eq!(items.recv_timeout(TEST_TIMEOUT).unwrap(), text);
    }
    drop(curl.stdin.take());
    assert_eq!(curl.wait_with_output().unwrap().stdout, b"{\"accepted\":2}\n");
}

#[test]
fn accepted_lines_are_exactly_those_before_the_first_bad_one_however_the_body_is_cut() {
    let listener = bind().limits(Limits { body_bytes: 200, body_items: 12, ..create_limits() });
    let (_job, items) = start_collector(listener.json("/").streaming());
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let create_line = |index| if random.u8(..5) == 0 { String::new() } else { format!("\"{index}\"") };
        let mut lines: Vec<_> = (0..60).map(create_line).collect();
        let accepted_count = random.usize(..80).min(lines.len());
        let (bad_line, mut status) = if random.bool() { ("{]".into(), 400) } else { ("1".repeat(201), 413) };
        match lines.get_mut(accepted_count) {
            Some(line) => *line = bad_line,
            None => status = 200,
        }
        let (body, mut client) = (lines.join("\n") + "\n", connect(&listener));
        if random.bool() {
            client.send(build_post("/", &[], &body));
        } else {
            client = begin_upload(&listener);
            for chunk in body.as_bytes().chunks(random.usize(1..300)) {
                client.send(encode_chunk(str::from_utf8(chunk).unwrap()));
            }
            client.send("0\r\n\r\n");
        }
        let result = read_result(&mut client, status);
        assert_eq!(result["accepted"], accepted_count, "seed {seed}: {result}");
        if status != 200 {
            assert_eq!(result["line"], accepted_count + 1);
            let message = result["message"].as_str().unwrap();
            assert!(message.starts_with(&format!("line {}", accepted_count + 1)), "{message}");
            assert_eq!(message.matches("line ").count(), 1 + usize::from(status == 413), "{message}");
        }
        let expected = lines[..accepted_count].iter().map(|line| line.trim_matches('"')).filter(|it| !it.is_empty());
        assert_eq!(items.take(), Vec::from_iter(expected), "seed {seed}");
    }
}

#[test]
fn backpressure_outlasts_the_admission_timeout_in_bounded_memory() {
    let listener = bind().limits(Limits { admission_time: Duration::from_millis(50), ..Limits::default() });
    let bolt = OutageBolt::default();
    let (_job, items) = bolt.start_job(listener.lines("/").streaming().capacity(1).reply_when(ReplyWhen::Queued));
    bolt.set_blocked(true);
    let (mut client, line_count) = (begin_upload(&listener), 40_000);
    let sender = std::thread::spawn(move || {
        let body: String = (0..line_count).map(|index| format!("{index:099}\n")).collect();
        client.socket().write_all((encode_chunk(&body) + "0\r\n\r\n").as_bytes()).unwrap();
        read_result(&mut client, 202)
    });
    // Readiness fails once a piece has timed out.
    wait_for(|| request(&listener, "GET /readyz").status == 503);
    assert!(listener.stats().buffered_bytes < 1 << 20);
    bolt.set_blocked(false);
    assert_eq!(sender.join().unwrap(), json!({ "accepted": line_count }));
    assert!((0..line_count).all(|index| items.recv_timeout(TEST_TIMEOUT).unwrap().parse() == Ok(index)));
}

#[test]
fn idle_timeout_drain_and_disconnect_report_the_accepted_lines() {
    for status in [408, 503, 400] {
        let idle_time = if status == 408 { Duration::from_millis(500) } else { TEST_TIMEOUT };
        let listener = bind().limits(Limits { idle_time, ..create_limits() });
        let (job, items) = start_collector(listener.lines("/").streaming());
        let mut client = connect(&listener);
        client.send("PUT / HTTP/1.1\r\nHost: test\r\nContent-Length: 1000000000000\r\n\r\na\npartial");
        assert_eq!(items.recv_timeout(TEST_TIMEOUT).unwrap(), "a");
        match status {
            503 => job.handle().drain(TEST_TIMEOUT),
            400 => client.socket().shutdown(std::net::Shutdown::Write).unwrap(),
            _ => {}
        }
        let result = read_result(&mut client, status);
        assert_eq!((&result["accepted"], &result["line"]), (&json!(1), &json!(2)), "{result}");
        assert!(items.take().is_empty());
    }
}

#[test]
fn failure_in_the_job_reports_the_unconfirmed_lines() {
    let listener = bind();
    let (_job, items) = OutageBolt::default().start_job(listener.lines("/").streaming());
    let mut client = begin_upload(&listener);
    client.send(encode_chunk("a\n"));
    assert_eq!(items.recv_timeout(TEST_TIMEOUT).unwrap(), "a");
    let result = read_result(client.send(encode_chunk("fail\nb\n")), 500);
    assert_eq!([&result["accepted"], &result["line"], &result["unconfirmed"]], [1, 2, 2], "{result}");
}

#[test]
fn expiry_of_the_credential_ends_an_idle_stream() {
    let identify = |_: &spoutline::net::Request<'_>| {
        Ok(Principal::new("sender").with_expiry(SystemTime::now() + Duration::from_millis(300)))
    };
    let listener = bind().auth(Auth::identify(identify));
    let (_job, _items) = start_collector(listener.lines("/").streaming());
    let result = read_result(&mut begin_upload(&listener), 401);
    assert_eq!(result["message"], "line 1: the credential has expired");
}

#[test]
fn features_that_need_a_whole_body_are_refused() {
    let listener = bind();
    let signed = listener.lines("/signed").streaming().auth(Auth::hmac_sha256("X-Signature", "secret"));
    let (_job, items) = try_start_collector(vec![listener.lines("/").streaming(), signed], create_config()).unwrap();
    for (path, header, status, expected) in [
        ("/", "Idempotency-Key: a", 400, "takes no Idempotency-Key"),
        ("/", "Content-Encoding: gzip", 415, "takes no Content-Encoding"),
        ("/", "Content-Type: text/plain; charset=UTF-16LE", 415, "takes no UTF-16"),
        ("/signed", &format!("X-Signature: {}", "0".repeat(64)), 401, "before its body"),
    ] {
        let response = connect(&listener).request(build_post(path, &[header], "a\n"));
        response.assert_status(status).assert_body_contains(expected);
    }
    for body in [b"\xFE\xFF\0a\0\n\0b\0\n", b"\xFF\xFEa\0\n\0b\0\n\0"] {
        connect(&listener).request(build_post("/", &[], body)).assert_status(415).assert_body_contains("no UTF-16");
    }
    assert!(items.take().is_empty());
    let error = try_start_collector(vec![bind().text("/").streaming()], create_config()).unwrap_err().to_string();
    assert!(error.contains("needs a `json` or `lines` route"), "{error}");
}

#[test]
fn validation_error_names_its_line() {
    let listener = bind();
    let route = listener.lines("/").streaming().validate(|_, line| match line.as_str() {
        "bad" => Err(Denied::forbidden("not permitted")),
        _ => Ok(()),
    });
    let (_job, items) = start_collector(route);
    let result = read_result(connect(&listener).send(build_post("/", &[], "a\nb\nc\nbad\nd\n")), 403);
    assert_eq!([&result["accepted"], &result["line"]], [3, 4], "{result}");
    assert_eq!(items.take(), ["a", "b", "c"]);
}
