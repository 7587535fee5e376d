//! The least that a REST client can do: one connection, one request at a time, no retries and no leases.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

pub struct Bare {
    socket: BufReader<TcpStream>,
    reply: Vec<u8>,
}

impl Bare {
    pub fn connect(host: &str) -> Self {
        let socket = TcpStream::connect(host).unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket: BufReader::with_capacity(1 << 16, socket), reply: Vec::new() }
    }

    fn post(&mut self, path: &str, body: &str) -> &[u8] {
        let length = body.len();
        let request = format!(
            "POST /v1/{path} HTTP/1.1\r\nHost: emulator\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        self.socket.get_mut().write_all(request.as_bytes()).unwrap();
        let head: Vec<_> = (&mut self.socket)
            .lines()
            .map(|line| line.unwrap().to_lowercase())
            .take_while(|line| !line.is_empty())
            .collect();
        assert!(head[0].starts_with("http/1.1 200"), "{head:?}");
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).expect("a length");
        self.reply.resize(length.parse().unwrap(), 0);
        self.socket.read_exact(&mut self.reply).unwrap();
        &self.reply
    }

    pub fn publish(&mut self, topic: &str, count: usize, data: &[u8]) {
        #[derive(Deserialize)]
        struct Reply<'a> {
            #[serde(borrow, rename = "messageIds")]
            ids: Vec<&'a str>,
        }

        let (mut left, mut body) = (count, String::new());
        while left > 0 {
            let batch = left.min(1_000).min(5_000_000 / data.len());
            body.replace_range(.., r#"{"messages":["#);
            for _ in 0..batch {
                body += r#"{"data":""#;
                STANDARD.encode_string(data, &mut body);
                body += r#""},"#;
            }
            body.replace_range(body.len() - 1.., "]}");
            let reply: Reply = serde_json::from_slice(self.post(&format!("{topic}:publish"), &body)).unwrap();
            assert_eq!(reply.ids.len(), batch);
            left -= batch;
        }
    }

    pub fn receive(&mut self, subscription: &str, count: usize, size: usize) {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(rename = "receivedMessages")]
            received: Vec<Received>,
        }
        #[derive(Deserialize)]
        struct Received {
            #[serde(rename = "ackId")]
            ack_id: String,
            message: Message,
        }
        #[derive(Deserialize)]
        struct Message {
            data: String,
        }

        let mut left = count;
        while left > 0 {
            let reply = self.post(&format!("{subscription}:pull"), r#"{"maxMessages":1000}"#);
            let Reply { received } = serde_json::from_slice(reply).unwrap();
            assert!(received.iter().all(|one| STANDARD.decode(&one.message.data).unwrap().len() == size));
            let ack_ids = serde_json::to_string(&received.iter().map(|one| &one.ack_id).collect::<Vec<_>>()).unwrap();
            self.post(&format!("{subscription}:acknowledge"), &format!(r#"{{"ackIds":{ack_ids}}}"#));
            left -= received.len();
        }
    }
}
