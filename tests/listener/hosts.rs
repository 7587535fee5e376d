//! The `Host` check, against DNS rebinding.

use crate::support::*;

/// Posts one item. `PORT` in `head` stands for the bound port.
fn get_status(fixture: &Fixture<u64>, head: &str) -> u16 {
    let port = fixture.listener.local_addr().port();
    let request = format!("POST {}\r\nContent-Length: 1\r\n\r\n1", head.replace("PORT", &port.to_string()));
    let status = crate::client::Client::connect(([127, 0, 0, 1], port).into()).request(request).status;
    assert_eq!(fixture.items.take().len(), usize::from(status == 200), "{head}");
    status
}

#[track_caller]
fn assert_status_of_hosts(fixture: &Fixture<u64>, expected_status: u16, hosts: &[&str]) {
    for host in hosts {
        assert_eq!(get_status(fixture, &format!("/ HTTP/1.1\r\nHost: {host}")), expected_status, "{host}");
    }
}

in_both_modes! {
    fn foreign_host_with_the_bound_port_gets_403(mode) {
        assert_status_of_hosts(
            &mode.start_numbers_job(),
            403,
            &[
                "other.example:PORT",
                "OTHER.Example.:PORT",
                "other.example:0PORT",
                "localhost.other.example:PORT",
                "notlocalhost:PORT",
                "127.0.0.1.other.example:PORT",
                "other.example:PORT\r\nX-Forwarded-Host: localhost",
                "other.example:PORT\r\nOrigin: http://other.example:PORT\r\nSec-Fetch-Site: same-origin",
            ],
        );
    }

    fn local_names_ip_addresses_and_proxied_hosts_pass(mode) {
        assert_status_of_hosts(
            &mode.start_numbers_job(),
            200,
            &[
                "localhost:PORT",
                "LocalHost.:PORT",
                "app.LOCALHOST:PORT",
                "127.0.0.1:PORT",
                "127.0.0.2:PORT",
                "[::1]:PORT",
                "[::ffff:127.0.0.1]:PORT",
                "[::1]",
                "public.example",
                "public.example:443",
                "my_upstream",
                "",
            ],
        );
    }

    fn missing_repeated_or_malformed_host_gets_400(mode) {
        let fixture = mode.start_numbers_job();
        assert_status_of_hosts(
            &fixture,
            400,
            &[
                "localhost\r\nhost: localhost",
                "localhost:PORT\r\nHost: other.example:PORT",
                "other.example:PORTx",
                "localhost, other.example",
                "other.example@a.localhost:PORT",
                "[other.example]:PORT",
                "::1:PORT",
            ],
        );
        assert_eq!(get_status(&fixture, "/ HTTP/1.1"), 400);
        assert_eq!(get_status(&fixture, "/ HTTP/1.0"), 200);
        assert_eq!(get_status(&fixture, "/ HTTP/1.0\r\nHost: other.example:PORT"), 403);
    }

    fn absolute_form_target_is_checked_as_well_as_host(mode) {
        let fixture = mode.start_numbers_job();
        assert_eq!(get_status(&fixture, "http://other.example:PORT/ HTTP/1.1\r\nHost: localhost:PORT"), 403);
        assert_eq!(get_status(&fixture, "http://localhost:PORT/ HTTP/1.1\r\nHost: other.example:PORT"), 403);
        assert_eq!(get_status(&fixture, "http://localhost@other.example:PORT/ HTTP/1.1\r\nHost: localhost"), 403);
        assert_eq!(get_status(&fixture, "http://user:password@localhost:PORT/ HTTP/1.1\r\nHost: localhost"), 200);
        assert_eq!(get_status(&fixture, "http://localhost:PORT?a=b HTTP/1.1\r\nHost: localhost:PORT"), 200);
        assert_eq!(get_status(&fixture, "/?next=http://other.example:PORT/ HTTP/1.1\r\nHost: localhost:PORT"), 200);
    }

    fn allow_hosts_adds_names_and_suffixes(mode) {
        let fixture =
            start_numbers_job(mode.bind().allow_hosts(["Alias.Example.", "*.dev.example"]).allow_hosts(["second:80"]));
        assert_status_of_hosts(&fixture, 200, &["alias.example:PORT", "a.b.DEV.example.:PORT", "second:PORT"]);
        assert_status_of_hosts(&fixture, 403, &["other.example:PORT", "a.alias.example:PORT", "xdev.example:PORT"]);
        assert_status_of_hosts(&start_numbers_job(mode.bind().allow_hosts(["*"])), 200, &["other.example:PORT"]);
    }

    fn wildcard_address_is_checked_only_with_allow_hosts(mode) {
        assert_status_of_hosts(&start_numbers_job(mode.bind_to("0.0.0.0:0")), 200, &["other.example:PORT"]);
        let fixture = start_numbers_job(mode.bind_to("0.0.0.0:0").allow_hosts(["alias.example"]));
        assert_status_of_hosts(&fixture, 403, &["other.example:PORT"]);
        assert_status_of_hosts(&fixture, 200, &["alias.example:PORT"]);
    }
}
