//! The contenders. Each decodes employees, takes a body whole or not at all, and counts those under 25; or, given
//! the word `values`, decodes and counts any JSON.
//!
//! The peers count in their request handler. Only spoutline also passes the items to another thread.

mod bare;

use std::io::Read;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use serde::de::DeserializeOwned;
use serde_json::Value;
use spoutline::listener::{HttpListener, ReplyWhen};
use spoutline::net::rustls::ServerConfig;
use spoutline::net::{Auth, Tls};
use spoutline::pubsub::push;
use spoutline::{Bolt, Config, Outcome, Output, Spout, Topology};

/// The token, and the key of signatures.
pub const SECRET: &str = "sesame";

static COUNT: AtomicU64 = AtomicU64::new(0);

trait Item: DeserializeOwned + Send + 'static {
    fn counts(&self) -> bool;
}

#[derive(serde::Deserialize)]
struct Employee {
    name: String,
    age: u32,
}

impl Item for Employee {
    fn counts(&self) -> bool {
        self.age < 25 && !self.name.is_empty()
    }
}

impl Item for Value {
    fn counts(&self) -> bool {
        !self.is_null()
    }
}

/// Runs the server that `words` describe. Prints its port, then the count for each line of input.
pub fn serve(words: &[String]) {
    let has = |word: &str| words.iter().any(|given| given == word);
    println!("{}", if has("values") { start::<Value>(has) } else { start::<Employee>(has) });
    std::io::stdin().lines().for_each(|_| println!("{}", COUNT.load(Relaxed)));
}

fn start<T: Item>(has: impl Fn(&str) -> bool) -> u16 {
    let folder = |name| PathBuf::from(std::env::var_os(name).unwrap());
    let tls = has("tls").then(|| sockets::server_config(&folder("CERTIFICATE")));
    if has("spoutline") {
        let config = if has("durable") { Config::default().state_dir(folder("STATE")) } else { Config::default() };
        return spoutline::<T>(has, tls, config);
    }
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&socket).listen(4096).unwrap();
    socket2::SockRef::from(&socket).set_tcp_nodelay(true).unwrap();
    let port = socket.local_addr().unwrap().port();
    match (has("actix"), has("tiny_http")) {
        (true, _) => thread::spawn(|| actix::<T>(socket, tls)),
        (_, true) => thread::spawn(|| unguarded(socket)),
        _ => thread::spawn(|| bare::serve(socket)),
    };
    port
}

/// A peer's whole handler, which gives the status.
fn ingest<T: Item>(body: &[u8]) -> u16 {
    let parsed: Result<Vec<T>, _> = serde_json::Deserializer::from_slice(body).into_iter().collect();
    let Ok(items) = parsed else { return 400 };
    COUNT.fetch_add(items.iter().filter(|item| item.counts()).count() as u64, Relaxed);
    202
}

struct Count(u64);

impl<T> Bolt<T> for Count {
    type Out = ();

    fn execute(&mut self, _: T, _: &mut Output<()>) -> Outcome {
        self.0 += 1;
        Ok(())
    }

    fn flush(&mut self, _: &mut Output<()>) -> Outcome {
        COUNT.fetch_add(std::mem::take(&mut self.0), Relaxed);
        Ok(())
    }
}

fn spoutline<T: Item>(has: impl Fn(&str) -> bool, tls: Option<ServerConfig>, config: Config) -> u16 {
    let mut listener = HttpListener::bind(0).unwrap().inline(has("inline"));
    if let Some(config) = tls {
        listener = listener.tls(Tls::from_config(config));
    }
    let listener = match () {
        () if has("token") => listener.auth(Auth::bearer(SECRET)),
        () if has("signature") => listener.auth(Auth::hmac_sha256("X-Signature", SECRET)),
        () if has("workers") => listener.workers(2),
        () => listener,
    };
    fn count<S: Spout>(route: S, counts: impl Fn(&S::Item) -> bool + Clone + Send + 'static, config: Config) {
        let topology = Topology::new("bench");
        topology.spout("in", route).filter(counts).sink("count", Count(0));
        std::mem::forget(topology.start(config).unwrap());
    }
    let lengths = |request: &spoutline::net::Request<'_>, items: &mut Vec<usize>| {
        items.extend(str::from_utf8(request.body())?.lines().map(str::len));
        Ok(())
    };
    let when = if has("processed") { ReplyWhen::Processed } else { ReplyWhen::Queued };
    match () {
        () if has("text") => count(listener.text("/").reply_when(when), |_| true, config),
        () if has("bytes") => count(listener.bytes("/").reply_when(when), |_| true, config),
        () if has("lines") => count(listener.lines("/").reply_when(when), |_| true, config),
        () if has("decode") => count(listener.decode("/", lengths).reply_when(when), |_| true, config),
        () if has("envelope") => count(listener.decode("/", push::envelope), |got| !got.data.is_empty(), config),
        () if has("unwrapped") => {
            count(listener.decode("/", push::unwrapped(&["kind"])), |got| !got.data.is_empty(), config)
        }
        () if has("request") => {
            count(listener.json::<T>("/").reply_when(when).with_request(), |got| got.counts(), config)
        }
        () => count(listener.json("/").reply_when(when), T::counts, config),
    }
    listener.local_addr().port()
}

fn actix<T: Item>(socket: TcpListener, tls: Option<ServerConfig>) {
    let handler = async |request: HttpRequest, mut body: web::Bytes| {
        if request.headers().contains_key(actix_web::http::header::CONTENT_ENCODING) {
            let mut plain = Vec::new();
            flate2::bufread::GzDecoder::new(&body[..]).read_to_end(&mut plain).unwrap();
            body = plain.into();
        }
        HttpResponse::new(ingest::<T>(&body).try_into().unwrap())
    };
    let app = move || App::new().app_data(web::PayloadConfig::new(16 << 20)).route("/", web::post().to(handler));
    let server = HttpServer::new(app).workers(1).disable_signals();
    let server = match tls {
        Some(config) => server.listen_rustls_0_23(socket, config),
        None => server.listen(socket),
    };
    actix_web::rt::System::new().block_on(async { server.unwrap().run().await }).unwrap();
}

fn unguarded(socket: TcpListener) {
    let mut body = Vec::new();
    for mut request in tiny_http::Server::from_listener(socket, None).unwrap().incoming_requests() {
        body.clear();
        let status = request.as_reader().read_to_end(&mut body).map_or(400, |_| ingest::<Employee>(&body));
        let _ = request.respond(tiny_http::Response::empty(status));
    }
}
