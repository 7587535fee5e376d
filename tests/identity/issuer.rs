//! A mock token issuer: signing keys, and a key set served on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use aws_lc_rs::hmac;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use serde_json::{Value, json};
use spoutline::net::rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::get_epoch_seconds;

pub const ISSUER: &str = "https://issuer.test";

/// Returns valid claims for `alice`, with `changes` applied. A null removes a claim.
pub fn build_claims(changes: Value) -> Value {
    let mut claims = json!({ "sub": "alice", "iss": ISSUER, "exp": get_epoch_seconds() + 3600 });
    let fields = claims.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    claims
}

fn encode_token(header: &Value, claims: &Value, sign: impl FnOnce(&[u8]) -> Vec<u8>) -> String {
    let message = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{message}.{}", URL_SAFE_NO_PAD.encode(sign(message.as_bytes())))
}

/// Signs with HMAC-SHA256, whatever `header` says.
pub fn sign_with_secret(secret: &str, header: Value, claims: &Value) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    encode_token(&header, claims, |message| hmac::sign(&key, message).as_ref().to_vec())
}

/// An ES256 key.
pub struct SigningKey {
    pub id: String,
    pub public_pem: String,
    pair: EcdsaKeyPair,
}

impl SigningKey {
    pub fn generate(id: &str) -> Self {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key.serialize_der()).unwrap();
        Self { id: id.into(), public_pem: key.public_key_pem(), pair }
    }

    pub fn sign(&self, claim_changes: Value) -> String {
        encode_token(&json!({ "alg": "ES256", "kid": self.id }), &build_claims(claim_changes), |message| {
            self.pair.sign(&SystemRandom::new(), message).unwrap().as_ref().to_vec()
        })
    }

    pub fn to_jwk(&self) -> Value {
        let (x, y) = self.pair.public_key().as_ref()[1..].split_at(32);
        let [x, y] = [x, y].map(|coordinate| URL_SAFE_NO_PAD.encode(coordinate));
        json!({ "kty": "EC", "crv": "P-256", "kid": self.id, "x": x, "y": y })
    }
}

/// Answers every request with the same response.
pub struct JwksServer {
    pub url: String,
    address: SocketAddr,
    state: Arc<ServerState>,
}

#[derive(Default)]
struct ServerState {
    response: Mutex<String>,
    connection_count: AtomicUsize,
    is_stopped: AtomicBool,
}

impl JwksServer {
    /// Starts a server that answers 500.
    pub fn start(tls: Option<Arc<ServerConfig>>) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state) = (socket.local_addr().unwrap(), Arc::<ServerState>::default());
        let url = format!("{}://{address}/jwks", if tls.is_some() { "https" } else { "http" });
        let server = Self { url, address, state: Arc::clone(&state) };
        server.set_response(500, "", "");
        std::thread::spawn(move || {
            for stream in socket.incoming().flatten().take_while(|_| !state.is_stopped.load(SeqCst)) {
                let response = state.response.lock().clone();
                state.connection_count.fetch_add(1, SeqCst);
                match tls.clone() {
                    Some(tls) => {
                        send_response(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), &response)
                    }
                    None => send_response(stream, &response),
                }
            }
        });
        server
    }

    /// Each line of `headers` must end in CRLF.
    pub fn set_response(&self, status: u16, headers: &str, body: &str) {
        *self.state.response.lock() =
            format!("HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    }

    pub fn publish_keys(&self, headers: &str, keys: &[Value]) {
        self.set_response(200, headers, &json!({ "keys": keys }).to_string());
    }

    pub fn get_fetch_count(&self) -> usize {
        self.state.connection_count.load(SeqCst)
    }
}

impl Drop for JwksServer {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn send_response(mut stream: impl Read + Write, response: &str) {
    BufReader::new(&mut stream).lines().map_while(Result::ok).find(String::is_empty);
    let _ = stream.write_all(response.as_bytes()).and_then(|()| stream.flush());
}
