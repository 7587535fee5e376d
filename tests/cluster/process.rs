//! A child process and its pipes. The child is this test binary, which reruns the same test and so builds the same
//! topology.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::{env, fs, thread};

use crossbeam_channel::{Receiver, unbounded};
use serde_json::{Value, json};

pub use crate::wait::TEST_TIMEOUT;
use crate::wait::wait_until;

/// In a child process, runs `serve` and exits with its status. In the parent, does nothing.
pub fn run_if_child<T>(serve: impl FnOnce() -> Result<T, spoutline::Error>) {
    if spoutline::cluster::is_child() {
        std::process::exit(serve().map_or(1, |_| 0));
    }
}

/// In a child process, returns the directory that it shares with the parent.
fn get_shared_directory() -> PathBuf {
    env::var_os("SHARED_DIRECTORY").unwrap().into()
}

/// In a child process, appends `line` to the test's results file.
pub fn record(line: impl std::fmt::Display) {
    let file = fs::File::options().create(true).append(true).open(get_shared_directory().join("results"));
    file.unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
}

thread_local! {
    static PORT: std::cell::Cell<u16> = const { std::cell::Cell::new(0) };
}

/// Returns the port that `choose` picks in the parent. Child processes get the same port.
#[cfg(feature = "http")]
pub fn get_shared_port(choose: fn() -> u16) -> u16 {
    PORT.set(env::var("SHARED_PORT").map_or_else(|_| choose(), |port| port.parse().unwrap()));
    PORT.get()
}

pub struct Message {
    pub json: Value,
    /// The raw bytes that followed the JSON.
    pub bytes: Vec<u8>,
}

pub struct Process {
    child: Child,
    input: Option<ChildStdin>,
    /// The messages from the child.
    pub messages: Receiver<Message>,
}

impl Process {
    /// Starts a child of the calling test, and sends it the handshake.
    pub fn start(directory: &Path, conf: &Value, context: &Value) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .envs([("SPOUTLINE_CHILD", "1".as_ref()), ("SHARED_DIRECTORY", directory.as_os_str())])
            .env("SHARED_PORT", PORT.get().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, (sender, messages)) = (BufReader::new(child.stdout.take().unwrap()), unbounded());
        thread::spawn(move || read_messages(output, |message| _ = sender.send(message)));
        let mut process = Self { input: child.stdin.take(), child, messages };
        process.send(&json!({ "pidDir": directory, "conf": conf, "context": context }), &[]);
        let pid = process.receive()["pid"].as_u64().unwrap();
        assert_eq!(pid, u64::from(process.child.id()));
        assert!(directory.join(pid.to_string()).exists());
        process
    }

    pub fn send(&mut self, message: &Value, bytes: &[u8]) {
        self.send_raw(&[format!("{message}\nend\n").as_bytes(), bytes].concat());
    }

    /// Ignores the write error if the child has exited.
    pub fn send_raw(&mut self, bytes: &[u8]) {
        let _ = self.input.as_mut().unwrap().write_all(bytes);
    }

    pub fn receive(&self) -> Value {
        self.messages.recv_timeout(TEST_TIMEOUT).unwrap().json
    }

    /// Skips to the next message whose command is in `commands`.
    pub fn receive_command(&self, commands: &[&str]) -> Value {
        std::iter::repeat_with(|| self.receive())
            .find(|message| commands.iter().any(|command| message["command"] == *command))
            .unwrap()
    }

    pub fn close_input(&mut self) {
        self.input = None;
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until("the child to exit", || !self.is_running());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and(self.child.wait());
    }
}

/// Like the launcher, skips any output before the handshake. After it, panics on anything that is not a message.
fn read_messages(mut output: impl BufRead, mut on_message: impl FnMut(Message)) -> Option<()> {
    let mut line = output.by_ref().lines().map_while(Result::ok).find(|line| line.starts_with("{\"pid\":"))?;
    loop {
        let message: Value = serde_json::from_str(&line).unwrap();
        assert_eq!(output.by_ref().lines().next()?.ok()?, "end");
        let mut bytes = vec![0; message["bytes"].as_u64().unwrap_or(0) as usize];
        output.read_exact(&mut bytes).ok()?;
        on_message(Message { json: message, bytes });
        line = Read::by_ref(&mut output).lines().next()?.ok()?;
    }
}
