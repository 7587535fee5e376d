use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use spoutline::{
    Bolt, Config, Context, Counter, ErrorKind, Idle, JobState, Outcome, Output, Spout, Step, Topology, sink, spout,
};

use crate::support::*;

fn create_simple_topology() -> Topology {
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..10)).sink("end", sink::discard());
    topology
}

fn get_affinity_mask() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap().into_iter().map(|core| core.id).collect()
}

#[test]
fn a_panicking_bolt_fails_its_tuples_instead_of_acking_them() {
    let (outcomes, spout) = numbers(u64::MAX);
    let topology = Topology::new("test");
    let panicking_sink = sink::for_each(|n: u64| assert!(n != 3_000, "boom at {n}"));
    topology.spout("numbers", spout).shuffle().sink("explode", panicking_sink);
    let error = run(topology).unwrap_err();
    assert_eq!(error.to_string(), "stage `explode` panicked: boom at 3000");
    assert!(!error.report().unwrap().is_healthy());
    let outcomes = outcomes.lock();
    outcomes.assert_one_outcome_per_tuple();
    assert!(outcomes.closed && outcomes.acked.iter().all(|&id| id < 3_000));
}

#[test]
fn panic_in_any_user_callback_is_caught() {
    struct PanickingBolt(&'static str);
    impl PanickingBolt {
        fn panic_if_in(&self, method: &str) -> Outcome {
            assert!(self.0 != method, "in {method}");
            Ok(())
        }
    }
    impl Bolt<i32> for PanickingBolt {
        type Out = ();
        fn open(&mut self, _: &mut Context) -> Outcome {
            self.panic_if_in("open")
        }
        fn execute(&mut self, _: i32, _: &mut Output<()>) -> Outcome {
            self.panic_if_in("execute")
        }
        fn flush(&mut self, _: &mut Output<()>) -> Outcome {
            self.panic_if_in("flush")
        }
        fn finish(&mut self, _: &mut Output<()>) -> Outcome {
            self.panic_if_in("finish")
        }
        fn close(&mut self, _: &Context) -> Outcome {
            self.panic_if_in("close")
        }
    }
    impl Drop for PanickingBolt {
        fn drop(&mut self) {
            self.panic_if_in("drop").unwrap();
        }
    }
    for method in ["open", "execute", "flush", "finish", "close", "drop"] {
        let topology = Topology::new("test");
        topology.spout("numbers", spout::iter(0..10)).sink("bomb", PanickingBolt(method));
        let error = topology.start(Config::default()).and_then(join).unwrap_err();
        assert_eq!(error.to_string(), format!("stage `bomb` panicked: in {method}"));
    }
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..10)).by_key(|_| -> u8 { panic!("in key") }).sink("end", sink::discard());
    assert_eq!(run(topology).unwrap_err().to_string(), "stage `numbers` panicked: in key");
}

#[test]
fn invalid_topology_is_rejected_with_its_cause() {
    let get_start_error = |build: fn(&Topology)| {
        let topology = Topology::new("test");
        build(&topology);
        topology.start(Config::default()).unwrap_err().to_string()
    };
    assert_eq!(get_start_error(|_| ()), "the topology is empty; add a spout and a sink");
    assert!(
        get_start_error(|t| t.spout("a", spout::iter([1])).sink("a", sink::discard()))
            .starts_with("two stages are called `a`")
    );
    assert!(
        get_start_error(|t| drop(t.spout("a", spout::iter([1u8]))))
            .starts_with("a stream of `u8` from stage `a` is not connected")
    );
    assert!(
        get_start_error(|t| t.spout("a", spout::iter([1])).tee().0.sink("b", sink::discard()))
            .contains("is not connected")
    );
    assert!(
        get_start_error(|t| t.spout("a", spout::iter([1])).tasks(0).sink("b", sink::discard()))
            .contains("`b` has 0 tasks")
    );
    assert!(
        get_start_error(|t| t.spout("a", spout::iter([1])).tasks(usize::MAX).sink("b", sink::discard()))
            .contains("1 to 1024")
    );
    assert!(
        get_start_error(|t| t.spouts("a", (0..0).map(|n| spout::iter([n]))).sink("b", sink::discard()))
            .contains("`a` has 0 tasks")
    );
    assert!(
        get_start_error(|t| t.spout("a", spout::rate(f64::NAN, [1])).sink("b", sink::discard()))
            .contains("the rate is NaN")
    );
    let dense = |t: &Topology| {
        t.spouts("a", vec![spout::iter([1]); 300]).shuffle().tasks(300).sink("b", sink::discard());
    };
    assert!(get_start_error(dense).contains("needs 300 × 300 channels"));
    let zero_pending =
        |t: &Topology| t.spout("a", spout::iter([1]).reliable().max_pending(0)).sink("b", sink::discard());
    assert!(get_start_error(zero_pending).contains("`max_pending` is 0"));
    let foreign = |t: &Topology| {
        let other = Topology::new("other").spout("c", spout::iter([1]));
        t.spout("a", spout::iter([1])).merge(other).sink("b", sink::discard());
    };
    assert!(get_start_error(foreign).starts_with("streams of two topologies"));
}

#[test]
fn invalid_config_is_rejected_with_its_cause() {
    let get_start_error = |config| create_simple_topology().start(config).unwrap_err().to_string();
    assert!(
        get_start_error(Config::default().cores([usize::MAX]))
            .contains(&format!("core {} is not available", usize::MAX))
    );
    assert!(get_start_error(Config::default().cores([])).contains("the core list is empty"));
    assert!(get_start_error(Config::default().cores([get_affinity_mask()[0]; 2])).contains("twice"));
    assert!(get_start_error(Config::default().workers(0)).contains("`workers` is 0"));
    assert!(get_start_error(Config::default().batch_size(0)).contains("`batch_size` is 0"));
}

#[test]
fn workers_are_pinned_and_neither_the_caller_nor_blocking_stages_are() {
    let (before, (masks, collect)) = (get_affinity_mask(), sink::collect());
    let core = *before.last().unwrap();
    let topology = Topology::new("test");
    let pinned = topology.spout("one", spout::iter([()])).map(|()| get_affinity_mask());
    pinned.blocking().map(|pinned| (pinned, get_affinity_mask())).sink("end", collect);
    let report = join(topology.start(Config::default().cores([core])).unwrap()).unwrap();
    assert_eq!(masks.take(), [(vec![core], before.clone())]);
    assert_eq!((&report.stages[1].cores[..], get_affinity_mask()), (&[Some(core)][..], before));
}

#[test]
fn every_idle_strategy_delivers() {
    for idle in [Idle::SpinThenPark, Idle::Park, Idle::Spin] {
        let (input, spout) = spout::input(1);
        let topology = Topology::new("test");
        topology.spout("in", spout).shuffle().sink("end", sink::discard());
        let job = topology.start(Config::default().idle(idle)).unwrap();
        (0..20).for_each(|n| input.send_with_receipt(n).unwrap().wait().unwrap());
        assert_eq!(job.drain(TEST_TIMEOUT).unwrap().stages[1].received, 20);
    }
}

#[test]
fn a_pause_stops_the_spouts_and_lets_acks_through() {
    let (outcomes, spout) = numbers(u64::MAX);
    let topology = Topology::new("test");
    topology.spout("numbers", spout).shuffle().sink("end", sink::discard());
    let job = start(topology);
    job.pause();
    let turns = job.report().stages[0].turns;
    let settled = || {
        let outcomes = outcomes.lock();
        (outcomes.acked.len() as u64 == outcomes.emitted).then_some(outcomes.emitted)
    };
    // Each `pause` call schedules another turn of the spout, in which it must not emit.
    wait_for(|| (job.pause(), job.report().stages[0].turns > turns + 2 && settled().is_some()).1);
    let (emitted, turns) = (settled().unwrap(), job.report().stages[0].turns);
    wait_for(|| (job.pause(), job.report().stages[0].turns > turns + 2).1);
    assert_eq!((settled(), job.report().state), (Some(emitted), JobState::Paused));
    job.resume();
    wait_for(|| outcomes.lock().emitted > emitted);
    assert_eq!(job.drain(TEST_TIMEOUT).unwrap().state, JobState::Finished);
    outcomes.lock().assert_one_outcome_per_tuple();
    assert!(outcomes.lock().failed.is_empty());
}

#[test]
fn missed_drain_deadline_aborts_and_reports_unprocessed_tuples() {
    let (held_tuples, (outcomes, spout)) = (Arc::new(Mutex::new(Vec::new())), numbers(5));
    let holding = held_tuples.clone();
    let topology = Topology::new("test");
    topology.spout("numbers", spout).sink(
        "keep",
        create_bolt(move |_, out| {
            holding.lock().push(out.hold());
            Ok(())
        }),
    );
    let job = start(topology);
    wait_for(|| held_tuples.lock().len() == 5);
    let error = job.drain(Duration::from_millis(20)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Aborted);
    assert!(error.to_string().ends_with("unprocessed tuples: 5 not acked to `numbers`"), "{error}");
    assert_eq!(outcomes.lock().failed_ids(), [0, 1, 2, 3, 4]);
}

#[test]
fn held_tuples_fail_as_stopped_on_abort() {
    let (mut held_tuples, (outcomes, spout)) = (Vec::new(), numbers(5));
    let holding = create_bolt(move |_, out| {
        held_tuples.push(out.hold());
        Ok(())
    });
    let topology = Topology::new("test");
    topology.spout("numbers", spout).sink("keep", holding);
    let job = start(topology);
    wait_for(|| job.report().stages[1].received == 5);
    job.abort().unwrap_err();
    assert_eq!(outcomes.lock().failed.iter().filter(|(_, failure)| failure.is_stopped()).count(), 5);
}

#[test]
fn a_call_that_never_returns_does_not_hang_a_drain() {
    let ((_sender, blocker), (entered, has_entered)) =
        (crossbeam_channel::bounded::<()>(0), crossbeam_channel::unbounded());
    let stuck = sink::for_each(move |_| _ = (entered.send(()), blocker.recv()));
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..1)).blocking().sink("stuck", stuck);
    let job = start(topology);
    has_entered.recv().unwrap();
    let error = job.drain(Duration::ZERO).unwrap_err().to_string();
    assert!(error.contains("a call in `stuck` has not returned"), "{error}");
}

#[test]
fn dropping_a_job_drains_it() {
    let ((input, spout), (seen, collect)) = (spout::input(1_000), sink::collect());
    let topology = Topology::new("test");
    topology.spout("in", spout).sink("end", collect);
    input.send_batch((0..1_000).collect()).unwrap();
    drop(start(topology));
    assert_eq!(seen.take().len(), 1_000);
}

#[test]
fn the_report_finds_a_stage_that_blocks() {
    let delay = Duration::from_millis(5);
    let topology = Topology::new("test");
    let numbers = topology.spout("numbers", spout::iter(0..4).reliable());
    numbers
        .inspect(move |_| std::thread::sleep(delay))
        .named("nap")
        .filter(|n| n % 2 == 0)
        .sink("end", sink::discard());
    let report = run(topology).unwrap();
    let (slow_stage, filter) = (report.stage("nap").unwrap(), report.stage("filter-1").unwrap());
    assert!(slow_stage.longest_turn >= delay && slow_stage.latency.percentile(50.0) >= delay);
    assert!(report.stages[0].latency.percentile(1.0) >= delay);
    assert_eq!((filter.received, filter.emitted, filter.acked, &filter.inputs[..]), (4, 2, 4, &[1][..]));
    assert_eq!(report.to_string().lines().count(), 5);
}

#[test]
fn context_counters_and_gauges_are_summed_over_tasks_and_unset_gauges_are_omitted() {
    #[derive(Clone, Default)]
    struct Instrumented(Counter);
    impl Bolt<i32> for Instrumented {
        type Out = ();
        fn open(&mut self, cx: &mut Context) -> Outcome {
            self.0 = cx.counter("inputs", "Tuples executed.");
            cx.gauge("weight", "A constant.").set(1.5);
            cx.gauge("unset", "Never set.");
            Ok(())
        }
        fn execute(&mut self, _: i32, _: &mut Output<()>) -> Outcome {
            self.0.add(1);
            Ok(())
        }
    }
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..100)).tasks(2).sink("end", Instrumented::default());
    let report = run(topology).unwrap();
    let samples: Vec<_> = report.metrics.samples().iter().map(|sample| (&*sample.name, sample.value)).collect();
    assert_eq!(samples, [("inputs", 100.0), ("weight", 3.0)]);
}

#[test]
fn a_stepped_job_wakes_its_host_when_input_comes() {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    let (woken, (input, spout), (seen, collect)) = (Arc::new(Flag(false.into())), spout::input(1), sink::collect());
    let topology = Topology::new("test");
    topology.spout("in", spout).blocking().map(|()| std::thread::current().id()).sink("end", collect);
    let mut job = topology.start_stepped(Config::default(), Waker::from(woken.clone())).unwrap();
    while job.step() != Step::Idle(None) {}
    assert!(!woken.0.load(Ordering::SeqCst));
    input.send(()).unwrap();
    assert!(woken.0.load(Ordering::SeqCst));
    job.handle().drain(TEST_TIMEOUT);
    while job.step() != Step::Done {}
    job.finish().unwrap();
    assert_eq!(seen.take(), [std::thread::current().id()]);
}

#[test]
fn the_debug_switch_logs_each_emit_and_ack() {
    struct Lines(Mutex<Vec<String>>);
    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            self.0.lock().extend(Some(record.args().to_string()).filter(|line| line.contains("traced")));
        }
        fn flush(&self) {}
    }
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
    for debug in [false, true] {
        let topology = Topology::new("test");
        let words = topology.spout("traced", spout::iter(["hi"]).reliable()).debug();
        words.map(str::len).named("traced-len").map(|n| format!("traced {n}")).sink("log", sink::log(log::Level::Info));
        join(topology.start(Config::default().debug(debug)).unwrap()).unwrap();
    }
    let logged = "\"traced 2\"";
    let lines = [logged, "traced[0] emits \"hi\"", "traced-len[0] emits a usize", logged, "traced: tuple 0 is acked"];
    assert_eq!(*LINES.0.lock(), lines);
}

#[test]
fn slow_flat_map_yields_after_each_item() {
    let slowly = |items| (0..items).inspect(|_| std::thread::sleep(Duration::from_micros(200)));
    let topology = Topology::new("test");
    topology.spout("sizes", spout::iter([200])).flat_map(slowly).named("slow").sink("end", sink::discard());
    let report = run(topology).unwrap();
    assert_eq!(report.stage("end").unwrap().received, 200);
    assert!(report.stage("slow").unwrap().turns >= 200);
}
