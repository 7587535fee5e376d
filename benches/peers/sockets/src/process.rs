//! A server in a process of its own, on core 0.

use std::process::{Child, Command};

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    /// Starts the program and arguments that `describe` adds.
    pub fn start(describe: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        Self(describe(Command::new("taskset").args(["-c", "0"])).spawn().unwrap())
    }

    /// Runs `load`, and suspends the process until the next call, because an idle Jet polls.
    pub fn awake<T>(id: u32, load: impl FnOnce() -> T) -> T {
        let signal = |name: &str| {
            assert!(Command::new("sh").args(["-c", &format!("kill -{name} {id}")]).status().unwrap().success());
        };
        signal("CONT");
        let result = load();
        signal("STOP");
        result
    }

    /// Nanoseconds on the CPU, over all the threads that it has now.
    pub fn cpu(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
        let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Resident bytes that are not files. The kernel's socket buffers are not among them.
    pub fn memory(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let lines = status.lines().filter(|line| line.starts_with("RssAnon") || line.starts_with("RssShmem"));
        lines.map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0).sum()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
