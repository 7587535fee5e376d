//! Principals and path parameters in decoders, items, idempotency keys and `Route::validate`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use spoutline::net::{Auth, Denied, Principal, Request};
use spoutline::sink::OutputHandle;
use spoutline::{HttpListener, Job, Outcome, Topology, dead_letter, permanent, sink};

use crate::setup::{Setup, is_replayed, post};
use crate::support::TEST_TIMEOUT;

const ANN: &str = "Authorization: Bearer ann.first-token";
const PATHS: [&str; 3] = ["/light", "/request/a%20b", "/decode/c"];

fn create_principal(name: &str) -> Principal {
    let claims = json!({ "plan": "gold-plan" }).as_object().unwrap().clone();
    Principal::new(name).with_claims(claims).with_expiry(UNIX_EPOCH + Duration::new(1 << 33, 7))
}

/// Accepts any token of the form `NAME.SUFFIX`.
fn create_auth() -> Auth {
    Auth::identify(|request| {
        let token = request.header("Authorization").and_then(|value| value.strip_prefix("Bearer ")?.split_once('.'));
        token.map(|(name, _)| create_principal(name)).ok_or_else(|| Denied::unauthorized("no token"))
    })
}

/// An item's principal and its `region` path parameter.
type Sender = (Option<Principal>, Option<String>);

fn get_sender(request: &Request<'_>) -> Sender {
    (request.principal().cloned(), request.param("region").map(String::from))
}

fn list_expected_senders() -> [Sender; 3] {
    [None, Some("a b"), Some("c")].map(|region| (Some(create_principal("ann")), region.map(String::from)))
}

struct Service {
    listener: HttpListener,
    job: Job,
    senders: OutputHandle<Sender>,
    validation_count: Arc<AtomicUsize>,
}

impl Service {
    fn start(setup: &Setup, is_failing: bool) -> Self {
        let (listener, topology) = (setup.mode.bind().auth(create_auth()), Topology::new("test"));
        let (validation_count, (senders, collect)) = (Arc::new(AtomicUsize::new(0)), sink::collect());
        let counter = Arc::clone(&validation_count);
        let light = listener.lines("/light").validate(move |request, tenant| {
            counter.fetch_add(1, SeqCst);
            assert_ne!(tenant, "panic");
            let is_own = request.principal().is_some_and(|principal| tenant.starts_with(principal.name()));
            if is_own { Ok(()) } else { Err(Denied::forbidden(format!("{tenant} is another tenant"))) }
        });
        let light = light.with_principal().validate(|_, tenant| {
            if tenant.len() > 3 { Err(Denied::bad_request("the tenant is too long")) } else { Ok(()) }
        });
        let with_request = listener.lines("/request/{region}").with_request().journal_fields(&[]);
        let decoded = listener.decode("/decode/{region}", |request, items: &mut Vec<Sender>| {
            items.push(get_sender(request));
            Ok(())
        });
        topology
            .spout("light", light)
            .map(|tenant| (tenant.principal, None))
            .merge(topology.spout("request", with_request).map(|line| get_sender(&line.request.view())))
            .merge(topology.spout("decode", decoded))
            .merge(topology.spout("plain", listener.lines("/plain")).map(|_| (None, None)))
            .try_map(move |sender| -> Outcome<Sender> {
                if is_failing { Err(permanent("failure")) } else { Ok(sender) }
            })
            .sink("out", collect);
        Self { job: topology.start(setup.create_config()).unwrap(), listener, senders, validation_count }
    }

    fn post_to_each_path(&self) {
        PATHS.iter().for_each(|path| _ = post(&self.listener, path, &[ANN], "ann").assert_status(200));
    }

    /// Waits for `count` items, and returns them in the order of their regions.
    fn receive(&self, count: usize) -> Vec<Sender> {
        let mut senders = Vec::from_iter((0..count).map(|_| self.senders.recv_timeout(TEST_TIMEOUT).unwrap()));
        senders.sort_by_key(|(_, region)| region.clone());
        senders
    }
}

#[test]
fn items_have_the_principal_and_path_parameters() {
    for setup in Setup::create_all() {
        let service = Service::start(&setup, false);
        service.post_to_each_path();
        assert_eq!(service.receive(3), list_expected_senders());
    }
}

#[test]
fn replay_restores_the_principal_and_path_parameters_without_validating() {
    let setup = Setup::create_durable();
    let service = Service::start(&setup, false);
    post(&service.listener, "/plain", &[ANN], "1").assert_status(200);
    assert!(!setup.read_state_files().contains("gold-plan"));
    service.post_to_each_path();
    let _ = service.job.abort();
    let stored = setup.read_state_files();
    assert!(stored.contains("gold-plan") && !stored.contains("first-token"));

    let service = Service::start(&setup, false);
    let senders = Vec::from_iter(service.receive(4).into_iter().filter(|(principal, _)| principal.is_some()));
    assert_eq!(senders, list_expected_senders());
    assert_eq!(service.validation_count.load(SeqCst), 0);
}

#[test]
fn redelivery_restores_the_principal_and_path_parameters() {
    let setup = Setup::create_durable();
    let service = Service::start(&setup, true);
    service.post_to_each_path();
    service.job.drain(TEST_TIMEOUT).unwrap();
    assert!(!setup.read_state_files().contains("first-token"));

    let records = dead_letter::read(setup.directory.as_ref().unwrap().path()).unwrap();
    let service = Service::start(&setup, false);
    assert!(service.job.handle().redeliver(records).is_empty());
    assert_eq!(service.receive(3), list_expected_senders());
}

#[test]
fn idempotency_key_is_scoped_by_principal_and_path() {
    for setup in Setup::create_all() {
        let service = Service::start(&setup, false);
        for (path, token, is_duplicate) in [
            ("/decode/a", "ann.first", false),
            ("/decode/a/", "ann.refreshed", true),
            ("/decode/a", "bob.first", false),
            ("/decode/b", "ann.first", false),
        ] {
            let headers = [&format!("Authorization: Bearer {token}"), "Idempotency-Key: 1"];
            let response = post(&service.listener, path, &headers, "").assert_status(200);
            assert_eq!(is_replayed(&response), is_duplicate, "{path} {token}");
        }
        service.job.drain(TEST_TIMEOUT).unwrap();
        assert_eq!(service.senders.take().len(), 3);
    }
}

#[test]
fn principals_of_different_issuers_have_separate_idempotency_keys() {
    let auth = Auth::identify(|request| {
        let claims = json!({ "iss": request.header("X-Issuer") });
        Ok(Principal::new("ann").with_claims(claims.as_object().unwrap().clone()))
    });
    let (listener, topology) = (HttpListener::bind(0).unwrap().auth(auth), Topology::new("issuers"));
    topology.spout("in", listener.text("/")).sink("end", sink::discard());
    let _job = topology.start(spoutline::Config::default().pinning(false)).unwrap();
    let send = |issuer| is_replayed(&post(&listener, "/", &[issuer, "Idempotency-Key: 1"], "a").assert_status(200));
    assert_eq!(["X-Issuer: a", "X-Issuer: b", "X-Issuer: a"].map(send), [false, false, true]);
}

#[test]
fn validate_rejects_the_whole_body_and_leaves_its_key_unused() {
    for setup in Setup::create_all() {
        let service = Service::start(&setup, false);
        let send = |body| post(&service.listener, "/light", &[ANN, "Idempotency-Key: 1"], body);
        send("ann\nbob").assert_status(403).assert_body_contains("item 2 of 2: bob is another tenant");
        send("ann\nanne").assert_status(400).assert_body_contains("too long");
        send("ann\npanic").assert_status(500).assert_body_contains("`validate`");
        assert!(!is_replayed(&send("ann").assert_status(200)));
        service.job.drain(TEST_TIMEOUT).unwrap();
        assert_eq!(service.senders.take().len(), 1);
    }
}
