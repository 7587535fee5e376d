//! The core of a subscriber or a spout: the state that the pull, ack and lease threads share with the consumers.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::applied_ids::AppliedIds;
use super::lease_table::{LeaseOutcome, LeaseTable, PendingAck};
use super::ordering::LeaseId;
use super::settings::{AckHook, Settings};
use crate::connector::pubsub::name::Name;
use crate::connector::pubsub::rpc_client::{Endpoint, RpcClient, spawn};
use crate::connector::pubsub::{Error, Received, SubscriberStats, SubscriptionSettings, limits};

/// Pulling pauses while this many acks and nacks are unsent.
const MAX_UNSENT_ACKS: usize = 100_000;

pub(super) struct SubscriberCore {
    pub(super) name: Name,
    pub(super) settings: Settings,
    pub(super) on_ack: Option<AckHook>,
    /// Pulls have connections of their own, so that a stop can cancel them and still send its acks.
    pub(super) pulls: RpcClient,
    pub(super) acks: RpcClient,
    pub(super) leases: RpcClient,
    /// The subscription's settings, once they have been requested. `None` if they could not be read.
    pub(super) subscription: OnceLock<Option<SubscriptionSettings>>,
    /// The waker of the spout's task. `None` for a subscriber, whose handler threads wait on `consumers`.
    waker: Option<Waker>,
    /// Records each confirmed ack. Set only for a spout with a stateful stage downstream.
    pub(super) applied_ids: Option<Arc<Mutex<AppliedIds>>>,
    pub(super) state: Mutex<State>,
    consumers: Condvar,
    /// Pullers wait here for capacity, and on `poll_delay` between pulls.
    pub(super) pullers: Condvar,
    pub(super) poll_delay: Condvar,
    pub(super) ack_threads: Condvar,
    pub(super) lease_thread: Condvar,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) table: LeaseTable,
    /// Messages that the pulls in flight have requested.
    pub(super) requested_count: usize,
    pub(super) puller_count: usize,
    /// When the latest pull began.
    pub(super) last_pull: Option<Instant>,
    /// The mean size of the last reply's messages, to estimate how many more fit. 0 before the first.
    pub(super) message_bytes: usize,
    /// Whether the last reply had all the messages that were asked for, so that the next is likely to have some.
    pub(super) has_backlog: bool,
    /// Whether any message has been admitted for in-order delivery by ordering key. If so, acks are batched for
    /// `SHORT_LINGER` instead of `ACK_LINGER`.
    pub(super) has_keys: bool,
    /// The batches of acks to retry, each with the time at which its retry is due.
    pub(super) ack_retries: VecDeque<(Instant, Vec<PendingAck>)>,
    /// Whether an ack thread is waiting for the linger deadline, so that more acks share its request.
    pub(super) is_lingering: bool,
    /// Whether the lease thread waits with no timeout.
    pub(super) is_lease_thread_idle: bool,
    pub(super) stopped_at: Option<Instant>,
    pub(super) error: Option<Error>,
}

impl State {
    /// Whether no message is held and none can still arrive.
    pub(super) fn is_drained(&self) -> bool {
        self.stopped_at.is_some() && self.puller_count == 0 && self.table.stats.outstanding == 0
    }

    /// How many messages the next pull may ask for. It is 0 until a fifth of the capacity is free, so that pulls are
    /// not tiny.
    pub(super) fn get_pull_size(&self, settings: &Settings) -> usize {
        let held = &self.table.stats;
        let taken = held.outstanding + self.requested_count;
        let by_count = settings.max_messages.saturating_sub(taken);
        let free_bytes = settings.max_bytes.saturating_sub(held.outstanding_bytes);
        let by_bytes = free_bytes.div_ceil(self.message_bytes.max(1)).saturating_sub(self.requested_count);
        let max_per_pull = settings.max_messages.div_ceil(settings.pullers).min(limits::REQUEST_MESSAGES);
        // Until the message size is known, each pull could exceed the byte limit by a whole reply.
        let is_size_unknown =
            self.message_bytes == 0 && self.requested_count >= max_per_pull.saturating_mul(settings.initial_pullers);
        if is_size_unknown || by_count < max_per_pull / 5 || free_bytes < settings.max_bytes / 5 {
            return 0;
        }
        let retries = self.ack_retries.iter().map(|(_, pending_acks)| pending_acks.len());
        let unsent_count =
            self.table.acks.len() + self.table.nacks.values().map(VecDeque::len).chain(retries).sum::<usize>();
        if unsent_count >= MAX_UNSENT_ACKS {
            0
        } else {
            max_per_pull.min(by_count).min(by_bytes).min(self.table.count_remaining_acks().saturating_sub(taken))
        }
    }
}

impl SubscriberCore {
    pub(super) fn start(
        endpoint: &Arc<Endpoint>,
        name: Name,
        settings: Settings,
        on_ack: Option<AckHook>,
        waker: Option<Waker>,
        applied_ids: Option<Arc<Mutex<AppliedIds>>>,
    ) -> Result<Arc<Self>, Error> {
        let table = LeaseTable::new(settings, on_ack.is_some());
        let state =
            State { table, stopped_at: (settings.stop_after == Some(0)).then(Instant::now), ..State::default() };
        let core = Arc::new(Self {
            name,
            settings,
            on_ack,
            pulls: RpcClient::new(endpoint),
            acks: RpcClient::new(endpoint),
            leases: RpcClient::new(endpoint),
            subscription: OnceLock::new(),
            waker,
            applied_ids,
            state: Mutex::new(state),
            consumers: Condvar::new(),
            pullers: Condvar::new(),
            poll_delay: Condvar::new(),
            ack_threads: Condvar::new(),
            lease_thread: Condvar::new(),
            threads: Mutex::new(Vec::new()),
        });
        core.add_threads("lease", 1, Self::run_lease_thread)?;
        core.add_threads("ack", settings.pullers + 1, Self::run_ack_thread)?;
        core.add_threads("pull", settings.pullers, Self::run_pull_thread)?;
        Ok(core)
    }

    /// Starts threads that [`join`](Self::join) will wait for. If one cannot be started, the subscriber stops.
    pub(super) fn add_threads(
        self: &Arc<Self>,
        role: &str,
        count: usize,
        run: impl Fn(&Self) + Clone + Send + 'static,
    ) -> Result<(), Error> {
        for _ in 0..count {
            let (core, run) = (self.clone(), run.clone());
            let thread = spawn(role, move || run(&core)).inspect_err(|_| {
                self.stop();
                drop(self.join());
            })?;
            self.threads.lock().push(thread);
        }
        Ok(())
    }

    /// Settles a handler thread's previous message, and waits for its next. `None` means that the thread should end.
    pub(super) fn settle_and_take(&self, done: Option<(LeaseId, LeaseOutcome)>) -> Option<(LeaseId, Received)> {
        let mut now = Instant::now();
        let mut state = self.state.lock();
        if let Some((lease_id, outcome)) = done {
            state.table.settle(lease_id, outcome, now);
        }
        loop {
            let next = state.table.take(now);
            self.notify_waiters(&mut state);
            if next.is_some() || state.stopped_at.is_some() {
                return next;
            }
            self.consumers.wait(&mut state);
            now = Instant::now();
        }
    }

    /// Takes up to `max_count` messages without blocking, and returns whether more can come.
    pub(super) fn take(&self, max_count: usize, messages: &mut Vec<(LeaseId, Received)>) -> Result<bool, Error> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        messages.extend(std::iter::from_fn(|| state.table.take(now)).take(max_count));
        self.notify_waiters(&mut state);
        state.error.clone().map_or(Ok(state.stopped_at.is_none()), Err)
    }

    /// Applies `change` to the lease table at the current time, and wakes the threads that then have work.
    pub(super) fn update_table(&self, change: impl FnOnce(&mut LeaseTable, Instant)) {
        let mut state = self.state.lock();
        change(&mut state.table, Instant::now());
        self.notify_waiters(&mut state);
    }

    /// Settles messages that were taken.
    pub(super) fn settle(&self, lease_ids: impl IntoIterator<Item = LeaseId>, outcome: LeaseOutcome) {
        self.update_table(|table, now| lease_ids.into_iter().for_each(|lease_id| table.settle(lease_id, outcome, now)));
    }

    /// Wakes each thread that `state` now has work for. A notification with no waiter is cheap.
    pub(super) fn notify_waiters(&self, state: &mut State) {
        if state.stopped_at.is_none() && state.table.count_remaining_acks() == 0 {
            state.stopped_at = Some(Instant::now());
        }
        if state.stopped_at.is_some() {
            state.table.release_queued(Instant::now());
            for waiters in [&self.consumers, &self.pullers, &self.poll_delay, &self.ack_threads, &self.lease_thread] {
                waiters.notify_all();
            }
            return self.wake_task();
        }
        if state.table.has_ready() {
            self.consumers.notify_one();
            self.wake_task();
        }
        if state.get_pull_size(&self.settings) > 0 {
            self.pullers.notify_one();
        }
        if self.needs_ack_thread(state) {
            self.ack_threads.notify_one();
        }
        if !state.table.nacks.is_empty() || (state.is_lease_thread_idle && state.table.stats.outstanding > 0) {
            self.lease_thread.notify_one();
        }
    }

    fn wake_task(&self) {
        if let Some(waker) = &self.waker {
            waker.wake_by_ref();
        }
    }

    /// Stops pulling, and nacks the queued messages. Messages that were taken are still extended and acked.
    pub(super) fn stop(&self) {
        let mut state = self.state.lock();
        state.stopped_at.get_or_insert_with(Instant::now);
        self.notify_waiters(&mut state);
    }

    /// Stops, nacks even the messages that were taken, and waits for that until `deadline`.
    pub(super) fn abort(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.table.release_all(Instant::now());
        state.stopped_at.get_or_insert_with(Instant::now);
        self.notify_waiters(&mut state);
        drop(state);
        if let Some(deadline) = deadline {
            // Nacks are sent only once the pulls have ended, so those get half of the time.
            let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
            for (rpc, cancel_at) in [(&self.pulls, halfway), (&self.leases, deadline), (&self.acks, deadline)] {
                while Instant::now() < cancel_at && !self.is_finished() {
                    std::thread::sleep(Duration::from_millis(2));
                }
                rpc.transport.cancel();
            }
        }
        self.join()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.threads.lock().iter().all(JoinHandle::is_finished)
    }

    /// Waits for every thread, unless the caller is one of them.
    pub(super) fn join(&self) -> Result<(), Error> {
        let threads = std::mem::take(&mut *self.threads.lock());
        if threads.iter().all(|thread| thread.thread().id() != std::thread::current().id()) {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
        self.state.lock().error.clone().map_or(Ok(()), Err)
    }

    pub(super) fn get_stats(&self) -> SubscriberStats {
        let (state, rpc_clients) = (self.state.lock(), [&self.pulls, &self.acks, &self.leases]);
        // With no lease to extend, no request would clear an old extension error, so ignore it.
        let lease_outage = || self.leases.get_outage().filter(|_| state.table.stats.outstanding > 0);
        let outage = self.pulls.get_outage().or_else(|| self.acks.get_outage()).or_else(lease_outage);
        SubscriberStats {
            requests: rpc_clients.iter().map(|rpc| rpc.request_count.get()).sum(),
            transient_errors: rpc_clients.iter().map(|rpc| rpc.transient_error_count.get()).sum(),
            outage: state.error.clone().or(outage),
            ..state.table.stats.clone()
        }
    }
}
