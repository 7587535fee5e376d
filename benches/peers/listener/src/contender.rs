//! A running server, and the count that it keeps.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use sockets::{Certificate, Process};
use tempfile::TempDir;

pub struct Contender<'a> {
    pub port: u16,
    pub tls: Option<&'a Certificate>,
    pub process: Process,
    output: BufReader<ChildStdout>,
    _state: TempDir,
}

impl<'a> Contender<'a> {
    /// Starts the server that `words` describe.
    pub fn start(words: &str, certificate: &'a Certificate) -> Self {
        static JET: LazyLock<String> = LazyLock::new(|| std::env::var("JET_CLASSPATH").expect("use the `run` script"));
        let state = TempDir::new().unwrap();
        let mut process = Process::start(|command| {
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            command.env("CERTIFICATE", certificate.folder()).env("STATE", state.path());
            match words {
                "jet" => command.args(["java", "-Xms1g", "-Xmx1g", "-cp", &JET, "JetListener"]).stderr(Stdio::null()),
                _ => command.arg(std::env::current_exe().unwrap()).args(words.split_whitespace()),
            }
        });
        let (output, tls) = (BufReader::new(process.0.stdout.take().unwrap()), words.contains("tls"));
        let mut contender = Self { port: 0, tls: tls.then_some(certificate), process, output, _state: state };
        contender.port = contender.number() as u16;
        contender
    }

    /// Runs `load`, which also gives what the server should have counted, and checks the count.
    pub fn check<T>(&mut self, load: impl FnOnce(&Self) -> (T, u64)) -> T {
        let before = self.count();
        let ((result, expected), deadline) = (load(self), Instant::now() + Duration::from_secs(10));
        while self.count() - before < expected && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(self.count() - before, expected);
        result
    }

    fn number(&mut self) -> u64 {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim().parse().expect("the server prints a number")
    }

    fn count(&mut self) -> u64 {
        self.process.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        self.number()
    }
}
