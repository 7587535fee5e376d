//! Threads, descriptors, memory and wake-ups. Each test runs in its own process, so that it can count them.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use rlimit::Resource;
use spoutline::listener::Limits;

use crate::client::{Client, build_post};
use crate::support::*;

/// Runs the calling test again in a child process, and `test` only there.
fn run_isolated(test: impl FnOnce()) {
    if std::env::var_os("ISOLATED_TEST").is_some() {
        return test();
    }
    let output = build_test_command().env("ISOLATED_TEST", "1").output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}");
}

fn build_test_command() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command
}

/// Posts on 10,000 connections, and holds them until standard input closes.
fn run_clients(address: std::net::SocketAddr) {
    let mut clients: Vec<_> = (0..10_000).map(|_| Client::connect(address)).collect();
    clients.iter_mut().zip(0..).for_each(|(client, n)| _ = client.send(build_post("/", &[], format!("{n}"))));
    clients.iter_mut().for_each(|client| drop(client.read_response().assert_status(200)));
    std::io::read_to_string(std::io::stdin()).unwrap();
}

fn count_proc_entries(directory: &str) -> usize {
    fs::read_dir(format!("/proc/self/{directory}")).unwrap().count()
}

fn parse_status_field(status: &str, name: &str) -> Option<u64> {
    status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

fn read_memory_kib(name: &str) -> u64 {
    parse_status_field(&fs::read_to_string("/proc/self/status").unwrap(), name).unwrap()
}

fn count_listener_wake_ups() -> u64 {
    let statuses = fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    statuses
        .filter(|status| status.starts_with("Name:\tlistener"))
        .filter_map(|status| parse_status_field(&status, "voluntary_ctxt_switches:"))
        .sum()
}

in_both_modes! {
    fn ten_thousand_connections_need_no_more_threads_and_little_memory(mode) {
        run_isolated(|| {
            assert!(rlimit::increase_nofile_limit(10_100).unwrap() >= 10_100, "raise the hard limit on descriptors");
            if let Ok(address) = std::env::var("LISTENER_UNDER_TEST") {
                return run_clients(address.parse().unwrap());
            }
            let fixture =
                start_numbers_job(mode.bind().limits(Limits { request_time: TEST_TIMEOUT, ..create_limits() }));
            fixture.post("[]").assert_status(200);
            let (threads, memory) = (count_proc_entries("task"), read_memory_kib("RssAnon:"));
            let mut client_process = build_test_command();
            let mut client_process = client_process
                .env("LISTENER_UNDER_TEST", fixture.listener.local_addr().to_string())
                .stdin(Stdio::piped())
                .spawn()
                .unwrap();
            wait_for(|| {
                fixture.listener.stats().replies == [(200, 10_001)].into()
                    && fixture.listener.stats().connections == 10_000
            });
            assert!(count_proc_entries("task") <= threads);
            assert!(read_memory_kib("RssAnon:").saturating_sub(memory) < 10_000 * 2);
            assert!(client_process.wait().unwrap().success());
            let mut items = fixture.items.take();
            items.sort_unstable();
            assert_eq!(items, (0..10_000).collect::<Vec<_>>());
        });
    }

    fn five_hundred_restarts_on_one_port_leak_nothing(mode) {
        run_isolated(|| {
            let (threads, descriptors, mut port) = (count_proc_entries("task"), count_proc_entries("fd"), 0);
            for round in 0..500 {
                let fixture = start_numbers_job(mode.bind_to(port));
                port = fixture.listener.local_addr().port();
                let mut client = fixture.connect();
                client.post("/", format!("{round}")).assert_status(200);
                assert_eq!(fixture.items.take(), [round]);
                fixture.job.drain(TEST_TIMEOUT).unwrap();
            }
            // tiny_http's idle threads end by themselves, after five seconds.
            wait_for(|| count_proc_entries("task") == threads && count_proc_entries("fd") == descriptors);
        });
    }

    fn listener_survives_descriptor_exhaustion(mode) {
        run_isolated(|| {
            let fixture = mode.start_numbers_job();
            let mut early = fixture.connect();
            early.post("/", "1").assert_status(200);
            // An idle connection would be closed in favour of a new client.
            let request = build_post("/", &[], "2");
            early.send(&request[..1]);
            Resource::NOFILE.set(64, 64).unwrap();
            let mut open_files: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
            open_files.pop();
            let mut late = fixture.connect();
            late.read_response().assert_status(503);
            // The last descriptor may be another port's spare, so no client may keep it.
            open_files.truncate(open_files.len() - 2);
            fixture.connect().read_response().assert_status(503);
            early.request(&request[1..]).assert_status(200);
            drop(open_files);
            fixture.post("3").assert_status(200);
            assert_eq!(fixture.items.take(), [1, 2, 3]);
        });
    }

    fn memory_is_bounded_under_gzip_bombs_and_unbounded_input(mode) {
        run_isolated(|| {
            let fixture = start_numbers_job(mode.bind().limits(Limits { body_bytes: 1 << 20, ..create_limits() }));
            let member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
            let member = [b' '; 1024].repeat(1024).chunks(4096).fold(member, |mut member, chunk| {
                member.write_all(chunk).unwrap();
                member
            });
            let bomb = build_post("/", &["Content-Encoding: gzip"], member.finish().unwrap().repeat(200));
            let before = read_memory_kib("VmHWM:");
            (0..3).for_each(|_| drop(fixture.request(&bomb).assert_status(413)));
            let chunk = format!("10000\r\n{}\r\n", " ".repeat(0x10000));
            for (start, filler, status) in [
                ("POST / HTTP/1.1\r\nHost: test\r\nX: ", "x".repeat(0x10000), 431),
                ("POST / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n", chunk, 413),
            ] {
                let mut client: Client = fixture.connect();
                client.send(start);
                (0..1000).try_for_each(|_| client.socket().write_all(filler.as_bytes())).ok();
                client.read_response().assert_status(status);
            }
            assert!(read_memory_kib("VmHWM:").saturating_sub(before) < 16 << 10);
        });
    }

    fn idle_listener_does_not_wake(mode) {
        run_isolated(|| {
            let fixture = mode.start_numbers_job();
            let mut clients: Vec<_> = (0..100).map(|_| fixture.connect()).collect();
            clients.iter_mut().for_each(|client| drop(client.post("/", "1").assert_status(200)));
            wait_for(|| {
                let before = count_listener_wake_ups();
                std::thread::sleep(SHORT_TIMEOUT * 6);
                before > 0 && count_listener_wake_ups() == before
            });
        });
    }
}
