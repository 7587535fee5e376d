//! How topologies are cut into pieces, and which are rejected before submission.

use std::time::Duration;

use spoutline::cluster::Storm;
use spoutline::{Config, ErrorKind, Spout, Stream, Topology, sink, spout};

const SECOND: Duration = Duration::from_secs(1);

fn add_numbers(topology: &Topology) -> Stream<u64> {
    topology.spout("numbers", spout::iter(0..10).reliable())
}

/// Returns the layout's lines, or the error message.
pub fn describe_layout(storm: &Storm, build: impl FnOnce(&Topology)) -> Result<Vec<String>, String> {
    let topology = || {
        let topology = Topology::new("test");
        build(&topology);
        Ok(topology)
    };
    match storm.layout(topology) {
        Ok(layout) => Ok(layout.to_string().lines().skip(1).map(|line| line.trim().into()).collect()),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Config);
            Err(error.to_string())
        }
    }
}

#[track_caller]
pub fn assert_rejected(storm: &Storm, reason: &str, build: impl FnOnce(&Topology)) {
    let message = describe_layout(storm, build).unwrap_err();
    assert!(message.contains(reason), "{message}");
}

#[test]
fn only_portable_edges_are_cut_and_only_they_need_serde() {
    struct NoSerde(u64);
    let pieces = describe_layout(&Storm::new(), |topology| {
        let local = add_numbers(topology).map(NoSerde).map(|n| n.0).portable().tasks(4).map(NoSerde);
        local.tasks(4).map(|n| n.0).portable().sink("end", sink::discard());
    });
    let expected = [
        "1 process(es) for numbers ×1, map-1 ×1, map-2 ×1",
        "4 process(es) for map-3 ×4, map-4 ×4",
        "1 process(es) for end ×1",
    ];
    assert_eq!(pieces.unwrap(), expected);
}

#[test]
fn piece_with_inner_exact_grouping_or_single_task_runs_in_one_process() {
    let parallel = |topology: &Topology| add_numbers(topology).portable().tasks(4).map(|n| n);
    let gathered = describe_layout(&Storm::new(), |topology| parallel(topology).sink("end", sink::discard()));
    assert_eq!(gathered.unwrap()[1], "1 process(es) for map-1 ×4, end ×1");
    let keyed = describe_layout(&Storm::new(), |topology| {
        parallel(topology).by_key(|n| *n).tasks(4).sink("end", sink::discard())
    });
    assert_eq!(keyed.unwrap()[1], "1 process(es) for map-1 ×4, end ×4");
}

#[test]
fn portable_edge_does_not_serialize_in_local_job() {
    #[derive(serde::Deserialize)]
    struct Unserializable;
    impl serde::Serialize for Unserializable {
        fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            panic!("serialised")
        }
    }
    let topology = Topology::new("test");
    add_numbers(&topology).map(|_| Unserializable).portable().tasks(2).sink("end", sink::discard());
    let report = topology.start(Config::default()).unwrap().join().unwrap();
    assert_eq!(report.stage("end").unwrap().received, 10);
}

#[test]
fn topologies_that_storm_cannot_run_are_rejected() {
    let storm = Storm::new();
    assert_rejected(&storm, "spout `more` would share a process with the portable input of `end`", |topology| {
        let more = topology.spout("more", spout::iter(0..1));
        add_numbers(topology).portable().merge(more).sink("end", sink::discard());
    });
    assert_rejected(&storm, "and return to it", |topology| {
        let (local, remote) = add_numbers(topology).portable().map(|n| n).tee();
        remote.portable().map(|n| n).portable().merge(local).sink("end", sink::discard());
    });
    assert_rejected(&storm, "stage `collect`: its handle is in another process", |topology| {
        add_numbers(topology).sink("collect", sink::collect().1);
    });
    assert_rejected(&storm, "Storm reserves names", |topology| add_numbers(topology).sink("__acker", sink::discard()));
    assert_rejected(&storm, "a stream of `u64` from stage `map-1` is not connected", |topology| {
        drop(add_numbers(topology).portable().map(|n| n));
    });
}

#[test]
fn windows_that_cannot_hold_acks_safely_are_rejected() {
    let windowed = |length: Duration| {
        move |topology: &Topology| {
            let events = add_numbers(topology).portable().key_by(|n| n % 2).tasks(2);
            events.tumbling(length).count().tasks(2).sink("end", sink::discard());
        }
    };
    let storm = Storm::new();
    assert!(describe_layout(&storm, windowed(10 * SECOND)).is_ok());
    assert_rejected(&storm, "the message timeout is 30s", windowed(60 * SECOND));
    // The spout's own timeout is still 30 s.
    assert_rejected(&storm.clone().timeout(90 * SECOND), "the message timeout is 30s", windowed(60 * SECOND));
    assert_rejected(&storm.clone().max_pending(10), "set max pending on the spout instead", windowed(SECOND));
    assert_rejected(&storm, "`untracked` does not track its tuples", |topology| {
        let events = topology.spout("untracked", spout::iter(0..1)).portable().key_by(|n| n % 2);
        events.tumbling(SECOND).count().sink("end", sink::discard());
    });
    assert_rejected(&storm, "ack_on_absorption", |topology| {
        add_numbers(topology).portable().key_by(|n| n % 2).tumbling_count(5).count().sink("end", sink::discard());
    });
    let absorbing = describe_layout(&storm, |topology| {
        let windows = add_numbers(topology).portable().key_by(|n| n % 2).tumbling(3_600 * SECOND);
        windows.ack_on_absorption().count().sink("end", sink::discard());
    });
    assert!(absorbing.is_ok());
}

#[test]
fn held_acks_are_rejected_if_window_needs_new_input_to_close() {
    let storm = Storm::new();
    let timed = |topology: &Topology, name| {
        let numbers = topology.spout(name, spout::iter(0..10u64).reliable());
        numbers.portable().event_time(|n| *n).key_by(|n| n % 2)
    };
    assert_rejected(&storm, "may need new input", |topology| {
        timed(topology, "a").follow_watermarks().tumbling(SECOND).count().sink("end", sink::discard());
    });
    assert_rejected(&storm, "may need new input", |topology| {
        timed(topology, "a").quiet_after(Duration::MAX).tumbling(SECOND).count().sink("end", sink::discard());
    });
    assert_rejected(&storm, "may need new input", |topology| {
        let other = timed(topology, "b").follow_watermarks();
        timed(topology, "a").tumbling(SECOND).join(other).sink("end", sink::discard());
    });
    assert_rejected(&storm, "can keep a tuple pending for 62s", |topology| {
        let other = timed(topology, "b").lag(60 * SECOND);
        timed(topology, "a").tumbling(SECOND).join(other).sink("end", sink::discard());
    });
    let allowed = describe_layout(&storm, |topology| {
        let windows = timed(topology, "a").follow_watermarks().tumbling(SECOND);
        windows.ack_on_absorption().count().sink("end", sink::discard());
        timed(topology, "b").tumbling(SECOND).join(timed(topology, "c")).sink("pairs", sink::discard());
    });
    assert!(allowed.is_ok(), "{allowed:?}");
}

#[test]
fn keyed_state_is_rejected_unless_its_loss_is_accepted() {
    for dedups in [true, false] {
        let build = |accepts: bool| {
            move |topology: &Topology| {
                let events = add_numbers(topology).portable().key_by(|n| n % 2).named("kept");
                let events = if accepts { events.accept_state_loss() } else { events };
                let kept =
                    if dedups { events.dedup(SECOND) } else { events.map_with_state(SECOND, |_: &mut u64, n| n) };
                kept.sink("end", sink::discard());
            }
        };
        assert_rejected(&Storm::new(), "`kept` would lose its state", build(false));
        assert_rejected(&Storm::new(), "add `.accept_state_loss()`", build(false));
        assert!(describe_layout(&Storm::new(), build(true)).is_ok());
    }
}

#[test]
fn held_acks_raise_max_pending_only_for_upstream_spouts() {
    let layout = Storm::new().layout(|| {
        let topology = Topology::new("test");
        add_numbers(&topology).portable().key_by(|n| n % 2).tumbling(SECOND).count().sink("end", sink::discard());
        topology.spout("untracked", spout::iter(0..)).portable().sink("other", sink::discard::<u64>());
        Ok(topology)
    });
    let pieces = serde_json::json!(layout.unwrap().pieces);
    assert!(pieces[0]["max_pending"].as_u64() > Some(1_000_000));
    assert_eq!((&pieces[2]["name"], &pieces[2]["max_pending"]), (&"untracked".into(), &64.into()));
}

#[test]
fn invalid_settings_are_rejected() {
    let cases = [
        (Storm::new().workers(0), "the number of workers is 0"),
        (Storm::new().max_pending(0), "max pending is 0"),
        (Storm::new().timeout(Duration::ZERO), "the timeout in seconds is 0"),
        (Storm::new().set("topology.acker.executors", 0), "must be 1 or more"),
        (Storm::new().set("topology.producer.batch.size", 100), "`set` cannot change it"),
        (Storm::new().config(Config::default().state_dir("state")), "state directory"),
    ];
    for (storm, reason) in cases {
        assert_rejected(&storm, reason, |topology| add_numbers(topology).sink("end", sink::discard()));
    }
}

#[test]
fn error_names_the_missing_storm_directory() {
    let directory = tempfile::tempdir().unwrap();
    let error = Storm::new().home(directory.path()).endpoints("test").unwrap_err().to_string();
    assert!(error.contains(&format!("{}/lib is missing", directory.path().display())), "{error}");
}
