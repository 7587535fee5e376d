//! Third-party programs that a test runs beside a job.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::wait::wait_until;

pub fn find_free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// A child process that is killed when the test ends, and its temporary directory.
pub struct Peer {
    process: Child,
    directory: TempDir,
}

impl Peer {
    /// Runs `program`. `configure` gets its command and its temporary directory.
    pub fn start(program: &str, configure: impl FnOnce(&mut Command, &Path)) -> Self {
        let (mut command, directory) = (Command::new(program), TempDir::new().unwrap());
        configure(&mut command, directory.path());
        Self { process: command.spawn().unwrap_or_else(|error| panic!("cannot run {program}: {error}")), directory }
    }

    /// Runs nginx with `config`, in which `FRONT` and `BACK` stand for the two addresses.
    pub fn start_nginx(config: &str, proxy_address: SocketAddr, job_address: SocketAddr) -> Self {
        let nginx = Self::start("nginx", |command, directory| {
            let config = config.replace("FRONT", &proxy_address.to_string()).replace("BACK", &job_address.to_string());
            std::fs::write(directory.join("nginx.conf"), config).unwrap();
            command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory);
        });
        // It writes this file only once it has the port.
        wait_until("nginx listens", || {
            nginx.directory.path().join("nginx.pid").exists() && TcpStream::connect(proxy_address).is_ok()
        });
        nginx
    }

    /// Opens `url` in headless Chromium, whose `log` includes the page's console.
    pub fn start_chromium(url: &str, log: Stdio) -> Self {
        Self::start("chromium", |command, directory| {
            command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"]);
            command.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
            command.args(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--remote-debugging-port=0"]);
            if Command::new("id").arg("-u").output().unwrap().stdout == b"0\n" {
                command.arg("--no-sandbox");
            }
            command.arg("--enable-logging=stderr").stderr(log);
            command.arg(format!("--user-data-dir={}", directory.display())).arg(url);
        })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
