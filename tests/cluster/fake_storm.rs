//! A fake Storm: runs a child process for each task, routes their tuples, tracks the ack trees, and asserts that they
//! follow the multilang protocol.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use spoutline::cluster::Storm;
use spoutline::{Outcome, Topology};
use tempfile::TempDir;

use crate::process::{Message, Process, TEST_TIMEOUT, run_if_child};

pub struct Task {
    pub process: Process,
    piece: Value,
    context: Value,
    is_spout: bool,
    /// For a spout, the commands to send once it has replied to the previous one with `sync`.
    commands: VecDeque<Value>,
    awaits_sync: bool,
    active: bool,
    /// For a bolt, the roots of each input tuple that it has not acked or failed.
    inputs: HashMap<String, Vec<u64>>,
}

struct Root {
    spout: usize,
    id: Value,
    pending_count: usize,
    sent_at: Instant,
}

type DropFilter = dyn FnMut(&[u8]) -> bool;

pub struct Cluster {
    pub tasks: Vec<Task>,
    pub logs: Vec<String>,
    pub errors: Vec<String>,
    /// The latest value of each metric.
    pub metrics: HashMap<String, f64>,
    /// The number of Storm tuples routed.
    pub routed_count: usize,
    /// Their total size.
    pub routed_bytes: usize,
    /// The highest number of Storm tuples that one spout has had pending.
    pub peak_pending: usize,
    /// Decides, from a Storm tuple's bytes, whether to drop it.
    pub should_drop: Box<DropFilter>,
    /// Whether to drop all receipts.
    pub drops_receipts: bool,
    layout: Value,
    conf: Value,
    timeout: Duration,
    roots: HashMap<u64, Root>,
    next_id: u64,
    directory: TempDir,
}

impl Cluster {
    /// Runs the topology on two workers. In a child, this never returns.
    pub fn run(build: impl Fn() -> Outcome<Topology>) -> Self {
        Self::run_with(Storm::new().workers(2), TEST_TIMEOUT.as_secs() * 2, build)
    }

    pub fn run_with(storm: Storm, timeout: u64, build: impl Fn() -> Outcome<Topology>) -> Self {
        let (timeout, seconds) = (Duration::from_secs(timeout), timeout);
        let storm = storm.timeout(timeout);
        run_if_child(|| storm.submit("test", &build));
        let layout = json!(storm.layout(build).unwrap());
        let conf = json!({
            "spoutline.layout": layout.to_string(),
            "spoutline.metric": "spoutline",
            "topology.message.timeout.secs": seconds,
        });
        let pieces = layout["pieces"].as_array().unwrap().iter();
        let pieces: Vec<_> = pieces.flat_map(|piece| vec![piece; piece["tasks"].as_u64().unwrap() as usize]).collect();
        // Task ids start at 8, so that sorting them as strings would give the wrong order.
        let names: HashMap<_, _> = (8..).zip(pieces.iter().map(|piece| &piece["name"])).collect();
        let directory = tempfile::tempdir().unwrap();
        let tasks = (8..).zip(&pieces).map(|(id, &piece)| {
            let context = json!({ "taskid": id, "componentid": piece["name"], "task->component": names });
            let is_spout = layout["cuts"].as_array().unwrap().iter().all(|cut| cut["to"] != piece["name"]);
            Task::start(Process::start(directory.path(), &conf, &context), piece.clone(), context, is_spout, true)
        });
        let tasks = tasks.collect();
        let (logs, errors, metrics, routed_count, peak_pending, roots, next_id) = Default::default();
        let should_drop = Box::new(|_: &[u8]| false);
        Self {
            tasks,
            logs,
            errors,
            metrics,
            routed_count,
            routed_bytes: 0,
            peak_pending,
            should_drop,
            drops_receipts: false,
            layout,
            conf,
            timeout,
            roots,
            next_id,
            directory,
        }
    }

    /// Kills a task's process, and starts another.
    pub fn restart(&mut self, task: usize) {
        let Task { process, piece, context, is_spout, active, .. } = self.tasks.remove(task);
        drop(process);
        self.roots.retain(|_, root| root.spout != task);
        let process = Process::start(self.directory.path(), &self.conf, &context);
        self.tasks.insert(task, Task::start(process, piece, context, is_spout, active));
    }

    /// Activates or deactivates the spouts, and waits until they have replied.
    #[cfg(feature = "http")]
    pub fn set_active(&mut self, active: bool) {
        for task in self.tasks.iter_mut().filter(|task| task.is_spout) {
            task.commands.push_back(json!({ "command": if active { "activate" } else { "deactivate" }, "id": "" }));
            task.active = false;
        }
        self.run_until(|cluster| cluster.tasks.iter().all(|task| task.commands.is_empty() && !task.awaits_sync));
        self.tasks.iter_mut().for_each(|task| task.active = active);
    }

    /// The lines that the children have recorded.
    pub fn read_results(&self) -> Vec<String> {
        let text = std::fs::read_to_string(self.directory.path().join("results")).unwrap_or_default();
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(Into::into).collect()
    }

    /// The numbers in the result lines that consist of `prefix` and a number, in the order recorded.
    pub fn read_numbers(&self, prefix: &str) -> Vec<u64> {
        self.read_results().iter().filter_map(|line| line.strip_prefix(prefix)?.parse().ok()).collect()
    }

    pub fn run_until(&mut self, mut condition: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while !condition(self) {
            assert!(Instant::now() < deadline, "{:?}\n{:?}\n{:?}", self.errors, self.metrics, self.logs.last());
            for _ in 0..8 {
                self.step();
                std::thread::sleep(Duration::from_micros(500));
            }
        }
    }

    /// Runs until the metric `name` has this value.
    pub fn run_until_metric(&mut self, name: &str, value: u64) {
        self.run_until(|cluster| cluster.metrics.get(name) == Some(&(value as f64)));
    }

    fn step(&mut self) {
        let expired = self.roots.iter().filter(|(_, root)| root.sent_at.elapsed() > self.timeout);
        expired.map(|(&root, _)| root).collect::<Vec<_>>().into_iter().for_each(|root| self.settle(root, "fail"));
        for index in 0..self.tasks.len() {
            while let Ok(Message { json, bytes }) = self.tasks[index].process.messages.try_recv() {
                self.handle_message(index, &json, &bytes);
            }
            let task = &mut self.tasks[index];
            let next = || task.active.then(|| json!({ "command": "next", "id": "" }));
            if task.is_spout
                && !task.awaits_sync
                && let Some(command) = task.commands.pop_front().or_else(next)
            {
                task.process.send(&command, &[]);
                task.awaits_sync = true;
            }
        }
    }

    fn handle_message(&mut self, index: usize, message: &Value, bytes: &[u8]) {
        let task = &mut self.tasks[index];
        assert!(task.awaits_sync || !task.is_spout, "a spout sent a message with no command outstanding: {message}");
        let text = |field: &str| message[field].as_str().unwrap().to_owned();
        match &*text("command") {
            "sync" => task.awaits_sync = false,
            "log" => self.logs.push(text("msg")),
            "error" => self.errors.push(text("msg")),
            "metrics" => {
                self.metrics.extend(serde_json::from_value::<HashMap<_, _>>(message["params"].clone()).unwrap())
            }
            "emit" => self.route(index, message, bytes),
            command @ ("ack" | "fail") => {
                for id in task.inputs.remove(&text("id")).expect("a tuple is settled once") {
                    let Some(root) = self.roots.get_mut(&id) else { continue };
                    root.pending_count -= 1;
                    if root.pending_count == 0 || command == "fail" {
                        self.settle(id, command);
                    }
                }
            }
            other => panic!("unknown command {other}"),
        }
    }

    fn route(&mut self, from: usize, emit: &Value, bytes: &[u8]) {
        assert_eq!(emit["need_task_ids"], false);
        self.next_id += 1;
        let anchors = emit["anchors"].as_array().into_iter().flatten();
        let get_roots =
            |anchor: &Value| self.tasks[from].inputs.get(anchor.as_str().unwrap()).expect("the anchor is pending");
        let mut roots: Vec<_> = anchors.flat_map(get_roots).copied().collect();
        if let Some(id) = emit.get("id") {
            self.roots
                .insert(self.next_id, Root { spout: from, id: id.clone(), pending_count: 0, sent_at: Instant::now() });
            roots.push(self.next_id);
            self.peak_pending = self.peak_pending.max(self.roots.values().filter(|root| root.spout == from).count());
        }
        roots.iter().for_each(|root| self.roots.get_mut(root).into_iter().for_each(|root| root.pending_count += 1));
        self.routed_count += 1;
        self.routed_bytes += bytes.len();
        if (self.should_drop)(bytes) || (self.drops_receipts && emit["stream"].as_str().unwrap().ends_with("-taken")) {
            return;
        }
        let cuts = self.layout["cuts"].as_array().unwrap();
        let routes =
            cuts.iter().flat_map(|cut| [(&cut["stream"], &cut["to"]), (&cut["receipts"]["stream"], &cut["from"])]);
        let (stream, to) = routes.into_iter().find(|(stream, _)| **stream == emit["stream"]).unwrap();
        let from = self.tasks[from].piece["name"].clone();
        let mut targets = self.tasks.iter_mut().filter(|task| task.piece["name"] == *to);
        let (target, id) =
            (targets.nth(emit["tuple"][0].as_u64().unwrap() as usize).unwrap(), self.next_id.to_string());
        let tuple = json!({ "id": id, "comp": from, "stream": stream, "bytes": bytes.len() });
        target.process.send(&tuple, bytes);
        target.inputs.insert(id, roots);
    }

    fn settle(&mut self, root: u64, command: &str) {
        let Root { spout, id, .. } = self.roots.remove(&root).unwrap();
        self.tasks[spout].commands.push_back(json!({ "command": command, "id": id }));
    }
}

impl Task {
    fn start(process: Process, piece: Value, context: Value, is_spout: bool, active: bool) -> Self {
        let commands = (is_spout && active).then(|| json!({ "command": "activate", "id": "" })).into_iter().collect();
        Self { process, piece, context, is_spout, commands, awaits_sync: false, active, inputs: HashMap::new() }
    }
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

pub fn distinct<T: Ord>(items: Vec<T>) -> Vec<T> {
    let mut items = sorted(items);
    items.dedup();
    items
}

/// Whether `text` is somewhere in `bytes`.
pub fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}
