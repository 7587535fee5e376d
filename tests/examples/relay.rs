use crate::support::*;

#[test]
fn feed_resumes_after_a_kill_and_after_a_drain() {
    for port_flags in [&["--single-port"][..], &["--sink-port", "0"]] {
        let (directory, mut items) = (tempfile::tempdir().unwrap(), Vec::new());
        let arguments = [port_flags, &["--state-dir", directory.path().to_str().unwrap()]].concat();
        for run in 0..3 {
            let relay = Example::start("relay", &arguments);
            assert_eq!(relay.listener_address == relay.feed_address, port_flags == ["--single-port"]);
            let body = format!("[{},{}]", 2 * run, 2 * run + 1);
            assert_eq!(send_request(relay.listener_address, "POST /", "", &body).unwrap().0, 200);
            // Leave one item unread for the next run.
            let feed = read_feed(relay.feed_address, "/items?from=backlog", &format_resume_header(&items));
            items.extend(feed.take(2 * run + 1 - items.len()));
            if run == 1 {
                relay.terminate();
            }
        }
        assert_eq!(items.iter().map(|item| &item.data).collect::<Vec<_>>(), ["0", "1", "2", "3", "4"]);
    }
}

#[test]
fn health_needs_no_token_and_a_trailing_comma_is_named() {
    let relay = Example::start("relay", &["--sink-port", "0", "--token", "sesame"]);
    let send = |request, headers, body| send_request(relay.listener_address, request, headers, body).unwrap();
    assert_eq!([send("GET /healthz", "", "").0, send("HEAD /healthz", "", "").0], [200, 200]);
    assert_eq!(send("POST /", "", "1").0, 401);
    let (status, message) = send("POST /", "Authorization: Bearer sesame\r\n", r#"{"a":1,}"#);
    assert!(status == 400 && message.contains("trailing comma"), "{status} {message}");
}
