//! The `Host` check at a sink. The listener's tests cover the spellings of a name.

use spoutline::sink::http::Page;

use crate::clients::HttpClient;
use crate::fixture::{Fixture, bind};

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                       Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";

/// Returns the statuses of an event stream, a WebSocket and a page, requested as a page on `host` would.
fn get_statuses(fixture: &Fixture, host: &str) -> [u16; 3] {
    [("/items", ""), ("/items", UPGRADE), ("/", "")].map(|(path, headers)| {
        let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nOrigin: http://{host}\r\n{headers}\r\n");
        HttpClient::send_raw(fixture.connect(), &request).status
    })
}

#[test]
fn foreign_host_with_the_bound_port_gets_403_unless_allowed() {
    let fixture: Fixture = Fixture::on(bind().allow_hosts(["alias.example"]), |sink| sink.display("/items"));
    fixture.sink.page("/", Page::text("page"));
    fixture.publish("held").unwrap();
    let port = fixture.sink.local_addr().port();
    assert_eq!(get_statuses(&fixture, &format!("other.example:{port}")), [403; 3]);
    assert_eq!(fixture.open_sse("/items").read_items(1), ["held"]);
    for host in [format!("localhost:{port}"), format!("alias.example:{port}"), "proxy.example".into()] {
        assert_eq!(get_statuses(&fixture, &host), [200, 101, 200], "{host}");
    }
}

#[test]
fn missing_or_repeated_host_gets_400() {
    let fixture = Fixture::new(|items| items);
    for headers in ["", "Host: localhost\r\nHost: localhost\r\n"] {
        assert_eq!(
            HttpClient::send_raw(fixture.connect(), &format!("GET /items HTTP/1.1\r\n{headers}\r\n")).status,
            400
        );
    }
}
