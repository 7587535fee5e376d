//! Each documented limit, just under it and over it.

use std::io::Write;
use std::time::Instant;

use spoutline::listener::Limits;

use crate::client::build_post;
use crate::support::*;

in_both_modes! {
    fn body_limit_applies_to_every_framing_and_encoding(mode) {
        let fixture = start_numbers_job(mode.bind().limits(Limits { body_bytes: 1 << 20, ..create_limits() }));
        let padded = |len: usize| format!("7{}", " ".repeat(len - 1));
        let chunked = |len: usize| {
            let chunks = format!("400\r\n{}\r\n", " ".repeat(1024)).repeat(len / 1024 - 1);
            format!(
                "POST / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n400\r\n{}\r\n{chunks}0\r\n\r\n",
                padded(1024)
            )
        };
        let gzipped = |len| build_post("/", &["Content-Encoding: gzip"], gzip(padded(len)));
        fixture.post(padded((1 << 20) + 1)).assert_status(413).assert_body_contains("1048576");
        fixture.post(padded(20 << 20)).assert_status(413);
        fixture.request(chunked(2 << 20)).assert_status(413);
        fixture.request(gzipped((1 << 20) + 1)).assert_status(413);
        fixture.post(padded(1 << 20)).assert_status(200);
        fixture.request(chunked(1 << 20)).assert_status(200);
        fixture.request(gzipped(1 << 20)).assert_status(200);
        assert_eq!(fixture.items.take(), [7; 3]);
    }

    fn head_and_the_number_of_items_are_limited(mode) {
        let limits = Limits { head_bytes: 100, body_items: 3, ..create_limits() };
        let fixture = start_numbers_job(mode.bind().limits(limits));
        let head = |len: usize| build_post(&format!("/?{}", "x".repeat(len - 51)), &[], "1");
        assert_eq!(head(100).len(), 101);
        fixture.request(head(100)).assert_status(200);
        fixture.request(head(101)).assert_status(431);
        let text = start_job(mode.bind().limits(limits), |listener| listener.lines("/"));
        for mut client in [fixture.connect(), text.connect()] {
            client.post("/", format_lines(0..3)).assert_status(200);
            client.post("/", format_lines(0..4)).assert_status(413).assert_body_contains("3 items");
        }
    }

    fn largest_values_mean_no_limit(mode) {
        let (size, time) = (usize::MAX, std::time::Duration::MAX);
        let fixture = start_numbers_job(mode.bind().limits(Limits {
            head_bytes: size,
            body_bytes: size,
            body_items: size,
            connections: size,
            buffered_bytes: size,
            request_time: time,
            idle_time: time,
            admission_time: time,
            processing_time: time,
        }));
        assert_eq!(fixture.collect_items(build_post("/", &["Content-Encoding: gzip"], gzip("1"))), [1]);
    }

    fn slow_request_gets_408_and_idle_connections_are_closed(mode) {
        let fixture = start_numbers_job(mode.bind().limits(Limits {
            request_time: SHORT_TIMEOUT * 15,
            idle_time: SHORT_TIMEOUT,
            ..create_limits()
        }));
        let (mut silent, mut slow_body, mut trickle) = (fixture.connect(), fixture.connect(), fixture.connect());
        slow_body.send("POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n1");
        let mut writer = trickle.send("POST / HTTP/1.1\r\nHost: test\r\nX: ").socket().try_clone().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while writer.write_all(b"x").is_ok() {
                    std::thread::sleep(SHORT_TIMEOUT / 10);
                }
            });
            trickle.read_response().assert_status(408);
            trickle.socket().shutdown(std::net::Shutdown::Both).unwrap();
        });
        slow_body.read_response().assert_status(408);
        silent.assert_closed();
        let (mut idle, started_at) = (fixture.connect(), Instant::now());
        idle.post("/", "1").assert_status(200);
        idle.assert_closed();
        assert!(started_at.elapsed() >= SHORT_TIMEOUT);
    }

    fn clients_over_the_connection_limit_get_503_and_are_counted(mode) {
        let fixture = start_numbers_job(mode.bind().limits(Limits { connections: 2, ..create_limits() }));
        let mut held = [fixture.connect(), fixture.connect()];
        assert_eq!(fixture.connect().read_response().assert_status(503).header("retry-after"), Some("1"));
        held[1].post("/", "1").assert_status(200);
        drop(held);
        wait_for(|| fixture.listener.stats().connections == 0);
        fixture.post("2").assert_status(200);
        let stats = fixture.listener.stats();
        assert_eq!((stats.connections_accepted, stats.connections_refused), (3, 1));
    }

    fn large_bodies_over_the_buffer_budget_are_read_sequentially(mode) {
        let limits = Limits { buffered_bytes: 1 << 20, body_bytes: 1 << 20, ..create_limits() };
        let fixture = start_job(mode.bind().limits(limits), |listener| listener.bytes("/"));
        std::thread::scope(|scope| {
            let send = |mut client: crate::client::Client| {
                scope.spawn(move || client.post("/", vec![1; 1 << 20]).assert_status(200))
            };
            let senders: Vec<_> = (0..24).map(|_| send(fixture.connect())).collect();
            while !senders.iter().all(|sender| sender.is_finished()) {
                assert!(fixture.listener.stats().buffered_bytes < (3 << 20) + 24 * (17 << 10));
                std::thread::yield_now();
            }
        });
        assert_eq!(fixture.items.take().len(), 24);
    }

    fn reconnect_at_the_connection_limit_is_accepted(mode) {
        // In inline mode the decoder blocks the event loop, which then polls a request, the close and the new client
        // together.
        let barrier = std::sync::Arc::new(std::sync::Barrier::new(2));
        let decoder_barrier = barrier.clone();
        let fixture = start_job(mode.bind().limits(Limits { connections: 3, ..create_limits() }), |listener| {
            listener.decode("/", move |request, _: &mut Vec<()>| {
                request.body().iter().for_each(|_| _ = decoder_barrier.wait());
                Ok(())
            })
        });
        let (mut busy, mut other, mut leaving) = (fixture.connect(), fixture.connect(), fixture.connect());
        leaving.post("/", "").assert_status(200);
        busy.send(build_post("/", &[], "12"));
        barrier.wait();
        other.send(build_post("/", &[], ""));
        // A child process of another test can hold a copy of the descriptor, so a drop might not close it.
        leaving.socket().shutdown(std::net::Shutdown::Both).unwrap();
        let mut reconnected = fixture.connect();
        barrier.wait();
        reconnected.post("/", "").assert_status(200);
    }

    fn small_requests_pass_while_a_stalled_one_fills_the_budget(mode) {
        let fixture = start_numbers_job(mode.bind().limits(Limits { buffered_bytes: 100_000, ..create_limits() }));
        let request = build_post("/", &[], format_lines(0..100_000));
        let mut upload = fixture.connect();
        upload.send(&request[..300_000]);
        wait_for(|| fixture.listener.stats().buffered_bytes == 300_000);
        fixture.post("1").assert_status(200);
        upload.request(&request[300_000..]).assert_status(200);
        assert_eq!(fixture.items.take().len(), 100_001);
    }

    fn stalled_or_slow_uploads_are_evicted_for_a_waiting_request(mode) {
        let fixture = start_numbers_job(mode.bind().limits(Limits {
            buffered_bytes: 500_000,
            admission_time: SHORT_TIMEOUT * 30,
            ..Limits::default()
        }));
        let request = build_post("/", &[], format_lines(0..100_000));
        let (mut stalled, mut trickling) = (fixture.connect(), fixture.connect());
        for (count, upload) in [(1, &mut stalled), (2, &mut trickling)] {
            upload.send(&request[..300_000]);
            wait_for(|| fixture.listener.stats().buffered_bytes == count * 300_000);
        }
        std::thread::scope(|scope| {
            let mut waiting_client = fixture.connect();
            let waiting_client =
                scope.spawn(move || (0..2).for_each(|_| drop(waiting_client.request(&request).assert_status(200))));
            while !waiting_client.is_finished() && trickling.socket().write_all(b"1\n").is_ok() {
                std::thread::sleep(SHORT_TIMEOUT / 10);
            }
        });
        stalled.read_response().assert_status(408);
        assert_eq!(fixture.items.take().len(), 200_000);
    }

    fn many_stalled_uploads_do_not_starve_a_large_request(mode) {
        let limits = Limits {
            body_bytes: 1 << 20,
            buffered_bytes: 4 << 20,
            admission_time: SHORT_TIMEOUT * 30,
            ..create_limits()
        };
        let fixture = start_job(mode.bind().limits(limits), |listener| listener.bytes("/"));
        let request = build_post("/", &[], vec![1; 1 << 20]);
        std::thread::scope(|scope| {
            let uploads: Vec<_> = (0..64)
                .map(|_| {
                    let (mut client, incomplete) = (fixture.connect(), &request[1000..request.len() - 1]);
                    client.send(&request[..1000]);
                    scope.spawn(move || (client.socket().write_all(incomplete), client))
                })
                .collect();
            wait_for(|| {
                fixture.listener.stats().connections_accepted == 64
                    && fixture.listener.stats().buffered_bytes >= 4 << 20
            });
            fixture.post("small").assert_status(200);
            fixture.request(&request).assert_status(200);
            uploads.into_iter().for_each(|upload| drop(upload.join()));
        });
        wait_for(|| fixture.listener.stats().buffered_bytes == 0);
    }

    fn large_request_gets_503_while_the_job_holds_the_whole_budget(mode) {
        let limits = Limits {
            buffered_bytes: 50_000,
            body_bytes: 100_000,
            admission_time: SHORT_TIMEOUT * 5,
            ..create_limits()
        };
        let (gate, request) = (GateBolt::default(), build_post("/", &[], vec![1; 100_000]));
        let fixture = start_gated_job(mode.bind().limits(limits), |listener| listener.bytes("/"), gate.clone());
        let mut admitted = [fixture.connect(), fixture.connect()];
        for (count, client) in (1..).zip(&mut admitted) {
            client.send(&request);
            wait_for(|| fixture.listener.stats().items_admitted == count);
        }
        fixture.request(&request).assert_status(503);
        gate.release();
        admitted.iter_mut().for_each(|client| drop(client.read_response().assert_status(200)));
    }

    fn large_and_small_bodies_in_one_stream_keep_their_bytes_and_order(mode) {
        let fixture = start_job(mode.bind(), |listener| listener.bytes("/"));
        let sizes = [16_384, 1, 16_383, 20_000, 20_000, 5, 1 << 20, 2].into_iter().chain([15_000; 100]);
        let bodies: Vec<Vec<u8>> =
            sizes.map(|size| (0..size).map(|index| (index % 251 + size) as u8).collect()).collect();
        let mut client = fixture.connect();
        client.send(bodies.iter().flat_map(|body| build_post("/", &[], body)).collect::<Vec<_>>());
        bodies.iter().for_each(|_| drop(client.read_response().assert_status(200)));
        assert!(fixture.items.take() == bodies);

        // One at a time, so that each can be read into a buffer that held another.
        for body in &bodies[..8] {
            client.send(build_post("/", &[], body));
            client.read_response().assert_status(200);
        }
        assert!(fixture.items.take() == bodies[..8]);
    }
}
