//! A sink that is attached to a listener's port.

use std::io::Read;
use std::time::Duration;

use spoutline::net::{Auth, Denied, Origins, Response};
use spoutline::sink::http::Page;
use spoutline::{HttpSink, Topology, spout};

use crate::client::{build_post, connect_socket};
use crate::support::*;

#[test]
fn routes_pages_and_feeds_share_a_port_and_a_keep_alive_connection() {
    for is_inline in [false, true] {
        let listener = bind().inline(is_inline);
        let feeds = HttpSink::attach(&listener);
        feeds.page("/", Page::html("page"));
        feeds.page("/created", Response::json(&[1]).status(201));
        let _job = try_start_relay(listener.lines("/"), feeds.display("/feed")).unwrap();
        let (mut websocket, _) =
            tungstenite::client(feeds.websocket_url("/feed"), connect_socket(feeds.local_addr())).unwrap();
        let mut client = connect(&listener);
        assert_eq!(client.request(build_request("GET /")).body, "page");
        assert_eq!(client.request(build_request("GET /created")).assert_status(201).body, "[1]");
        for (line, allowed) in [("DELETE /", "GET, HEAD, POST, PUT, OPTIONS"), ("POST /feed", "GET, HEAD, OPTIONS")] {
            assert_eq!(client.request(build_request(line)).assert_status(405).header("allow"), Some(allowed));
        }
        // The stream starts after the reply to the request that is pipelined before it.
        client.send([build_post("/", &[], "first"), b"GET /feed?from=backlog HTTP/1.0\r\n\r\n".into()].concat());
        client.read_response().assert_status(200);
        client.try_read_head().unwrap().assert_status(200);
        assert_eq!(read_event(&mut client), "first");
        assert_eq!(websocket.read().unwrap().to_text().unwrap(), "first");
        wait_for(|| feeds.stats().clients() == 2 && listener.stats().connections == 0);
    }
}

#[test]
fn connection_closes_after_a_feed_refuses_it() {
    let listener = bind();
    let _job = try_start_relay(listener.lines("/"), HttpSink::attach(&listener).display("/feed")).unwrap();
    let mut client = connect(&listener);
    let response = client.request(build_request("GET /feed?from=nowhere")).assert_status(400);
    assert_eq!(response.header("connection"), Some("close"));
    client.assert_closed();
}

#[test]
fn listener_rule_and_origins_apply_and_the_sink_rule_adds_to_them() {
    let listener = bind().auth(Auth::bearer("secret")).origins(Origins::allow(["https://app.test"]).unwrap());
    let require_role = Auth::custom(|request| request.query("role").map(drop).ok_or(Denied::forbidden("no role")));
    let feeds = HttpSink::attach(&listener).auth(require_role);
    feeds.public_page("/", Page::html("login"));
    feeds.page("/private", Page::text("data"));
    let _job = try_start_relay(listener.lines("/"), feeds.display("/feed")).unwrap();
    request(&listener, "GET /").assert_status(200);
    connect(&listener).post("/", "1").assert_status(401);
    connect(&listener).post("/?access_token=secret", "1").assert_status(200);
    for path in ["/private", "/feed"] {
        for (query, origin, status) in [
            ("role=a", "app", 401),
            ("access_token=secret", "app", 403),
            ("access_token=secret&role=a", "other", 403),
            ("access_token=secret&role=a", "app", 200),
        ] {
            let head = format!("GET {path}?{query} HTTP/1.1\r\nHost: test\r\nOrigin: https://{origin}.test\r\n\r\n");
            let response = connect(&listener).send(head).try_read_head().unwrap().assert_status(status);
            assert_eq!(response.header("access-control-allow-origin").is_some(), origin == "app");
        }
    }
}

#[test]
fn port_setting_on_an_attached_sink_fails_the_start() {
    type Configure = fn(HttpSink) -> HttpSink;
    let cases: [(&str, Configure); 3] = [
        ("origins", |sink| sink.origins(Origins::any())),
        ("allow_hosts", |sink| sink.allow_hosts(["app.test"])),
        ("request_timeout", |sink| sink.request_timeout(Duration::MAX)),
    ];
    for (method, configure) in cases {
        let listener = bind();
        let _pages_only = configure(HttpSink::attach(&listener));
        let error = try_start_collector(vec![listener.lines("/")], create_config()).unwrap_err().to_string();
        assert!(error.contains(&format!("`HttpSink::{method}` does not apply")), "{error}");
    }
}

#[test]
fn drain_delivers_the_backlog_and_the_end_notice_and_frees_the_port() {
    let listener = bind();
    let job = try_start_relay(listener.lines("/"), HttpSink::attach(&listener).display("/feed")).unwrap();
    let mut client = subscribe(connect(&listener), "/feed");
    let line = "x".repeat(1000);
    connect(&listener).post("/", format!("{line}\n").repeat(5000)).assert_status(200);
    job.handle().drain(TEST_TIMEOUT);
    let mut stream = String::new();
    client.0.read_to_string(&mut stream).unwrap();
    drop(client);
    assert_eq!(stream.lines().filter(|it| it.strip_prefix("data: ") == Some(&line)).count(), 5000);
    assert!(stream[stream.rfind(&line).unwrap()..].contains("end"));
    job.join().unwrap();
    wait_for(|| std::net::TcpListener::bind(listener.local_addr()).is_ok());
}

#[test]
fn client_in_the_listen_backlog_gets_all_items_of_a_short_job_without_a_route() {
    for _ in 0..10 {
        let (listener, topology) = (bind().inline(true), Topology::new("short"));
        let mut client = connect(&listener);
        client.send("GET /feed HTTP/1.0\r\n\r\n");
        let feed = HttpSink::attach(&listener).display("/feed");
        topology.spout("in", spout::iter(vec!["a".to_owned(), "b".to_owned()])).sink("out", feed);
        let job = topology.start(create_config()).unwrap();
        assert_eq!([read_event(&mut client), read_event(&mut client)], ["a", "b"]);
        drop(client);
        job.join().unwrap();
    }
}

#[test]
fn finished_feed_is_served_until_the_last_route_closes() {
    let (listener, topology) = (bind(), Topology::new("short"));
    // It is never opened, and must not delay the port.
    let _unused = listener.lines("/unused");
    let feed = HttpSink::attach(&listener).display("/feed");
    let (route_job, _items) = start_collector(listener.lines("/"));
    topology.spout("in", spout::iter(vec!["a".to_owned()])).sink("out", feed);
    topology.start(create_config()).unwrap().join().unwrap();
    assert_eq!(read_event(&mut subscribe(connect(&listener), "/feed?from=backlog")), "a");
    request(&listener, "GET /readyz").assert_status(200);
    route_job.drain(TEST_TIMEOUT).unwrap();
}

#[test]
fn feed_keeps_the_port_open_after_the_last_route_closes() {
    let (listener, topology, (input, spout)) = (bind(), Topology::new("feed"), spout::input::<String>(1));
    let route = listener.lines("/");
    topology.spout("in", spout).sink("out", HttpSink::attach(&listener).display("/feed"));
    let _feed_job = topology.start(create_config()).unwrap();
    let mut client = subscribe(connect(&listener), "/feed");
    start_collector(route).0.drain(TEST_TIMEOUT).unwrap();
    connect(&listener).post("/", "1").assert_status(503);
    input.send("a".into()).unwrap();
    assert_eq!(read_event(&mut client), "a");
}

#[cfg(feature = "tls")]
#[test]
fn tls_session_moves_to_the_sink_thread() {
    use spoutline::net::{Tls, rustls};

    let (identity, directory) =
        (rcgen::generate_simple_self_signed(["localhost".into()]).unwrap(), tempfile::tempdir().unwrap());
    let [certificate_path, key_path] = ["cert.pem", "key.pem"].map(|name| directory.path().join(name));
    std::fs::write(&certificate_path, identity.cert.pem()).unwrap();
    std::fs::write(&key_path, identity.signing_key.serialize_pem()).unwrap();
    let listener = bind().tls(Tls::from_pem_files(certificate_path, key_path).unwrap());
    let feeds = HttpSink::attach(&listener);
    assert!(feeds.websocket_url("/feed").starts_with("wss://"));
    let _job = try_start_relay(listener.lines("/").streaming(), feeds.display("/feed")).unwrap();

    let mut roots = rustls::RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let builder = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let session =
        rustls::ClientConnection::new(builder.with_no_client_auth().into(), "localhost".try_into().unwrap()).unwrap();
    let stream = rustls::StreamOwned::new(session, connect_socket(listener.local_addr()));
    let mut client = crate::client::Client(std::io::BufReader::new(stream));
    let line = "x".repeat(100_000);
    client.post("/", format!("{line}\nlast")).assert_status(200);
    let mut client = subscribe(client, "/feed");
    assert_eq!([read_event(&mut client), read_event(&mut client)], [&line, "last"]);
}

#[cfg(feature = "monitor")]
#[test]
fn monitor_is_mounted_under_a_prefix_and_its_metric_families_are_distinct() {
    let listener = bind();
    let job = try_start_relay(listener.lines("/"), HttpSink::attach(&listener).display("/feed")).unwrap();
    let admin = HttpSink::attach(&listener).auth(Auth::bearer("admin"));
    spoutline::monitor::Monitor::mount(&admin, "/monitor", job.handle());
    for path in ["", "/metrics", "/healthz", "/readyz"] {
        request(&listener, &format!("GET /monitor{path}")).assert_status(401);
        request(&listener, &format!("GET /monitor{path}?access_token=admin")).assert_status(200);
    }
    request(&listener, "GET /monitor/livez").assert_status(200);

    // OpenMetrics names a counter's family without `_total`, and reserves these suffixes.
    let metrics = request(&listener, "GET /monitor/metrics?access_token=admin").body;
    let names = metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let mut families = std::collections::BTreeSet::new();
    for name in names {
        let suffixes = ["_total", "_count", "_sum", "_bucket", "_created"];
        let family = suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
        assert!(families.insert(family), "two metrics have the family {family}");
    }
    assert!(families.contains("spoutline_sink_clients") && families.contains("spoutline_sink_clients_accepted"));
}
