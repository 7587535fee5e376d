//! A token endpoint on loopback, plain or TLS, that records its requests.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct MockRequest {
    pub path: String,
    /// By lower-case name.
    pub headers: HashMap<String, String>,
    pub body: String,
}

impl MockRequest {
    pub fn form(&self) -> HashMap<String, String> {
        form_urlencoded::parse(self.body.as_bytes()).into_owned().collect()
    }
}

pub struct Mock {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<MockRequest>>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Mock {
    /// `respond` gets each request with the number of those before it.
    pub fn start(respond: impl Fn(&MockRequest, usize) -> (u16, String) + Send + 'static) -> Self {
        Self::start_with(None, respond)
    }

    pub fn start_with(
        tls: Option<Arc<ServerConfig>>,
        respond: impl Fn(&MockRequest, usize) -> (u16, String) + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut mock = Self {
            address: listener.local_addr().unwrap(),
            requests: Arc::default(),
            stop: Arc::default(),
            thread: None,
        };
        let (log, stop) = (mock.requests.clone(), mock.stop.clone());
        let respond = move |request: MockRequest| {
            let mut log = log.lock();
            let reply = respond(&request, log.len());
            log.push(request);
            reply
        };
        mock.thread = Some(thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !stop.load(SeqCst)) {
                // A client may disconnect, as one that distrusts the certificate does.
                let _ = match &tls {
                    Some(tls) => serve(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket), &respond),
                    None => serve(socket, &respond),
                };
            }
        }));
        mock
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get_requests(&self) -> Vec<MockRequest> {
        self.requests.lock().clone()
    }
}

fn serve(stream: impl Read + Write, respond: &impl Fn(MockRequest) -> (u16, String)) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = reader
        .by_ref()
        .lines()
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty))
        .collect::<Result<_, _>>()?;
    let path = head.first().and_then(|line| line.split(' ').nth(1)).ok_or(io::ErrorKind::UnexpectedEof)?.to_owned();
    let headers = head.iter().filter_map(|line| line.split_once(": "));
    let headers: HashMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = String::new();
    reader
        .by_ref()
        .take(headers.get("content-length").map_or(0, |length| length.parse().unwrap()))
        .read_to_string(&mut body)?;
    let (status, body) = respond(MockRequest { path, headers, body });
    write!(
        reader.get_mut(),
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )?;
    reader.get_mut().flush()
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        drop(TcpStream::connect(self.address));
        drop(self.thread.take().map(JoinHandle::join));
    }
}
