//! Credentials, against mocks on loopback. Every client here has an environment of its own and a loopback endpoint.

use std::cell::{Cell, RefCell};
use std::fs;
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use spoutline::pubsub::emulator::Rpc;
use spoutline::pubsub::{Client, ClientBuilder, Code, Credentials, Environment, Error, Token};

use crate::mock::{Mock, MockRequest};
use crate::support::*;

static KEY: LazyLock<KeyPair> = LazyLock::new(|| KeyPair::generate(KeySize::Rsa2048).unwrap());

/// Treats the emulator as the real service, which gets tokens.
pub fn builder(fixture: &Fixture) -> ClientBuilder {
    Client::builder("test")
        .environment(Environment::only([("NO_GCE_CHECK", "true")]))
        .endpoint(&format!("http://{}", fixture.host))
}

fn create_client(fixture: &Fixture, file: &Value) -> Client {
    builder(fixture).credentials(Credentials::from_json(file.to_string()).unwrap()).build().unwrap()
}

/// The token that a call by `client` carries.
fn get_sent_token(fixture: &Fixture, client: &Client) -> Result<String, Error> {
    client.list_topics()?;
    let header = fixture.emulator().requests(Rpc::Admin).pop().unwrap().authorization.unwrap();
    Ok(header.strip_prefix("Bearer ").unwrap().to_owned())
}

/// Returns tokens named for the path and numbered, which last `seconds`.
fn create_token_responder(seconds: u64) -> impl Fn(&MockRequest, usize) -> (u16, String) {
    move |request, count| {
        let token = format!("SECRET-{}-{count}", request.path.rsplit('/').next().unwrap());
        let reply = json!({ "access_token": token, "expires_in": seconds, "accessToken": token, "expireTime": "2999-01-01T00:00:00Z" });
        (200, reply.to_string())
    }
}

fn create_user_json(url: &str) -> Value {
    json!({ "type": "authorized_user", "client_id": "id", "client_secret": "SECRET&1", "refresh_token": "SECRET/2", "token_uri": url })
}

fn create_service_account_json() -> Value {
    let der = STANDARD.encode(KEY.as_der().unwrap().as_ref());
    let pem = format!("-----BEGIN PRIVATE KEY-----\n{der}\n-----END PRIVATE KEY-----\n");
    json!({ "type": "service_account", "client_email": "robot@example.com", "private_key_id": "k1", "private_key": pem })
}

fn create_external_account_json(mock: &Mock, source: Value) -> Value {
    json!({
        "type": "external_account", "audience": "//pool", "subject_token_type": "jwt",
        "token_url": mock.url("/sts"), "credential_source": source,
    })
}

#[test]
fn a_service_account_signs_its_own_token() {
    let fixture = Fixture::embedded();
    let jwt = get_sent_token(&fixture, &create_client(&fixture, &create_service_account_json())).unwrap();
    let (signed, signature) = jwt.rsplit_once('.').unwrap();
    let public = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, KEY.public_key().as_ref());
    public.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).unwrap()).unwrap();
    let parts: Vec<Value> =
        signed.split('.').map(|part| serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part).unwrap()).unwrap()).collect();
    assert_eq!(parts[0], json!({ "alg": "RS256", "typ": "JWT", "kid": "k1" }));
    let (email, issued) = ("robot@example.com", parts[1]["iat"].as_u64().unwrap());
    let scope = "https://www.googleapis.com/auth/pubsub";
    assert_eq!(parts[1], json!({ "iss": email, "sub": email, "scope": scope, "iat": issued, "exp": issued + 3_600 }));
}

#[test]
fn a_user_exchanges_a_refresh_token_once_for_all_threads_and_names_the_quota_project() {
    let (fixture, mock) = (Fixture::embedded(), Mock::start(create_token_responder(3_600)));
    let mut file = create_user_json(&mock.url("/user"));
    file["quota_project_id"] = "payer".into();
    let client = create_client(&fixture, &file);
    std::thread::scope(|scope| {
        (0..8)
            .for_each(|_| drop(scope.spawn(|| assert_eq!(get_sent_token(&fixture, &client).unwrap(), "SECRET-user-0"))))
    });
    let form = json!({ "grant_type": "refresh_token", "client_id": "id", "client_secret": "SECRET&1", "refresh_token": "SECRET/2" });
    assert_eq!(mock.get_requests().iter().map(|request| json!(request.form())).collect::<Vec<_>>(), [form]);
    assert_eq!(fixture.emulator().requests(Rpc::Admin)[0].quota_project.as_deref(), Some("payer"));
}

#[test]
fn an_external_account_reads_its_file_again_for_each_exchange() {
    let (fixture, mock, directory) =
        (Fixture::embedded(), Mock::start(create_token_responder(0)), tempfile::tempdir().unwrap());
    let path = directory.path().join("token");
    let client = create_client(&fixture, &create_external_account_json(&mock, json!({ "file": path })));
    for (count, subject_token) in ["one", "two"].into_iter().enumerate() {
        fs::write(&path, format!("{subject_token}\r\n")).unwrap();
        assert_eq!(get_sent_token(&fixture, &client).unwrap(), format!("SECRET-sts-{count}"));
        let form = mock.get_requests()[count].form();
        assert_eq!(
            [&form["subject_token"], &form["audience"], &form["subject_token_type"]],
            [subject_token, "//pool", "jwt"]
        );
        assert_eq!(form["grant_type"], "urn:ietf:params:oauth:grant-type:token-exchange");
    }
}

#[test]
fn an_external_account_requests_a_url_and_then_impersonates() {
    let (fixture, mock) = (Fixture::embedded(), Mock::start(create_token_responder(3_600)));
    let format = json!({ "type": "json", "subject_token_field_name": "access_token" });
    let mut file = create_external_account_json(
        &mock,
        json!({ "url": mock.url("/outside"), "headers": { "Metadata": "True" }, "format": format }),
    );
    file["service_account_impersonation_url"] = mock.url("/iam").into();
    assert_eq!(get_sent_token(&fixture, &create_client(&fixture, &file)).unwrap(), "SECRET-iam-2");
    let requests = mock.get_requests();
    assert_eq!(requests[0].headers["metadata"], "True");
    assert_eq!(requests[1].form()["subject_token"], "SECRET-outside-0");
    assert_eq!(requests[1].form()["scope"], "https://www.googleapis.com/auth/cloud-platform");
    assert_eq!(requests[2].headers["authorization"], "Bearer SECRET-sts-1");
}

#[test]
fn a_user_impersonates_through_delegates() {
    let (fixture, mock) = (Fixture::embedded(), Mock::start(create_token_responder(3_600)));
    let file = json!({
        "type": "impersonated_service_account", "service_account_impersonation_url": mock.url("/iam"),
        "source_credentials": create_user_json(&mock.url("/user")), "delegates": ["middle"],
    });
    assert_eq!(get_sent_token(&fixture, &create_client(&fixture, &file)).unwrap(), "SECRET-iam-1");
    let body =
        json!({ "scope": ["https://www.googleapis.com/auth/pubsub"], "delegates": ["middle"], "lifetime": "3600s" });
    assert_eq!(serde_json::from_str::<Value>(&mock.get_requests()[1].body).unwrap(), body);
}

#[test]
fn default_credentials_come_from_the_variable_then_gcloud_then_the_metadata_server() {
    let (fixture, mock, home) =
        (Fixture::embedded(), Mock::start(create_token_responder(3_600)), tempfile::tempdir().unwrap());
    let (named, gcloud) = (home.path().join("named.json"), home.path().join("gcloud"));
    fs::create_dir(&gcloud).unwrap();
    fs::write(&named, format!("\u{feff}{:#}\r\n", create_user_json(&mock.url("/named")))).unwrap();
    fs::write(gcloud.join("application_default_credentials.json"), create_user_json(&mock.url("/gcloud")).to_string())
        .unwrap();
    let variables = [
        ("GOOGLE_APPLICATION_CREDENTIALS", named.display().to_string()),
        ("CLOUDSDK_CONFIG", gcloud.display().to_string()),
        ("GCE_METADATA_HOST", mock.address.to_string()),
    ];
    for (skipped, expected) in ["SECRET-named-0", "SECRET-gcloud-1", "SECRET-token-2"].into_iter().enumerate() {
        let client = builder(&fixture).environment(Environment::only(variables[skipped..].to_vec())).build().unwrap();
        assert_eq!(get_sent_token(&fixture, &client).unwrap(), expected);
    }
    let request = mock.get_requests().pop().unwrap();
    assert_eq!(request.path, "/computeMetadata/v1/instance/service-accounts/default/token");
    assert_eq!(request.headers["metadata-flavor"], "Google");

    fs::remove_file(&named).unwrap();
    let error = builder(&fixture).environment(Environment::only(variables)).build().unwrap_err();
    assert!(error.to_string().contains("named.json: cannot read the file"), "{error}");
}

#[test]
fn with_no_credentials_the_error_says_how_to_get_some() {
    let fixture = Fixture::embedded();
    assert!(builder(&fixture).build().unwrap_err().to_string().contains("no credentials found"));
    let not_http = Mock::start(|_, _| (7, String::new()));
    let client =
        builder(&fixture).environment(Environment::only([("GCE_METADATA_HOST", not_http.address.to_string())]));
    let error = client.build().unwrap().list_topics().unwrap_err();
    assert!(error.code() == Code::Unauthenticated && error.to_string().contains("no credentials found"), "{error}");
}

#[test]
fn with_the_emulator_variable_no_credentials_are_looked_up_or_sent() {
    let (fixture, metadata) = (Fixture::new(), Mock::start(create_token_responder(3_600)));
    let environment = Environment::only([
        ("PUBSUB_EMULATOR_HOST", fixture.host.clone()),
        ("GOOGLE_APPLICATION_CREDENTIALS", "no such file".into()),
        ("GCE_METADATA_HOST", metadata.address.to_string()),
    ]);
    let builder = Client::builder("test").endpoint(&metadata.url("")).environment(environment);
    let explicit = Credentials::from_json(create_user_json(&metadata.url("/user")).to_string()).unwrap();
    for builder in [builder.clone(), builder.credentials(explicit)] {
        builder.build().unwrap().publish("topic", ["x"]).unwrap();
    }
    assert!(metadata.get_requests().is_empty());
    assert_eq!(
        fixture.emulator().requests(Rpc::Publish).into_iter().map(|request| request.authorization).collect::<Vec<_>>(),
        [None, None]
    );
}

#[test]
fn a_token_is_replaced_before_it_expires_and_kept_if_that_fails() {
    let fixture = Fixture::embedded();
    let failing =
        Mock::start(
            |request, count| if count == 0 { create_token_responder(8)(request, count) } else { (400, String::new()) },
        );
    let client = create_client(&fixture, &create_user_json(&failing.url("/user")));
    wait_until("the early refresh", || {
        assert_eq!(get_sent_token(&fixture, &client).unwrap(), "SECRET-user-0");
        std::thread::sleep(Duration::from_millis(100));
        failing.get_requests().len() == 2
    });
}

#[test]
fn a_refused_token_is_replaced_twice_at_most() {
    let (fixture, mock) = (
        Fixture::embedded(),
        Mock::start(
            |request, count| {
                if count == 0 { (503, String::new()) } else { create_token_responder(3_600)(request, count) }
            },
        ),
    );
    let client = create_client(&fixture, &create_user_json(&mock.url("/user")));
    fixture.emulator().require_token(Some("SECRET-user-3"));
    assert_eq!(get_sent_token(&fixture, &client).unwrap(), "SECRET-user-3");
    fixture.emulator().require_token(Some("never"));
    assert_eq!(client.list_topics().unwrap_err().code(), Code::Unauthenticated);
    assert_eq!(mock.get_requests().len(), 6);
}

#[test]
fn a_custom_source_that_panics_or_returns_an_invalid_token_is_an_error() {
    #[derive(Debug)]
    struct Unprintable;
    impl std::error::Error for Unprintable {}
    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("on purpose")
        }
    }

    let fixture = Fixture::embedded();
    for credentials in [
        Credentials::from_fn(|| panic!("on purpose")),
        Credentials::from_fn(|| Err(Unprintable.into())),
        Credentials::from_fn(|| Ok(Token::new("a\r\nb: c", HOUR))),
    ] {
        let error = builder(&fixture).credentials(credentials).build().unwrap().list_topics().unwrap_err();
        assert_eq!(error.code(), Code::Unauthenticated);
    }
}

#[test]
fn secrets_are_not_sent_in_the_clear() {
    // Both are refused while reading the settings, so nothing is sent.
    let error = Credentials::from_json(create_user_json("http://tokens.invalid/").to_string()).unwrap_err();
    assert!(error.to_string().contains("token_uri is not an https URL"), "{error}");
    let builder = builder(&Fixture::embedded()).credentials(Credentials::from_fn(|| Err("unused".into())));
    assert!(builder.endpoint("http://pubsub.invalid").build().unwrap_err().to_string().contains("in the clear"));
}

#[test]
fn https_works_with_a_trusted_certificate_only() {
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let tls = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], own.signing_key.serialize_der().try_into().unwrap());
    let service = Mock::start_with(Some(Arc::new(tls.unwrap())), |_, _| (200, r#"{"messageIds":["7"]}"#.into()));
    let builder = builder(&Fixture::embedded()).endpoint(&format!("https://{}", service.address));
    let builder = builder.credentials(Credentials::from_fn(|| Ok(Token::new("t", HOUR))));
    let publish = |builder: ClientBuilder| builder.build().unwrap().publish("topic", ["x"]);
    assert_eq!(publish(builder.clone().root_certificates(own.cert.pem())).unwrap(), ["7"]);
    for builder in [builder.clone().root_certificates(other.cert.pem()), builder] {
        assert!(publish(builder).unwrap_err().to_string().contains("cannot trust"));
    }
    assert_eq!(service.get_requests().len(), 1);
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

thread_local! {
    static TRACED: Cell<Option<&'static [&'static str]>> = const { Cell::new(None) };
    static LOGGED: RefCell<String> = const { RefCell::new(String::new()) };
}

/// What `run` returns, and what it logs on this thread: at debug level, and at trace level from the `traced` crates.
fn capture_log(traced: &'static [&'static str], run: impl FnOnce() -> String) -> String {
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            let from = metadata.target().split("::").next().unwrap();
            TRACED.get().is_some_and(|traced| metadata.level() <= log::Level::Debug || traced.contains(&from))
        }
        fn log(&self, record: &log::Record<'_>) {
            if self.enabled(record.metadata()) {
                LOGGED.with_borrow_mut(|logged| *logged += &format!("{}\n", record.args()));
            }
        }
        fn flush(&self) {}
    }
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| log::set_logger(&Logger).unwrap());
    log::set_max_level(log::LevelFilter::Trace);
    TRACED.set(Some(traced));
    let returned = run();
    TRACED.set(None);
    log::set_max_level(log::LevelFilter::Off);
    returned + &LOGGED.take()
}

#[test]
fn secrets_reach_no_error_no_log_and_no_debug_output() {
    let fixture = Fixture::embedded();
    let echo = Mock::start(|request, _| {
        (400, json!({ "error": "invalid_grant", "error_description": format!("{request:?}") }).to_string())
    });
    let echoing_service =
        Mock::start(|request, _| (403, json!({ "error": { "message": format!("{request:?}") } }).to_string()));
    let (good, garbled) = (Mock::start(create_token_responder(3_600)), Mock::start(|_, _| (200, r#""SECRET""#.into())));
    let text = capture_log(&["spoutline"], || {
        let mut text = format!("{:?}{:?}", Token::new("SECRET", HOUR), Environment::only([("A", "SECRET")]));
        for file in [
            create_user_json(&echo.url("/?SECRET")),
            create_user_json(&garbled.url("/")),
            create_user_json(&good.url("/")),
        ] {
            let builder = builder(&fixture)
                .endpoint(&echoing_service.url(""))
                .credentials(Credentials::from_json(file.to_string()).unwrap());
            let client = builder.clone().build().unwrap();
            text += &format!("{builder:?}{client:?}{:?}\n", client.list_topics().unwrap_err());
        }
        let bad_key = json!({ "type": "service_account", "client_email": "e", "private_key": "SECRET" }).to_string();
        for file in
            [r#""SECRET""#, r#"{"type":"authorized_user","refresh_token":["SECRET"]}"#, r#"{"a":"SECRET"#, &bad_key]
        {
            text += &format!("{:?}\n", Credentials::from_json(file).unwrap_err());
        }
        text + &format!("{:?}", Credentials::from_file(&bad_key).unwrap_err())
    });
    assert!(text.contains("invalid_grant") && text.contains("Bearer [token]") && text.contains("POST"), "{text}");
    assert!(!text.contains("SECRET"), "{text}");

    for traced in [&["ureq"], &["ureq_proto"]] {
        let client = create_client(&fixture, &create_user_json(&good.url("/?SECRET")));
        let text = capture_log(traced, || format!("{:?}", client.list_topics()));
        assert!(!text.contains("SECRET") && text.contains("would write credentials"), "{text}");
    }
    assert_eq!(good.get_requests().len(), 1);
}
