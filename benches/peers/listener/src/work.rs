//! The requests that are sent, and on how many connections.

use std::io::Write;

use hmac::{Hmac, KeyInit, Mac};

use crate::servers::SECRET;

/// One request, to be sent again and again.
pub struct Work {
    pub request: Vec<u8>,
    pub items: u64,
    /// How many of its items the server counts.
    pub counted: u64,
    /// Of its body, before any compression.
    pub bytes: usize,
    pub connections: usize,
    /// Whether each request has a connection of its own.
    pub closes: bool,
}

impl Work {
    /// `lines` employees, of whom the first and every second one after it is under 25.
    pub fn employees(lines: u64, connections: usize) -> Self {
        let age = |line| if line % 2 == 0 { 18 + line % 7 } else { 25 + line % 40 };
        let body = (0..lines).map(|line| format!("{{\"name\":\"Employee number {line}\",\"age\":{}}}\n", age(line)));
        Self { counted: lines.div_ceil(2), ..Self::new(&body.collect::<String>(), lines, connections) }
    }

    /// JSON strings of `size` bytes each, in a body of at least 64 KiB.
    pub fn strings(size: usize) -> Self {
        let lines = (64usize << 10).div_ceil(size);
        Self::new(&format!("\"{}\"\n", "x".repeat(size - 2)).repeat(lines), lines as u64, 16)
    }

    /// One object, five levels deep, with `branches` branches.
    pub fn nested(branches: u64) -> Self {
        let branch = |n| serde_json::json!({"id": n, "tags": ["a", "b\n"], "at": {"place": {"x": 0.5, "y": null}}});
        Self::new(&serde_json::json!({"rows": Vec::from_iter((0..branches).map(branch))}).to_string(), 1, 16)
    }

    /// A Pub/Sub push of `size` bytes, in its JSON envelope.
    pub fn push(size: usize) -> Self {
        let message = serde_json::json!({
            "data": "eHh4".repeat(size.div_ceil(3)),
            "attributes": {"kind": "reading"},
            "messageId": "12345678901234567",
            "publishTime": "2026-01-02T03:04:05.678Z",
        });
        let body = serde_json::json!({"message": message, "subscription": "projects/bench/subscriptions/pushes"});
        Self::new(&body.to_string(), 1, 64)
    }

    /// The same from a subscription with no wrapper.
    pub fn bare_push(size: usize) -> Self {
        let (headers, body) = (
            "kind: reading\r\nx-goog-pubsub-message-id: 12345678901234567\r\n\
             x-goog-pubsub-publish-time: 2026-01-02T03:04:05.678Z\r\n",
            "x".repeat(size),
        );
        Self { request: post(headers, body.as_bytes()), ..Self::new(&body, 1, 64) }
    }

    pub fn gzipped(self) -> Self {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        encoder.write_all(self.body()).unwrap();
        Self { request: post("Content-Encoding: gzip\r\n", &encoder.finish().unwrap()), ..self }
    }

    pub fn closing(self) -> Self {
        let request = post("Connection: close\r\n", self.body());
        Self { request, closes: true, ..self }
    }

    /// With a token and a signature.
    pub fn signed(self) -> Self {
        let signature = Hmac::<sha2::Sha256>::new_from_slice(SECRET.as_bytes()).unwrap().chain_update(self.body());
        let signature = hex::encode(signature.finalize().into_bytes());
        Self {
            request: post(&format!("Authorization: Bearer {SECRET}\r\nX-Signature: {signature}\r\n"), self.body()),
            ..self
        }
    }

    /// For the server that `words` describe, which may make other items of the body than JSON values.
    pub fn counted_by(self, words: &str) -> Self {
        match words.rsplit(' ').next() {
            Some("text" | "bytes" | "unwrapped") => Self { counted: 1, ..self },
            Some("lines" | "decode") => Self { counted: self.items, ..self },
            _ => self,
        }
    }

    fn body(&self) -> &[u8] {
        &self.request[self.request.len() - self.bytes..]
    }

    fn new(body: &str, items: u64, connections: usize) -> Self {
        let request = post("", body.as_bytes());
        Self { request, items, counted: items, bytes: body.len(), connections, closes: false }
    }
}

fn post(headers: &str, body: &[u8]) -> Vec<u8> {
    let headers = format!("Host: bench\r\nContent-Type: application/json\r\n{headers}Content-Length: {}", body.len());
    [format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes(), body].concat()
}
