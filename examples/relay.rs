//! A push server: any JSON that is posted goes out unchanged and in order to WebSocket and SSE clients.

mod support;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use serde_json::value::RawValue;
use spoutline::listener::{HttpListener, ReplyWhen};
use spoutline::net::{Auth, Origins, Tls};
use spoutline::{Config, HttpSink, Outcome, Topology};

/// POST any JSON to /; each item goes out unchanged and in order on /items, by WebSocket or SSE.
#[derive(clap::Parser)]
#[command(name = "relay")]
struct Flags {
    /// The listener's port; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The sink's port; 0 picks a free one
    #[arg(long, default_value_t = 8081)]
    sink_port: u16,
    /// Serve /items on the listener's port, instead of on the sink's
    #[arg(long)]
    single_port: bool,
    /// Keep accepted items and the feed here, so that they survive a restart
    #[arg(long)]
    state_dir: Option<PathBuf>,
    /// The address of both ports
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Items kept for clients that connect late or reconnect
    #[arg(long, value_name = "N", default_value_t = 65_536)]
    backlog: usize,
    /// Decode on the thread that owns the sockets
    #[arg(long)]
    inline: bool,
    /// Reply 200 once the items are processed, or 202 once they are queued
    #[arg(long, default_value = "processed", value_parser = ["processed", "queued"])]
    reply: String,
    /// A bearer token to require on both ports
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    token: Option<String>,
    /// A web origin whose pages may use both ports; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// A certificate chain in PEM, for TLS on both ports
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Refuse clients with no certificate from an authority in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    client_ca: Option<PathBuf>,
}

fn main() -> ExitCode {
    support::main(run)
}

fn run(flags: Flags) -> Outcome {
    let auth = flags.token.map(Auth::bearer).unwrap_or_default();
    let origins = Origins::allow(flags.allow_origin)?;
    let mut listener = HttpListener::bind((&*flags.host, flags.port))?
        .auth(auth.clone())
        .origins(origins.clone())
        .inline(flags.inline);
    let mut http_sink = match flags.single_port {
        true => None,
        false => Some(HttpSink::bind((&*flags.host, flags.sink_port))?.auth(auth).origins(origins)),
    };
    if let Some((certificate, key)) = flags.tls_cert.zip(flags.tls_key) {
        let mut tls = Tls::from_pem_files(certificate, key)?;
        if let Some(authorities) = flags.client_ca {
            tls = tls.require_client_ca(authorities)?;
        }
        (listener, http_sink) = (listener.tls(tls.clone()), http_sink.map(|http_sink| http_sink.tls(tls)));
    }
    let http_sink = http_sink.unwrap_or_else(|| HttpSink::attach(&listener));
    let reply_when = if flags.reply == "queued" { ReplyWhen::Queued } else { ReplyWhen::Processed };

    let topology = Topology::new("relay");
    topology
        // A raw value is validated but not re-encoded, so its key order, numbers and spacing are preserved.
        .spout("posts", listener.json::<Box<RawValue>>("/").reply_when(reply_when))
        .sink("items", http_sink.json("/items").backlog(flags.backlog));
    let job = topology.start(flags.state_dir.into_iter().fold(Config::default(), Config::state_dir))?;

    support::drain_on_signal(&job)?;
    support::print_urls(&listener, "/", &http_sink, "/items")?;
    job.join()?;
    Ok(())
}
