//! The journal stores only the fields that a route asks for, and a replay gives the same items.

use std::io::{Read, Write};
use std::net::TcpStream;

use spoutline::listener::{HttpListener, Route};
use spoutline::net::{Auth, Request};
use spoutline::{Outcome, Topology, sink};
use tempfile::tempdir;

use crate::client::*;
use crate::support::*;

const TARGET: &str =
    "http://me:sesame@test/?unit=kg&access%5Ftoken=sesame&key=sesame&code=sesame&page_token=7&x_door=sesame";
const HEADERS: &str = "Authorization: Bearer sesame\r\nCOOKIE: id=sesame\r\nX-Session: sesame\r\nX-Door: sesame\r\n\
    Referer: https://a.test/?token=sesame\r\nX-Tenant-Token: ada\r\nIdempotency-Key: sesame\r\n";
const LISTED: &[&str] = &["page_token", "x-tenant-token"];
const LISTED_FIELDS: &str = "127.0.0.1 /?page_token=7 X-Tenant-Token=ada ";

fn describe(request: &Request<'_>) -> String {
    let headers = request.headers().map(|(name, value)| format!("{name}={} ", String::from_utf8_lossy(value)));
    format!("{} {}?{} {}", request.peer().ip(), request.path(), request.raw_query(), String::from_iter(headers))
}

fn decode_by_iterating(request: &Request<'_>, items: &mut Vec<String>) -> Outcome {
    items.push(describe(request));
    Ok(())
}

/// Checks that the route's item is `expected` live, in a replay and redelivered as a dead letter, and that no file has a secret.
#[track_caller]
fn assert_item<T: Send + 'static>(route: fn(&HttpListener) -> Route<T>, show: fn(T) -> String, expected: &str) {
    let directory = tempdir().unwrap();
    for run in ["live", "replay", "redelivery"] {
        let (listener, topology) = (HttpListener::bind("127.0.0.1:0").unwrap(), Topology::new("secrets"));
        let (sender, seen) = crossbeam_channel::unbounded();
        let fail =
            move |item| sender.send(show(item)).map_err(|_| "closed".into()).and(Err(spoutline::permanent("no")));
        topology.spout("in", route(&listener).auth(Auth::bearer("sesame"))).sink("fail", sink::try_for_each(fail));
        if run == "redelivery" {
            assert!(topology.redeliver(spoutline::dead_letter::read(&directory).unwrap()).is_empty());
        }
        let job = topology.start(create_drain_only_config(&directory)).unwrap();
        if run == "live" {
            let mut client = Client::connect(listener.local_addr()).unwrap();
            assert_eq!(client.post_to(TARGET, HEADERS, "1").unwrap(), 200);
        }
        assert_eq!(seen.recv_timeout(TEST_TIMEOUT).unwrap(), expected, "{run}");
        _ = if run == "live" { job.abort() } else { job.drain(TEST_TIMEOUT) };
        assert!(!read_dead_letters(&directory).is_empty() || !read_segments(&directory).is_empty());
        for (path, bytes) in read_files(&directory) {
            assert!(!String::from_utf8_lossy(&bytes).contains("sesame"), "{} has a secret", path.display());
        }
    }
}

#[test]
fn a_route_with_a_built_in_format_stores_no_field() {
    assert_item(|listener| listener.text("/"), |item| item, "1");
}

#[test]
fn a_with_request_route_stores_the_fields_that_it_lists() {
    let route = |listener: &HttpListener| listener.text("/").with_request().journal_fields(LISTED);
    assert_item(route, |item| describe(&item.request.view()), LISTED_FIELDS);
}

#[test]
fn a_custom_decoder_gets_and_stores_the_fields_that_it_reads_except_secret_ones() {
    let route = |listener: &HttpListener| {
        let route = listener.decode("/", |request, items| {
            let fields = (request.query("page_token"), request.header("x-tenant-token"), request.header("x-door"));
            items.push(format!("{fields:?} {}", request.peer().ip()));
            Ok(())
        });
        route.secret("x-door")
    };
    assert_item(route, |item| item, r#"(Some("7"), Some("ada"), None) 127.0.0.1"#);
}

#[test]
fn a_decoder_that_iterates_finds_the_listed_fields() {
    assert_item(
        |listener| listener.decode("/", decode_by_iterating).journal_fields(LISTED),
        |item| item,
        LISTED_FIELDS,
    );
}

#[test]
fn a_with_request_route_without_a_list_is_refused() {
    let (directory, listener, topology) =
        (tempdir().unwrap(), HttpListener::bind(0).unwrap(), Topology::new("unlisted"));
    topology.spout("in", listener.text("/").with_request().not_secret("page_token")).sink("end", sink::discard());
    let error = topology.start(create_config(&directory)).unwrap_err();
    assert!(error.to_string().contains("`journal_fields(&[..])`"), "{error}");
}

/// The whole reply of a durable `route` to a request with the query `token=ETH`.
fn fetch_reply(route: fn(&HttpListener) -> Route<String>) -> String {
    let (directory, listener, topology) = (tempdir().unwrap(), HttpListener::bind(0).unwrap(), Topology::new("coins"));
    topology.spout("in", route(&listener)).sink("end", sink::discard());
    let _job = topology.start(create_drain_only_config(&directory)).unwrap();
    let (mut socket, mut reply) = (TcpStream::connect(listener.local_addr()).unwrap(), String::new());
    socket.write_all(b"POST /?token=ETH HTTP/1.0\r\nContent-Length: 1\r\n\r\n1").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    assert_eq!(read_segments(&directory), []);
    reply
}

#[test]
fn a_decoder_that_iterates_without_a_list_gives_500_and_stores_nothing() {
    let reply = fetch_reply(|listener| listener.decode("/", decode_by_iterating));
    assert!(
        reply.contains(" 500 ") && reply.contains("`Request::headers`") && reply.contains("journal_fields"),
        "{reply}"
    );
}

#[test]
fn a_decoder_that_needs_a_secret_fails_with_a_message_that_says_why() {
    let reply = fetch_reply(|listener| {
        let route = listener.decode("/", |request, items| {
            items.push(request.query("token").ok_or("no token")?.into_owned());
            Ok(())
        });
        route.secret("token")
    });
    assert!(reply.contains(" 400 ") && reply.contains(r#"not shown ["token"]"#), "{reply}");
}
