//! The sink's [`Handler`]: upgrades requests to streams, and does the sink's work in each iteration of the event loop.
//!
//! An iteration publishes new items and then writes to a bounded number of clients, so an ack never waits for a pass
//! over all of them. Under load, each write carries more items.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use mio::Registry;
use mio::event::Event;

use super::budget::{TIMER_RESOLUTION, WaitBudget};
use super::clients::Clients;
use super::feed::Feed;
use super::framing::Notice;
use super::router::{Admission, Router};
use super::settings::PortSettings;
use super::state::SinkState;
use crate::base::time::deadline_after;
use crate::http::server::{Action, CompleteRequest, Handler, UpgradedConnection};
use crate::http::{Auth, Cors, InputState, RESOURCE_METHODS, Reply, Request, Resource, ResourceMatch};

/// The limits on the writes for one path in one iteration.
const MAX_WRITES_PER_ITERATION: usize = 32;
const MAX_BYTES_PER_ITERATION: usize = 1 << 20;

/// Less than [`MAX_WRITES_PER_ITERATION`], so that items never queue behind heartbeats.
const MAX_HEARTBEATS_PER_ITERATION: usize = MAX_WRITES_PER_ITERATION / 2;

/// How often statistics are published while the event loop never blocks.
const STATS_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct SinkHandler {
    clients: Clients,
    new_feeds: Receiver<Feed>,
    wait_budget: WaitBudget,
    /// The start and the planned end of the job's current wait for slow clients, if it is waiting.
    wait: Option<Range<Instant>>,
    heartbeat_interval: Duration,
    next_heartbeat: Option<Instant>,
    /// The client keys that the current pass of heartbeats has not reached yet.
    heartbeat_keys: Range<usize>,
    next_stats_update: Instant,
}

impl SinkHandler {
    pub(super) fn new(settings: &PortSettings, state: Arc<SinkState>, new_feeds: Receiver<Feed>) -> Self {
        let router = Router { state, auth: settings.auth.clone(), ..Router::default() };
        Self {
            clients: Clients::new(router, settings),
            new_feeds,
            wait_budget: WaitBudget::new(settings.wait_budget),
            wait: None,
            heartbeat_interval: settings.heartbeat,
            next_heartbeat: None,
            heartbeat_keys: 0..0,
            next_stats_update: Instant::now(),
        }
    }

    /// Queues the next few heartbeats. All clients share one heartbeat timer, so it costs one wake-up per interval.
    fn send_heartbeats(&mut self, now: Instant) {
        if self.heartbeat_keys.is_empty() && self.next_heartbeat.is_some_and(|due_at| due_at <= now) {
            self.heartbeat_keys = self.clients.get_key_range();
            self.next_heartbeat = (self.clients.count() > 0).then(|| deadline_after(now, self.heartbeat_interval));
        }
        for _ in 0..MAX_HEARTBEATS_PER_ITERATION {
            let Some(key) = self.heartbeat_keys.find(|&key| self.clients.contains(key)) else { break };
            self.clients.send_heartbeat(key);
        }
    }

    /// Publishes the queued items of the feed at `index`, and writes to some of its clients.
    fn serve_feed(&mut self, index: usize, registry: &Registry) {
        let feed = &mut self.clients.feeds[index];
        feed.publish_batches();
        if !feed.paused_keys.is_empty() && feed.path.incoming.has_room() {
            self.clients.readable_keys.append(&mut feed.paused_keys);
        }
        let mut written_bytes = 0;
        for _ in 0..MAX_WRITES_PER_ITERATION {
            let Some(key) = self.clients.feeds[index].broadcaster.pop_ready() else { break };
            written_bytes += self.clients.write(key, registry);
            if written_bytes >= MAX_BYTES_PER_ITERATION {
                break;
            }
        }
    }

    /// Charges the wait since the last iteration to the budget, and decides whether to keep waiting.
    fn wait_for_slow_clients(&mut self) {
        let feeds = &mut self.clients.feeds;
        if self.wait.is_none() && !feeds.iter().any(Feed::is_blocked) {
            return;
        }
        let now = Instant::now();
        if let Some(Range { start: started_at, .. }) = self.wait.take() {
            self.wait_budget.charge(started_at, now);
            let waiting_feeds = feeds.iter_mut().filter(|feed| feed.is_waiting);
            waiting_feeds.for_each(|feed| feed.broadcaster.charge_wait(started_at, now));
        }
        let remaining = self.wait_budget.get_remaining(now);
        let timeouts = feeds.iter_mut().filter_map(|feed| {
            let timeout = if feed.is_blocked() { feed.broadcaster.handle_slow_clients(remaining, now) } else { None };
            feed.is_waiting = timeout.is_some();
            timeout
        });
        // The poll rounds its timeout up.
        let timeout = timeouts.min().map(|timeout| timeout.saturating_sub(TIMER_RESOLUTION).max(TIMER_RESOLUTION / 2));
        self.wait = timeout.map(|timeout| now..deadline_after(now, timeout));
    }

    fn publish_stats(&mut self) {
        for feed in self.clients.feeds.iter_mut().filter(|feed| feed.is_dirty) {
            feed.broadcaster.measure_lag();
            feed.publish_stats();
            feed.is_dirty = false;
        }
        *self.clients.router.state.waited.lock() = self.wait_budget.total_wait;
        self.next_stats_update = self.clients.now + STATS_INTERVAL;
    }
}

impl Handler for SinkHandler {
    type Route = Option<ResourceMatch>;
    type Upgrade = Admission;

    fn route(&mut self, request: &Request<'_>, cors: &Cors) -> Result<Self::Route, Reply> {
        let resources = &self.clients.router.state.resources;
        if request.method() == "OPTIONS" {
            let probe = resources.find_options_probe(request, RESOURCE_METHODS);
            return probe.map(Some).ok_or_else(|| cors.build_preflight_reply(request, RESOURCE_METHODS));
        }
        match resources.find(request) {
            Some(_) if !matches!(request.method(), "GET" | "HEAD") => {
                Err(Reply::text(405, "this is a sink; use GET").header("Allow", RESOURCE_METHODS))
            }
            found => Ok(found),
        }
    }

    fn handle(&mut self, found: Self::Route, request: CompleteRequest<'_>) -> Action<Admission> {
        let path_pattern = match found {
            None => None,
            Some(ResourceMatch { resource: Resource::Feed(_), path_pattern, .. }) => path_pattern,
            Some(found) => {
                let resources = &self.clients.router.state.resources;
                return resources.serve(found, &request, &Auth::default(), InputState::Accepting);
            }
        };
        let request = request.view().with_path_pattern(path_pattern.as_ref());
        match self.clients.router.route(&request, &self.clients.feeds) {
            Ok((head, admission)) => Action::Upgrade(head, admission),
            Err(reply) => Action::Respond(reply),
        }
    }

    fn upgrade(&mut self, admission: Admission, connection: UpgradedConnection, registry: &Registry) {
        if !self.clients.feeds[admission.feed_index].poll_loaded() {
            return self.clients.waiting_clients.push_back((admission, connection));
        }
        self.next_heartbeat.get_or_insert(deadline_after(self.clients.now, self.heartbeat_interval));
        self.clients.add(admission, connection, registry);
    }

    fn count_upgraded_connections(&self) -> usize {
        self.clients.count() + self.clients.waiting_clients.len()
    }

    fn on_upgraded_event(&mut self, key: usize, event: &Event) -> bool {
        self.clients.handle_event(key, event)
    }

    fn serve_closing(&mut self, key: usize) {
        self.clients.read_unless_scheduled(key);
    }

    fn has_work(&self) -> bool {
        !self.clients.readable_keys.is_empty()
            || !self.heartbeat_keys.is_empty()
            || self.clients.feeds.iter().any(Feed::has_work)
    }

    fn prepare_poll(&mut self, _: &Registry, may_block: bool) -> io::Result<Option<Instant>> {
        if may_block || self.clients.now >= self.next_stats_update {
            self.publish_stats();
        }
        let deadlines = [self.clients.get_deadline(), self.next_heartbeat, self.wait.as_ref().map(|wait| wait.end)];
        Ok(deadlines.into_iter().flatten().min())
    }

    fn begin_iteration(&mut self, now: Instant) {
        for feed in self.new_feeds.try_iter() {
            self.clients.router.streams.insert(&feed.path.name, self.clients.feeds.len());
            self.clients.feeds.push(feed);
        }
        self.clients.now = now;
    }

    fn end_iteration(&mut self, now: Instant, registry: &Registry) -> io::Result<()> {
        // Remove them one at a time, because adding a client can disconnect the principals of the others.
        for _ in 0..self.clients.waiting_clients.len() {
            let Some((admission, connection)) = self.clients.waiting_clients.pop_front() else { break };
            self.upgrade(admission, connection, registry);
        }
        self.clients.read_scheduled();
        self.clients.expire_deadlines(registry);
        self.send_heartbeats(now);
        (0..self.clients.feeds.len()).for_each(|index| self.serve_feed(index, registry));
        self.wait_for_slow_clients();
        Ok(())
    }

    fn on_stop(&mut self) {
        self.clients.feeds.iter_mut().for_each(|feed| _ = feed.end_notice.get_or_insert(Notice::Aborted));
        // A short job can start and end between two iterations.
        self.clients.waiting_clients.retain(|(admission, _)| self.clients.feeds[admission.feed_index].poll_loaded());
        self.clients.begin_shutdown();
    }

    fn on_exit(&mut self) {
        self.clients.cut_off_all();
        for feed in &mut self.clients.feeds {
            feed.broadcaster.drop_held_items();
            feed.is_dirty = true;
        }
        self.publish_stats();
    }
}
