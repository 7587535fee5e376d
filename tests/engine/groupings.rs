use std::collections::{BTreeMap, BTreeSet};

use spoutline::{Bolt, Config, Context, Outcome, Output, Stream, Topology, sink, spout};

use crate::support::*;

/// Emits each tuple with the index of the task that received it.
#[derive(Clone, Default)]
struct TaskIndexTagger(usize);

impl<T: Send + 'static> Bolt<T> for TaskIndexTagger {
    type Out = (T, usize);

    fn open(&mut self, cx: &mut Context) -> Outcome {
        assert_eq!(cx.task_count(), 4);
        self.0 = cx.task_index();
        Ok(())
    }

    fn execute(&mut self, item: T, out: &mut Output<(T, usize)>) -> Outcome {
        out.emit((item, self.0));
        Ok(())
    }
}

/// Routes `0..10_000` to four tasks with `group`, and returns the sorted `(tuple, task index)` pairs.
fn collect_routes(group: impl FnOnce(Stream<u64>) -> Stream<u64>) -> Vec<(u64, usize)> {
    let (tagged, collect) = sink::collect();
    let topology = Topology::new("test");
    group(topology.spout("numbers", spout::iter(0..10_000)))
        .tasks(4)
        .bolt("tag", TaskIndexTagger::default())
        .sink("end", collect);
    run(topology).unwrap();
    sorted(tagged.take())
}

fn tasks_by_key(routes: &[(u64, usize)], keys: u64) -> Vec<BTreeSet<usize>> {
    assert!(routes.iter().map(|(n, _)| *n).eq(0..10_000));
    let mut tasks = BTreeMap::<_, BTreeSet<_>>::new();
    routes.iter().for_each(|&(n, task)| _ = tasks.entry(n % keys).or_default().insert(task));
    tasks.into_values().collect()
}

#[test]
fn shuffle_gives_every_task_both_odd_and_even_numbers() {
    assert_eq!(
        tasks_by_key(&collect_routes(Stream::shuffle), 2),
        [BTreeSet::from([0, 1, 2, 3]), BTreeSet::from([0, 1, 2, 3])]
    );
}

#[test]
fn local_or_shuffle_starts_on_the_senders_worker() {
    let (threads, collect) = sink::collect();
    let (input, spout) = spout::input(1);
    let topology = Topology::new("test");
    let get_thread_id = || std::thread::current().id();
    let sent = topology.spout("in", spout).map(move |()| get_thread_id());
    sent.local_or_shuffle().tasks(4).map(move |sender| sender == get_thread_id()).sink("end", collect);
    let job = topology.start(Config::default().workers(2)).unwrap();
    wait_for(|| job.report().stages.iter().all(|stage| stage.turns >= stage.cores.len() as u64));
    (0..20).for_each(|_| input.send_with_receipt(()).unwrap().wait().unwrap());
    assert_eq!(threads.take(), [true; 20]);
}

#[test]
fn shuffle_skips_a_blocked_task() {
    let (release, released) = crossbeam_channel::bounded::<()>(0);
    let (seen, collect) = sink::collect();
    let bolts = [Some(released), None].map(|blocker| {
        create_bolt(move |n: u32, out| {
            blocker.iter().for_each(|blocker| _ = blocker.recv());
            out.emit(n);
            Ok(())
        })
    });
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..1_000)).shuffle().blocking().bolts("work", bolts).sink("end", collect);
    let job = start(topology);
    wait_for(|| job.report().stages[2].received >= 992);
    drop(release);
    join(job).unwrap();
    assert_eq!(sorted(seen.take()), (0..1_000).collect::<Vec<_>>());
}

#[test]
fn a_few_slow_tuples_are_spread_over_all_tasks() {
    let barrier = std::sync::Arc::new(std::sync::Barrier::new(4));
    let topology = Topology::new("test");
    let waiting_sink = sink::for_each(move |_| _ = barrier.wait());
    topology.spout("four", spout::iter(0..4)).tasks(4).blocking().sink("meet", waiting_sink);
    run(topology).unwrap();
}

#[test]
fn by_key_keeps_a_key_on_one_task_and_spreads_keys_evenly() {
    let by_string = |stream: Stream<u64>| stream.by_key(|n| format!("user-{}", n % 1_000));
    for routes in [
        collect_routes(|stream| stream.by_key(|n| n % 1_000)),
        collect_routes(|s| s.by_key(|n| (n % 1_000) << 40)),
        collect_routes(by_string),
    ] {
        assert!(tasks_by_key(&routes, 1_000).iter().all(|tasks| tasks.len() == 1));
        for task in 0..4 {
            assert!((2_000..3_000).contains(&routes.iter().filter(|route| route.1 == task).count()));
        }
    }
}

#[test]
fn borrowed_and_owned_keys_route_identically() {
    assert_eq!(collect_routes(|stream| stream.by_key_ref(|n| n)), collect_routes(|stream| stream.by_key(|n| *n)));
}

#[test]
fn partial_key_splits_a_hot_key_evenly_over_two_tasks() {
    let routes = collect_routes(|stream| stream.partial_key(|_| "hot"));
    assert_eq!(tasks_by_key(&routes, 1)[0].len(), 2);
    assert_eq!(routes.iter().filter(|route| route.1 == routes[0].1).count(), 5_000);
}

#[test]
fn all_global_direct_and_custom_route_to_expected_tasks() {
    let expect = |tasks: fn(u64) -> Vec<usize>| -> Vec<_> {
        (0..10_000).flat_map(|n| tasks(n).into_iter().map(move |task| (n, task))).collect()
    };
    assert_eq!(collect_routes(Stream::all), expect(|_| vec![0, 1, 2, 3]));
    assert_eq!(collect_routes(Stream::global), expect(|_| vec![0]));
    assert_eq!(
        collect_routes(|stream| stream.direct(|n, tasks| *n as usize % tasks)),
        expect(|n| vec![n as usize % 4])
    );
    let first_few = |stream: Stream<u64>| stream.custom(|n, _, tasks| tasks.extend(0..*n as usize % 3));
    assert_eq!(collect_routes(first_few), expect(|n| (0..n as usize % 3).collect()));
}

#[test]
fn out_of_range_task_index_stops_the_job() {
    let topology = Topology::new("test");
    topology.spout("numbers", spout::iter(0..3)).direct(|n, _| *n).tasks(2).sink("end", sink::discard());
    let error = run(topology).unwrap_err().to_string();
    assert_eq!(error, "stage `numbers`: its grouping returned task index 2, but the next stage has 2 tasks");
}
