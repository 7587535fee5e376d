//! Builds and opens the tasks of a topology's stages, and assigns them to workers.

use std::sync::Arc;

use super::Stage;
use super::checkpoint_coordinator::CheckpointCoordinator;
use super::handle::StageMetrics;
use super::origins::OriginMap;
use super::worker::{TaskSlot, Worker};
use crate::ack::FailureHandler;
use crate::api::context::ExternalWaker;
use crate::api::control::Control;
use crate::api::placement::Placement;
use crate::api::settings::Settings;
use crate::base::dataflow::{Downstream, StageGraph};
use crate::base::time::Clock;
use crate::checkpoint::{CheckpointRegistry, TaskKind};
use crate::dead_letter::{self, DeadLetterQueue, Mailbox, Record};
use crate::metrics::TaskMetrics;
use crate::storage::Directory;
use crate::sync::notifier::TaskNotifier;
use crate::{Config, Context, Error, Idle, JobHandle, Pin};

/// The dead-letter queue of a topology, and the records to redeliver when its job starts.
#[derive(Default)]
pub(crate) struct DeadLetterSetup {
    pub(crate) queue: Arc<DeadLetterQueue>,
    pub(crate) to_redeliver: Vec<Record>,
}

/// A job whose tasks are open but not yet assigned to workers.
pub(crate) struct Plan {
    name: String,
    clock: Clock,
    pub(crate) control: Arc<Control>,
    placement: Arc<Placement>,
    stages: Vec<OpenedStage>,
    /// With a state directory, the task that writes checkpoints.
    coordinator: Option<TaskSlot>,
}

struct OpenedStage {
    slots: Vec<TaskSlot>,
    stage_metrics: StageMetrics,
    fused_to: Option<usize>,
    blocking: bool,
}

impl Plan {
    pub(crate) fn new(
        name: String,
        stages: Vec<Stage>,
        dead_letters: DeadLetterSetup,
        config: &Config,
        clock: Clock,
    ) -> Result<Self, Error> {
        config.validate()?;
        let placement = Arc::new(Placement::detect(config.cores.as_deref(), config.pinning)?);
        let names: Vec<_> = stages.iter().map(|stage| &*stage.name).collect();
        let open_directory = |dir| Directory::open(dir, &config.state, &names).map(Arc::new);
        let directory = config.state.dir.as_deref().map(open_directory).transpose()?;
        let registry = directory.as_ref().map(|directory| CheckpointRegistry::new(directory.checkpoint_id));
        let notifiers = stages.iter().flat_map(|stage| &stage.notifiers);
        let notifiers = notifiers.chain(registry.iter().map(|registry| &registry.coordinator)).cloned().collect();
        let graph = StageGraph(stages.iter().map(|stage| (stage.name.clone(), stage.inputs.clone())).collect());
        let control = Control::new(notifiers, graph, dead_letters.queue, clock.now());
        control.dead_letters.start(directory.is_some());
        let context = |stage: &Arc<str>, index, count, notifier: Arc<TaskNotifier>| {
            let metrics = TaskMetrics::new(stage, &control.incidents);
            Context {
                downstream: Downstream::default(),
                input_origins: Vec::new(),
                origin: None,
                mailbox: Mailbox::new(notifier.clone()),
                external_waker: ExternalWaker::new(notifier.clone()),
                is_producer: false.into(),
                index,
                count,
                tick: None,
                outage_timeout: config.outage_timeout,
                idempotency_keys: config.state.idempotency_keys,
                notifier,
                failures: FailureHandler::new(&metrics, &control.failure_state),
                metrics,
                control: control.clone(),
                placement: placement.clone(),
                directory: directory.clone(),
                checkpoint_handle: None,
                is_feed_stage: false,
            }
        };
        let mut coordinator = registry.clone().zip(directory.clone()).map(|(registry, directory)| {
            let cx = context(&"checkpoints".into(), 0, 1, registry.coordinator.clone());
            TaskSlot::new((Box::new(CheckpointCoordinator::new(registry, directory, &stages, &cx, clock.now())), cx))
        });
        let max_shuffle_width = stages
            .iter()
            .filter(|stage| stage.has_shuffled_input)
            .map(|stage| stage.notifiers.len())
            .fold(1, usize::max);
        let Config { batch_size, debug, outage_timeout, .. } = *config;
        let is_local = stages.iter().all(|stage| stage.share.is_none());
        let settings = Settings { batch_size, widest: max_shuffle_width, debug, outage_timeout, is_local, clock };

        let (mut built, origins, has_stream) = (Vec::new(), OriginMap::new(&stages), control.dead_letters.has_stream());
        for Stage { name, notifiers, inputs, channels, fused_to, blocking, share, downstream, build, .. } in stages {
            let (first, count) = share.unwrap_or((0, notifiers.len()));
            let is_producer = has_stream && !control.stage_graph.leads_to(dead_letter::STAGE, &name);
            let is_spout = inputs.is_empty();
            let kind = match (is_spout, blocking) {
                (false, _) => TaskKind::Bolt,
                (true, false) => TaskKind::Spout,
                (true, true) => TaskKind::BlockingSpout,
            };
            let contexts = (first..).zip(notifiers).map(|(index, notifier)| {
                let (input_origins, origin) = origins.get(&notifier);
                let checkpoint_handle =
                    registry.as_ref().map(|registry| registry.add_task((index, count), kind, &notifier));
                let cx = context(&name, index, count, notifier);
                control.dead_letters.add_task(&name, &cx.mailbox, is_spout, is_producer);
                Context { downstream, input_origins, origin, is_producer: is_producer.into(), checkpoint_handle, ..cx }
            });
            let contexts: Vec<_> = contexts.collect();
            let task_metrics = contexts.iter().map(|cx| cx.metrics.clone()).collect();
            let slots = build(&contexts, settings)?.into_iter().zip(contexts).map(TaskSlot::new).collect();
            let stage_metrics = StageMetrics { name, inputs, channels, task_metrics, cores: vec![None; count] };
            built.push(OpenedStage { slots, stage_metrics, fused_to, blocking });
        }
        coordinator.iter_mut().try_for_each(TaskSlot::open)?;
        if let Some(record) = control.dead_letters.redeliver(dead_letters.to_redeliver).first() {
            let Record { id, origin, .. } = record;
            return Err(Error::config(format!(
                "dead letter {id} cannot be redelivered: the topology has no stage `{origin}` that accepts it"
            )));
        }
        open_tasks(&mut built, directory.as_deref(), &control, clock)?;
        Ok(Self { name, clock, control, placement, stages: built, coordinator })
    }

    /// Assigns the tasks round-robin to one worker for each core. Call it after `open`, where connectors reserve cores.
    pub(super) fn assign_to_workers(mut self, config: &Config) -> (JobHandle, Vec<Worker>) {
        let mut cores = self.placement.get_worker_cores();
        cores.truncate(config.workers.unwrap_or(usize::MAX));
        let idle = |may_spin| if may_spin || config.idle == Idle::Spin { config.idle } else { Idle::Park };
        let worker = |pin, idle| Worker::new(pin, idle, &self.control, self.clock);
        let mut workers: Vec<_> = cores.iter().map(|&(pin, may_spin)| worker(pin, idle(may_spin))).collect();
        let (mut stage_workers, mut round_robin) = (Vec::<Vec<usize>>::new(), (0..cores.len()).cycle());
        for OpenedStage { slots, stage_metrics, fused_to, blocking } in &mut self.stages {
            let worker_indexes = match fused_to {
                Some(stage) => stage_workers[*stage].clone(),
                None if *blocking => {
                    workers.extend(slots.iter().map(|_| worker(Pin::default(), Idle::Park)));
                    (workers.len() - slots.len()..workers.len()).collect()
                }
                None => round_robin.by_ref().take(slots.len()).collect(),
            };
            stage_metrics.cores = worker_indexes.iter().map(|&index| workers[index].pin.core()).collect();
            slots.drain(..).zip(&worker_indexes).for_each(|(slot, &index)| workers[index].add(slot));
            stage_workers.push(worker_indexes);
        }
        workers.retain(Worker::has_tasks);
        workers.extend(self.create_coordinator_worker());
        (self.into_handle(workers.len()), workers)
    }

    /// Moves the checkpoint coordinator to a dedicated, unpinned worker.
    fn create_coordinator_worker(&mut self) -> Option<Worker> {
        let coordinator = self.coordinator.take()?;
        let mut worker = Worker::new(Pin::default(), Idle::Park, &self.control, self.clock);
        worker.add(coordinator);
        Some(worker)
    }

    /// Assigns all tasks to one worker that the caller steps. The coordinator gets its own, unless the clock is
    /// virtual.
    pub(crate) fn assign_to_one_worker(mut self) -> (JobHandle, Worker, Option<Worker>) {
        let coordinator = if self.clock.is_virtual() { None } else { self.create_coordinator_worker() };
        let mut worker = Worker::new(Pin::default(), Idle::Park, &self.control, self.clock);
        let slots = self.stages.iter_mut().flat_map(|stage| stage.slots.drain(..));
        slots.chain(self.coordinator.take()).for_each(|slot| worker.add(slot));
        (self.into_handle(1 + usize::from(coordinator.is_some())), worker, coordinator)
    }

    fn into_handle(mut self, workers: usize) -> JobHandle {
        self.control.shutdown.update(|shutdown| shutdown.running_workers = workers);
        let stage_metrics = self.stages.into_iter().map(|stage| stage.stage_metrics).collect();
        JobHandle::new(self.name, self.clock.read(), self.control, stage_metrics)
    }
}

/// Opens every task, sinks first, so that no spout accepts an item for a job that then fails to start.
fn open_tasks(
    stages: &mut [OpenedStage],
    directory: Option<&Directory>,
    control: &Control,
    mut clock: Clock,
) -> Result<(), Error> {
    let opened = stages.iter_mut().rev().try_for_each(|stage| TaskSlot::open_all(&mut stage.slots));
    let Err(error) = opened.and_then(|()| directory.map_or(Ok(()), Directory::start)) else {
        return Ok(());
    };
    control.abort(Error::config("the job did not start"), clock.read());
    // Ignore errors from `close`, so that the error that failed the start is reported.
    stages.iter_mut().flat_map(|stage| &mut stage.slots).for_each(|slot| _ = slot.close(&mut clock));
    Err(error)
}
