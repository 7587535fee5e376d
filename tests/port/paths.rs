//! Path parameters of routes, pages and feeds.

use spoutline::HttpSink;
use spoutline::listener::{HttpListener, Route};
use spoutline::net::{Auth, Denied, Response};

use crate::support::*;

/// Creates a route whose one item for each request is `path` and the request's `tenant` parameter.
fn create_echo_route(listener: &HttpListener, path: &'static str) -> Route<String> {
    listener.decode(path, move |request, items| {
        items.push(format!("{path} {}", request.param("tenant").unwrap_or_default()));
        Ok(())
    })
}

#[test]
fn literal_wins_and_parameters_reach_decoders_and_hooks() {
    for is_inline in [false, true] {
        let check_tenant = Auth::custom(|request| match request.param("tenant").as_deref() {
            Some("closed") => Err(Denied::forbidden("closed")),
            _ => Ok(()),
        });
        let listener = bind().inline(is_inline).auth(check_tenant);
        let routes = ["/{tenant}/events", "/usage/{tenant}", "/usage/total"].map(|it| create_echo_route(&listener, it));
        let (_job, items) = try_start_collector(routes.into(), create_config()).unwrap();
        let mut client = connect(&listener);
        for (target, expected) in [
            ("/usage/acme?x=1", "/usage/{tenant} acme"),
            ("/usage/a%2Fb%20c/", "/usage/{tenant} a/b c"),
            ("/usage/total", "/usage/total "),
            ("/usage/events", "/usage/{tenant} events"),
            ("/acme/events", "/{tenant}/events acme"),
            ("http://test/%75sage/%7Btenant%7D", "/usage/{tenant} {tenant}"),
        ] {
            client.post(target, "").assert_status(200);
            assert_eq!(items.take(), [expected]);
        }
        client.post("/usage/closed", "").assert_status(403);
        for target in ["/usage", "/usage//", "//events", "/usage/a/b", "/usage/%FF"] {
            client.post(target, "").assert_status(404);
        }
    }
}

#[test]
fn pages_and_feeds_have_parameters_on_shared_and_separate_ports() {
    for is_attached in [true, false] {
        let listener = bind();
        let feeds = if is_attached { HttpSink::attach(&listener) } else { HttpSink::bind(0).unwrap() };
        feeds.page_with("/{name}", |request| Response::text(request.param("name").unwrap()));
        feeds.page("/feed/help", Response::text("help"));
        let feed = feeds.display("/feed/{topic}").topic(|item: &String| item[..1].to_owned());
        let _job = try_start_relay(listener.lines("/"), feed).unwrap();
        let connect_feeds = || crate::client::Client::connect(feeds.local_addr());
        for (path, body) in [("/caf%C3%A9", "café"), ("/feed/help", "help"), ("/livez", "ok\n")] {
            assert_eq!(connect_feeds().request(build_request(&format!("GET {path}"))).body, body);
        }
        let mut client = subscribe(connect_feeds(), "/feed/b?from=backlog");
        connect(&listener).post("/", "a1\nb1\na2\nb2").assert_status(200);
        assert_eq!([read_event(&mut client), read_event(&mut client)], ["b1", "b2"]);
    }
}

#[test]
fn malformed_and_conflicting_paths_fail_the_start() {
    for (paths, expected) in [
        (&["/a/{x}", "/a/{y}/"][..], "two routes have the path"),
        (&["/a/{x"], "malformed segment \"{x\""),
        (&["/a/{}"], "malformed segment"),
        (&["/a/v{x}"], "malformed segment"),
        (&["/{x}/{x}"], "the parameter {x} twice"),
    ] {
        let listener = bind().inline(true);
        let routes = paths.iter().map(|path| listener.lines(path)).collect();
        let error = try_start_collector(routes, create_config()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    for (page_path, feed_path, expected) in [
        ("/{", "/feed", "malformed segment"),
        ("/feed/", "/feed", "both a page and a stream"),
        ("/", "/feed/{tenant}", "a parameter other than {topic}"),
        ("/", "/feed/{topic}", "no topics"),
    ] {
        let listener = bind().inline(true);
        let feeds = HttpSink::attach(&listener);
        feeds.page(page_path, Response::text(""));
        let error = try_start_relay(listener.lines("/"), feeds.display(feed_path)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn content_type_header_replaces_that_of_the_constructor() {
    let listener = bind();
    let response = Response::json(&1).header("content-type", "application/problem+json");
    HttpSink::attach(&listener).page("/problem", response);
    let (_job, _items) = start_collector(listener.lines("/"));
    let response = request(&listener, "GET /problem");
    assert_eq!((response.header("Content-Type"), response.body.as_str()), (Some("application/problem+json"), "1"));
}
