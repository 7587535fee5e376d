//! One open window with a sum for each key, on two tasks: saved, and restored.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use spoutline::spout::InputHandle;
use spoutline::window::Windowed;
use spoutline::{Config, Job, Topology, sink, spout};

use crate::{TIMEOUT, metric};

fn start(dir: &Path, tasks: usize, total: &Arc<AtomicU64>) -> (InputHandle<u64>, Job) {
    let ((input, spout), topology, total) = (spout::input(1 << 16), Topology::new("keys"), total.clone());
    topology
        .spout("keys", spout)
        .event_time(|_| 0i64)
        .key_by(|key| *key)
        .tasks(tasks)
        .tumbling(Duration::from_secs(86_400))
        .sum(|key| *key as i64)
        .sink("total", sink::for_each(move |sum: Windowed<u64, i128>| _ = total.fetch_add(sum.value as u64, Relaxed)));
    (input, topology.start(Config::default().state_dir(dir)).unwrap())
}

/// Megabytes, then milliseconds: the longest turn, a task's saving, the whole checkpoint, and the restart with two tasks and with three.
pub fn measure(keys: u64) -> [f64; 6] {
    let (dir, total) = (tempfile::tempdir().unwrap(), Arc::default());
    let restart = |tasks| {
        let started = Instant::now();
        let (input, job) = start(dir.path(), tasks, &total);
        (input, job, started.elapsed().as_secs_f64())
    };
    let (input, job, _) = restart(2);
    input.send_batch((0..keys).collect()).unwrap();
    job.drain(TIMEOUT).unwrap();

    let (input, job, same) = restart(2);
    // A receipt waits for a checkpoint.
    input.send_with_receipt(0).unwrap().wait_timeout(TIMEOUT).unwrap().unwrap();
    let [bytes, saving, whole] =
        ["checkpoint_bytes", "checkpoint_pause_seconds", "checkpoint_seconds"].map(|name| metric(&job, name));
    let turn = job.report().stages.iter().map(|stage| stage.longest_turn).max().unwrap().as_secs_f64();
    job.abort().unwrap_err();

    let (input, job, more) = restart(3);
    drop(input);
    job.join().unwrap();
    assert_eq!(total.load(Relaxed), keys * (keys - 1) / 2, "wrong totals");
    [bytes / 1e6, turn * 1e3, saving * 1e3, whole * 1e3, same * 1e3, more * 1e3]
}
