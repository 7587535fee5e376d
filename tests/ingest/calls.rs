//! `Route::with_reply`.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use spoutline::listener::{Limits, ReplyWhen};
use spoutline::net::Response;
use spoutline::spout::DeadLetter;
use spoutline::{Call, Config, HttpListener, Job, Outcome, Spout, Topology, permanent, sink};

use crate::client::{self, Client, build_post};
use crate::setup::{Setup, is_replayed, post};
use crate::support::{GateBolt, SHORT_TIMEOUT, TEST_TIMEOUT, create_limits, wait_for};

#[derive(Clone, Deserialize)]
struct Deposit {
    account: u8,
    amount: u64,
    #[serde(default)]
    fault: String,
}

type DepositCall = Call<Deposit, Response>;

/// A job that replies to each deposit with its account's balance.
struct Bank {
    listener: HttpListener,
    job: Job,
}

impl Bank {
    fn start(setup: &Setup) -> Self {
        Self::start_with(setup.mode.bind(), setup.create_config(), GateBolt::new_open())
    }

    fn start_with(listener: HttpListener, config: Config, gate: GateBolt) -> Self {
        let (topology, mut failed_amounts) = (Topology::new("bank"), HashSet::new());
        topology
            .spout("in", listener.json::<Deposit>("/").with_reply())
            .bolt("gate", gate)
            .try_filter(move |call: &DepositCall| -> Outcome<bool> {
                match call.fault.as_str() {
                    "once" if failed_amounts.insert(call.amount) => Err("first attempt".into()),
                    "before state" => {
                        call.reply(Response::text("the reply of a failed attempt"));
                        Err(permanent("before state"))
                    }
                    fault => Ok(fault != "filtered"),
                }
            })
            .key_by(|call| call.account)
            .tasks(2)
            .map_with_state(Duration::from_secs(3600), |balance: &mut u64, call| {
                *balance += call.amount;
                call.map(|deposit| (*balance, deposit.fault))
            })
            .shuffle()
            .tasks(2)
            .sink("reply", sink::try_for_each(reply_with_balance));
        Self { listener, job: topology.start(config).unwrap() }
    }

    #[track_caller]
    fn deposit(&self, key: &str, amount: u64, fault: &str) -> client::Response {
        Client::connect(self.listener.local_addr()).request(build_deposit(key, 0, amount, fault))
    }

    fn get_balance(&self) -> String {
        self.deposit("", 0, "").assert_status(201).body
    }
}

fn reply_with_balance(call: Call<(u64, String), Response>) -> Outcome {
    let (balance, fault) = &call.item;
    let response = if fault == "large" { Response::text("x".repeat(24 << 20)) } else { Response::json(balance) };
    call.reply(response.status(201).header("Location", "/balance"));
    if fault == "after state" { Err(permanent("after state")) } else { Ok(()) }
}

fn build_deposit(key: &str, account: u8, amount: u64, fault: &str) -> Vec<u8> {
    let body = json!({ "account": account, "amount": amount, "fault": fault });
    build_post("/", &[&format!("Idempotency-Key: {key}")], body.to_string())
}

#[test]
fn pipelined_calls_and_their_duplicates_match_a_model() {
    for (seed, setup) in (0..).zip(Setup::create_all()) {
        let (bank, mut random) = (Bank::start(&setup), fastrand::Rng::with_seed(seed));
        let mut client = Client::connect(bank.listener.local_addr());
        let (mut balances, mut responses) = ([0; 7], HashMap::new());
        for _ in 0..10 {
            let keys = Vec::from_iter((0..50).map(|_| random.u64(..300)));
            client.send(
                keys.iter()
                    .flat_map(|key| build_deposit(&key.to_string(), (key % 7) as u8, *key, ""))
                    .collect::<Vec<_>>(),
            );
            for key in keys {
                let is_duplicate = responses.contains_key(&key);
                let expected = *responses.entry(key).or_insert_with(|| {
                    balances[key as usize % 7] += key;
                    balances[key as usize % 7]
                });
                let response = client.read_response().assert_status(201);
                assert_eq!(response.header("Location"), Some("/balance"));
                assert_eq!(
                    (is_replayed(&response), response.body),
                    (is_duplicate, expected.to_string()),
                    "seed {seed}"
                );
            }
        }
        bank.job.drain(TEST_TIMEOUT).unwrap();
    }
}

#[test]
fn call_without_a_reply_gets_a_status_that_tells_its_outcome() {
    for setup in Setup::create_all() {
        let bank = Bank::start(&setup);
        bank.deposit("a", 1, "filtered").assert_status(204);
        assert!(is_replayed(&bank.deposit("a", 1, "filtered").assert_status(204)));
        bank.deposit("a", 2, "").assert_status(422).assert_body_contains("another body");
        bank.deposit("b", 4, "before state").assert_status(500).assert_body_contains("failed in the job");
        bank.deposit("c", 8, "after state").assert_status(422).assert_body_contains("\"retryable\":[]");
        assert!(is_replayed(&bank.deposit("c", 8, "after state").assert_status(422)));
        let two_items = "{\"account\":0,\"amount\":16}\n".repeat(2);
        post(&bank.listener, "/", &[], two_items).assert_status(400).assert_body_contains("the body has 2 items");
        post(&bank.listener, "/", &[], "[]").assert_status(204);
        assert_eq!(bank.get_balance(), "8");
    }
}

#[test]
fn failed_call_is_retried_by_the_journal_or_else_by_the_client() {
    assert_eq!(Bank::start(&Setup::create_durable()).deposit("a", 5, "once").assert_status(201).body, "5");
    let bank = Bank::start(&Setup::create_in_memory());
    bank.deposit("a", 5, "once").assert_status(500);
    assert_eq!(bank.deposit("a", 5, "once").assert_status(201).body, "5");
}

#[test]
fn duplicate_after_a_timeout_gets_the_response() {
    for setup in [Setup::create_in_memory(), Setup::create_durable()] {
        let (gate, limits) = (GateBolt::default(), Limits { processing_time: SHORT_TIMEOUT, ..create_limits() });
        let bank = Bank::start_with(setup.mode.bind().limits(limits), setup.create_config(), gate.clone());
        bank.deposit("a", 5, "").assert_status(504);
        gate.release();
        let response = bank.deposit("a", 5, "").assert_status(201);
        assert_eq!((is_replayed(&response), response.body.as_str()), (true, "5"));
    }
}

#[test]
fn duplicate_whose_response_is_evicted_gets_410() {
    let bank = Bank::start(&Setup::create_in_memory());
    for key in ["a", "b", "c"] {
        bank.deposit(key, 1, "large").assert_status(201);
    }
    assert!(is_replayed(&bank.deposit("a", 1, "large").assert_status(410).assert_body_contains("no longer stored")));
    assert!(is_replayed(&bank.deposit("b", 1, "large").assert_status(201)));
    assert_eq!(bank.get_balance(), "3");
}

#[test]
fn replay_answers_nobody_and_its_duplicates_get_410() {
    let setup = Setup::create_durable();
    let bank = Bank::start(&setup);
    assert_eq!(bank.deposit("a", 1, "").body, "1");
    let _ = bank.job.abort();

    let bank = Bank::start_with(setup.mode.bind(), setup.create_config(), GateBolt::default());
    let mut client = Client::connect(bank.listener.local_addr());
    client.send(build_deposit("b", 0, 2, ""));
    wait_for(|| bank.listener.stats().items_admitted == 2);
    let _ = bank.job.abort();
    client.read_response().assert_status(504);

    let bank = Bank::start(&setup);
    assert_eq!(bank.deposit("c", 4, "").assert_status(201).body, "7");
    bank.deposit("a", 1, "").assert_status(410);
    bank.deposit("b", 2, "").assert_status(410);
    bank.deposit("b", 3, "").assert_status(422);
    assert_eq!(bank.get_balance(), "7");
}

#[test]
fn dead_letter_stage_can_reply() {
    let (listener, topology) = (HttpListener::bind(0).unwrap(), Topology::new("test"));
    let route = listener.json::<u8>("/").with_reply().with_principal().reliable().retries(0);
    let (calls, dead_letters) = topology.spout_with_dead_letters("in", route);
    calls.map(|call| call.item).sink(
        "fail",
        sink::try_for_each(|call: Call<u8, Response>| {
            call.reply(Response::text("the reply of a failed attempt"));
            Err("failure")
        }),
    );
    dead_letters.filter(|letter| **letter.item == 1).sink(
        "reply",
        sink::for_each(|letter: DeadLetter<spoutline::listener::Identified<Call<u8, Response>>>| {
            letter.item.reply(Response::text("out of stock").status(409));
        }),
    );
    let _job = topology.start(Setup::create_in_memory().create_config()).unwrap();
    assert_eq!(post(&listener, "/", &[], "1").assert_status(409).body, "out of stock");
    post(&listener, "/", &[], "2").assert_status(500).assert_body_contains("dead letter");
}

#[test]
fn with_reply_conflicts_with_an_early_reply_and_with_streaming() {
    for option in ["Queued", "streaming"] {
        let (listener, topology) = (HttpListener::bind(0).unwrap(), Topology::new("test"));
        let route = listener.json::<Deposit>("/").with_reply();
        let route = if option == "Queued" { route.reply_when(ReplyWhen::Queued) } else { route.streaming() };
        topology.spout("in", route).sink("drop", sink::for_each(drop));
        let error = topology.start(Config::default()).unwrap_err().to_string();
        assert!(error.contains("with_reply") && error.contains(option), "{error}");
    }
}
