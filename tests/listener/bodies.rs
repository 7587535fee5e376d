//! Request bodies in the formats that real clients send, and how each type of route decodes them.

use std::io::Write;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::client::build_post;
use crate::support::*;

const ANN: &str = r#"{"name":"Zoë","age":23}"#;
const BOB: &str = r#"{"name":"Bob","age":40}"#;

fn list_employees() -> [Employee; 2] {
    [Employee { name: "Zoë".into(), age: 23 }, Employee { name: "Bob".into(), age: 40 }]
}

fn build_nested_json(levels: usize) -> String {
    format!("{}1{}", r#"{"a":"#.repeat(levels), "}".repeat(levels))
}

in_both_modes! {
    fn every_json_layout_gives_the_same_items(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<Employee>("/"));
        let pretty = "{\r\n  \"name\": \"Zo\\u00eb\",\r\n  \"age\": 23\r\n}\r\n{\n\t\"age\": 40, \"name\": \"Bob\"\n}";
        for body in [
            format!("{ANN}\n{BOB}\n"),
            format!("{ANN}\n{BOB}"),
            format!("{ANN}\r\n{BOB}\r\n"),
            format!("\n\n{ANN}\n \n\n{BOB}\n\n"),
            format!("\u{feff}{ANN}\n{BOB}"),
            format!("{ANN}{BOB}"),
            format!("[{ANN},{BOB}]"),
            format!("\u{feff} [\r\n {ANN} ,\r\n {BOB}\r\n]\r\n"),
            pretty.into(),
        ] {
            assert_eq!(fixture.collect_items(build_post("/", &[], &body)), list_employees(), "{body}");
        }
    }

    fn content_types_codings_and_charsets_give_the_same_items(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<Employee>("/"));
        let body = format!("{ANN}\n{BOB}");
        let utf16: Vec<u8> = format!("\u{feff}{body}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
        zlib.write_all(body.as_bytes()).unwrap();
        for (header, body) in [
            ("Content-Type: application/x-www-form-urlencoded", body.clone().into_bytes()),
            ("content-type: application/json; charset=UTF-8", body.clone().into_bytes()),
            ("Content-Type: text/plain;Charset=\"utf8\"", body.clone().into_bytes()),
            ("Content-Type: text/plain; charset=ISO-8859-1", body.chars().map(|c| c as u8).collect()),
            ("Content-Type: application/json", utf16),
            ("Content-Encoding: identity", body.clone().into_bytes()),
            ("Content-Encoding: GZIP", gzip(&body)),
            ("Content-Encoding: gzip", [gzip(ANN), gzip(BOB)].concat()),
            ("Content-Encoding: deflate", zlib.finish().unwrap()),
        ] {
            assert_eq!(fixture.collect_items(build_post("/", &[header], body)), list_employees(), "{header}");
        }
    }

    fn unsupported_type_encoding_or_charset_gets_415(mode) {
        let fixture = mode.start_numbers_job();
        fixture
            .request(build_post("/", &["Content-Type: Multipart/form-data; boundary=x"], "1"))
            .assert_status(415)
            .assert_body_contains("multipart");
        fixture.request(build_post("/", &["Content-Encoding: br"], "1")).assert_status(415).assert_body_contains("br");
        fixture
            .request(build_post("/", &["Content-Encoding: gzip", "Content-Encoding: br"], gzip("1")))
            .assert_status(415);
        fixture
            .request(build_post("/", &["Content-Type: text/plain; charset=klingon"], "1"))
            .assert_status(415)
            .assert_body_contains("klingon");
        assert_eq!(fixture.collect_items(build_post("/", &[], "2")), [2]);
    }

    fn invalid_body_is_rejected_atomically_with_position_and_cause(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<Employee>("/"));
        let mut client = fixture.connect();
        for (body, message) in [
            (format!("{ANN}\n\n{{\"name\":\"x\"}}\n{BOB}"), "line 3, column 12: missing field `age`"),
            (
                format!("{ANN}\r\n{{\"name\":\"x\",\r\n\"age\":\"old\"}}"),
                "line 3, column 11: invalid type: string \"old\"",
            ),
            (format!("[{ANN},\n{BOB},\nnope]"), "line 3, column 2: expected value, but found `nope]`"),
            (format!("[{ANN},\n]"), "line 2, column 1: trailing comma"),
            (format!("[{ANN}\n{BOB}]"), "line 2, column 1: expected `,` or `]`"),
            (format!("[{ANN}"), "line 1, column 25: the body ends inside an array"),
            (format!("[{ANN}]\n[{BOB}]"), "line 2, column 1: more follows the array"),
            (format!("{ANN},\n{BOB}"), "line 1, column 24: a comma after a value"),
            (format!("{ANN}\n{{\"name\":\n"), "line 2, column 9: EOF while parsing"),
            (format!("{ANN}\n// staff\n"), "line 2, column 1: expected value, but found `// staff`"),
            ("{'name':1}".into(), "line 1, column 2: key must be a string, but found `'name':1}`"),
            (" \n".into(), "holds no JSON value"),
            (String::new(), "holds no JSON value"),
        ] {
            client.post("/", body).assert_status(400).assert_body_contains(message);
        }
        client
            .post("/", b"{}\n{\"name\":\"Zo\xeb\"}")
            .assert_status(400)
            .assert_body_contains("line 2, column 12: the body is not valid UTF-8");
        let compressed = gzip(ANN);
        client
            .request(build_post("/", &["Content-Encoding: gzip"], &compressed[..compressed.len() - 4]))
            .assert_status(400)
            .assert_body_contains("not valid gzip");
        client.post("/", BOB).assert_status(200);
        assert_eq!(fixture.items.take(), list_employees()[1..]);
    }

    fn array_is_a_batch_except_with_keep_arrays_or_in_json_lines(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<Value>("/"));
        assert_eq!(
            fixture.collect_items(build_post("/", &[], "[1,[2,3],\"x\",null]")),
            [json!(1), json!([2, 3]), json!("x"), json!(null)]
        );
        assert_eq!(fixture.collect_items(build_post("/", &[], "[1,2]\n[3]\n")), [json!([1, 2]), json!([3])]);
        assert!(fixture.collect_items(build_post("/", &[], "[ ]")).is_empty());
        fixture.post("1 234").assert_status(400).assert_body_contains("same line");
        let fixture = start_job(mode.bind(), |listener| listener.json::<Vec<u8>>("/").keep_arrays());
        assert_eq!(fixture.collect_items(build_post("/", &[], "[1,2]")), [[1, 2]]);
    }

    fn raw_values_pass_unchanged(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<Box<RawValue>>("/"));
        let values = [r#"{"z":1,"a":123456789012345678901234567890}"#, "1.10e400", "{\n  \"b\": \"\\u00e9\"\n}"];
        for body in [values.join("\n"), format!("[ {} ]", values.join(" , "))] {
            let items = fixture.collect_items(build_post("/", &[], body));
            assert_eq!(items.iter().map(|item| item.get()).collect::<Vec<_>>(), values);
        }
    }

    fn nesting_has_the_same_limit_for_typed_and_raw_items(mode) {
        let typed = start_job(mode.bind(), |listener| listener.json::<Value>("/"));
        let raw = start_job(mode.bind(), |listener| listener.json::<Box<RawValue>>("/"));
        for mut client in [typed.connect(), raw.connect()] {
            client.post("/", build_nested_json(127)).assert_status(200);
            client.post("/", format!("[{}]", build_nested_json(127))).assert_status(200);
            client.post("/", json!({ "text": "\\\"[{".repeat(500) }).to_string()).assert_status(200);
            client.post("/", build_nested_json(128)).assert_status(400).assert_body_contains("127 levels");
            client.post("/", build_nested_json(100_000)).assert_status(400).assert_body_contains("127 levels");
            client.post("/", "[".repeat(1_000_000)).assert_status(400);
        }
    }

    fn text_lines_and_bytes_routes_decode_bodies(mode) {
        let text = start_job(mode.bind(), |listener| listener.text("/"));
        assert_eq!(text.collect_items(build_post("/", &[], "\u{feff}one\r\ntwo\n")), ["one\r\ntwo\n"]);
        assert_eq!(text.collect_items(build_post("/", &[], "")), [""]);
        text.post(b"\xff").assert_status(400).assert_body_contains("UTF-8");
        let lines = start_job(mode.bind(), |listener| listener.lines("/"));
        assert_eq!(
            lines.collect_items(build_post("/", &[], "\u{feff}one\r\n\r\n two\n \nthree")),
            ["one", " two", "three"]
        );
        let bytes = start_job(mode.bind(), |listener| listener.bytes("/"));
        let body = b"\xef\xbb\xbf\xff\0\r\n";
        assert_eq!(bytes.collect_items(build_post("/", &["Content-Encoding: gzip"], gzip(body))), [body]);
        bytes.request(build_post("/", &["Content-Type: multipart/form-data"], "")).assert_status(415);
    }

    fn decoder_sees_the_request_and_its_errors_and_panics_admit_nothing(mode) {
        let fixture = start_job(mode.bind(), |listener| {
            listener.decode("/", |request, items: &mut Vec<u64>| {
                let scale: u64 = request.header("x-scale").unwrap_or("1").parse()?;
                for word in str::from_utf8(request.body())?.split(',') {
                    assert_ne!(word, "boom");
                    items.push(scale * word.parse::<u64>()?);
                }
                Ok(())
            })
        });
        fixture.post("1,2,x").assert_status(400).assert_body_contains("invalid digit");
        fixture.post("1,2,boom").assert_status(500);
        assert_eq!(
            fixture.collect_items(build_post("/", &["X-Scale: 10", "Content-Encoding: gzip"], gzip("1,2"))),
            [10, 20]
        );
    }

    fn items_can_carry_their_request(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.json::<u64>("/a b").with_request());
        let mut client = fixture.connect();
        client
            .request(build_post(
                "/a%20b?who=Zo%C3%AB+K&n=1",
                &["X-Tenant:  café ", "X-Forwarded-For: 192.0.2.1"],
                "[1,2]",
            ))
            .assert_status(200);
        let items = fixture.items.take();
        assert_eq!(items.iter().map(|received| received.item).collect::<Vec<_>>(), [1, 2]);
        let request = items[1].request.view();
        assert_eq!((request.method(), &*request.path()), ("POST", "/a b"));
        assert_eq!(request.query("who").unwrap(), "Zoë K");
        assert_eq!(request.header("x-tenant"), Some("café"));
        assert_eq!(request.headers().count(), 4);
        assert_eq!(request.peer(), client.socket().local_addr().unwrap());
        assert_eq!((request.is_secure(), request.client_certificate()), (false, None));
    }
}
