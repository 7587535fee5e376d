//! Starting each contender.

use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use sockets::Process;
use tempfile::TempDir;

use crate::load::Audience;
use crate::our_server::Relay;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Spoutline(Relay),
    Axum,
    Bun,
    Nchan,
    Jet,
}

/// What every server is told: where to take POSTs, where to serve `/items`, and where the latter's certificate is.
pub struct Ports {
    pub posts: u16,
    pub items: u16,
    pub tls: Option<PathBuf>,
}

impl Ports {
    pub fn parse(arguments: &[String]) -> Self {
        let [posts, items] = [0, 1].map(|at| arguments[at].parse().unwrap());
        Self { posts, items, tls: arguments.get(2).map(PathBuf::from) }
    }
}

pub struct Server {
    pub ports: Ports,
    pub process: Process,
    _folder: TempDir,
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Peer::Spoutline(Relay::Inline) => "spoutline, inline",
            Peer::Spoutline(_) => "spoutline",
            Peer::Axum => "axum",
            Peer::Bun => "Bun",
            Peer::Nchan => "Nchan",
            Peer::Jet => "Jet",
        }
    }

    /// For how long, and with how many POSTs at a time. Bun and Jet compile their code as it runs.
    pub fn warm_up(self) -> (Duration, usize) {
        match self {
            Peer::Jet => (Duration::from_secs(6), 4),
            Peer::Bun => (Duration::from_millis(400), 64),
            _ => (Duration::from_millis(100), 1),
        }
    }

    pub fn start(self, Audience { tls, protocol, .. }: Audience) -> Server {
        let free = [0, 1].map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
        let [posts, items] = free.map(|socket| socket.local_addr().unwrap().port());
        let ports = Ports { posts, items, tls: tls.map(|tls| tls.folder().into()) };
        let (here, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), TempDir::new().unwrap());
        let setting = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; use the `run` script"));

        let process = Process::start(|command| {
            let this = std::env::current_exe().unwrap();
            match self {
                Peer::Spoutline(relay) => {
                    command.arg(this).arg("spoutline").env("RELAY", serde_json::to_string(&relay).unwrap())
                }
                Peer::Axum => command.arg(this).arg("axum"),
                Peer::Bun => command.arg(setting("BUN")).arg(here.join("bun/server.js")),
                Peer::Jet => {
                    command.env("PROTOCOL", format!("{protocol:?}"));
                    command.args(["java", "-Xmx4g", "-cp", &setting("JET_CLASSPATH"), "Relay"]).stderr(Stdio::null())
                }
                Peer::Nchan => {
                    std::fs::write(folder.path().join("nginx.conf"), nchan(&ports)).unwrap();
                    // As the root of the benchmark's namespace, it would try to change the owners of its folders.
                    command.args(["unshare", "--user"]);
                    return command.args(["nginx", "-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
                }
            };
            command.args([posts, items].map(|port| port.to_string())).args(&ports.tls).stdout(Stdio::null())
        });
        let mut server = Server { ports, process, _folder: folder };
        let deadline = Instant::now() + Duration::from_secs(60);
        while [posts, items].iter().any(|&port| TcpStream::connect(("127.0.0.1", port)).is_err()) {
            assert!(Instant::now() < deadline, "{self:?} did not start");
            assert!(server.process.0.try_wait().unwrap().is_none(), "{self:?} has exited");
            std::thread::sleep(Duration::from_millis(10));
        }
        server
    }
}

fn nchan(Ports { posts, items, .. }: &Ports) -> String {
    include_str!("../nchan.conf").replace("POSTS", &posts.to_string()).replace("ITEMS", &items.to_string())
}
