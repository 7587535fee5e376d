//! A job inside a tokio service. The runtime has one thread, so a handle that blocked it would hang these tests.

#![cfg(test)]

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use spoutline::{Config, Step, Topology, sink, spout};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

const TIMEOUT: Duration = Duration::from_secs(60);

#[tokio::test]
async fn sends_and_receives_wait_for_each_other_under_back_pressure() {
    let ((input, spout), (output, sink)) = (spout::input(4), sink::output(4));
    let topology = Topology::new("double");
    topology.spout("in", spout).map(|n: u64| n * 2).sink("out", sink);
    let job = topology.start(Config::default().batch_size(2)).unwrap();

    tokio::spawn(async move {
        for n in 0..10_000 {
            input.send_async(n).await.unwrap();
        }
    });
    for n in 0..10_000 {
        assert_eq!(timeout(TIMEOUT, output.recv_async()).await.unwrap(), Some(n * 2));
    }
    assert_eq!(output.recv_async().await, None);
    timeout(TIMEOUT, job.handle().finished()).await.unwrap();
    job.join().unwrap();
}

#[tokio::test]
async fn each_request_awaits_its_own_receipt() {
    let (input, spout) = spout::input(16);
    let topology = Topology::new("check");
    topology.spout("in", spout).try_map(u8::try_from).sink("end", sink::discard());
    let job = topology.start(Config::default()).unwrap();

    let requests: Vec<_> = (0..500u32)
        .map(|n| {
            let input = input.clone();
            tokio::spawn(async move { input.send_with_receipt_async(n).await.unwrap().await })
        })
        .collect();
    for (n, request) in requests.into_iter().enumerate() {
        assert_eq!(timeout(TIMEOUT, request).await.unwrap().unwrap().is_ok(), n < 256);
    }
    job.handle().drain(TIMEOUT);
    job.handle().finished().await;
    job.join().unwrap();
}

#[tokio::test]
async fn the_host_can_step_a_job_as_one_of_its_own_tasks() {
    struct NotifyWaker(Notify);
    impl Wake for NotifyWaker {
        fn wake(self: Arc<Self>) {
            self.0.notify_one();
        }
    }
    let (bell, (input, spout), (output, sink)) =
        (Arc::new(NotifyWaker(Notify::new())), spout::input(4), sink::output(4));
    let topology = Topology::new("stepped");
    topology.spout("in", spout).map(|n: u8| n + 1).sink("out", sink);
    let mut job = topology.start_stepped(Config::default(), Waker::from(bell.clone())).unwrap();
    let driver = tokio::spawn(async move {
        loop {
            match job.step() {
                Step::Busy => tokio::task::yield_now().await,
                Step::Idle(None) => bell.0.notified().await,
                Step::Idle(Some(at)) => _ = timeout_at(Instant::from_std(at), bell.0.notified()).await,
                Step::Done => return job.finish(),
            }
        }
    });
    for n in 0..100 {
        input.send_async(n).await.unwrap();
        assert_eq!(timeout(TIMEOUT, output.recv_async()).await.unwrap(), Some(n + 1));
    }
    drop(input);
    driver.await.unwrap().unwrap();
}
