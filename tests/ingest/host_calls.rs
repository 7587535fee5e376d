//! `InputHandle::call`.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use spoutline::spout::{CallError, InputHandle};
use spoutline::{Call, Job, Outcome, Spout, Topology, sink, spout};

use crate::setup::Setup;
use crate::support::{GateBolt, TEST_TIMEOUT, wait_for};

type NumberCall = Call<u64, String>;

/// Starts a job that formats each number. It leaves 0 unanswered, and fails 13 after it has replied.
fn start_job(setup: &Setup, gate: GateBolt) -> (InputHandle<NumberCall>, Job) {
    let ((input, spout), topology) = (spout::input(16), Topology::new("test"));
    let reply = |call: NumberCall| -> Outcome {
        if *call > 0 {
            call.reply(call.to_string());
        }
        if *call == 13 { Err("13 is invalid".into()) } else { Ok(()) }
    };
    topology.spout("in", spout.reliable().retries(1)).bolt("gate", gate).sink("reply", sink::try_for_each(reply));
    topology.dead_letters().sink("drop", sink::for_each(drop));
    (input, topology.start(setup.create_config()).unwrap())
}

fn block_on<F: Future>(future: F) -> F::Output {
    let (mut future, mut output) = (pin!(future), None);
    wait_for(|| {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            output = Some(value);
        }
        output.is_some()
    });
    output.unwrap()
}

#[test]
fn receipt_has_the_reply_or_the_reason_for_none() {
    for setup in [Setup::create_in_memory(), Setup::create_durable()] {
        let (input, job) = start_job(&setup, GateBolt::new_open());
        assert_eq!(input.call(1).unwrap().wait().unwrap(), "1");
        assert_eq!(block_on(async { input.call_async(2).await.unwrap().await }).unwrap(), "2");
        assert!(matches!(input.call(0).unwrap().wait(), Err(CallError::Unanswered)));
        let error = input.call(13).unwrap().wait().unwrap_err();
        assert!(error.to_string().contains("13 is invalid"), "{error}");
        job.drain(TEST_TIMEOUT).unwrap();
        assert_eq!(input.call(3).unwrap_err().0, 3);
    }
}

#[test]
fn call_continues_after_a_timeout() {
    let gate = GateBolt::default();
    let (input, _job) = start_job(&Setup::create_in_memory(), gate.clone());
    let receipt = input.call(1).unwrap();
    assert!(receipt.wait_timeout(Duration::from_millis(10)).is_none());
    gate.release();
    assert_eq!(receipt.wait_timeout(TEST_TIMEOUT).unwrap().unwrap(), "1");
    assert_eq!(receipt.wait().unwrap(), "1");
}

#[test]
fn abort_fails_pending_calls() {
    let (input, job) = start_job(&Setup::create_in_memory(), GateBolt::default());
    let receipt = input.call(1).unwrap();
    let _ = job.abort();
    assert!(matches!(receipt.wait(), Err(CallError::Failed(failure)) if failure.is_stopped()));
}
