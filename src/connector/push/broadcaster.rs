//! The fan-out of one path: its backlog, its clients' cursors, and the queue of clients to write to.
//!
//! An item schedules only the subscribers of its topic. Does no I/O and reads no clock.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, IoSlice};
use std::time::{Duration, Instant};

use bytes::Bytes;
use slab::Slab;

use super::backlog::Backlog;
use super::backlog::restore::ConsumedPositions;
use super::budget::TIMER_RESOLUTION;
use super::cursor::{Cursor, Mode, Scratch, Subscription};
use super::framing::{self, EventId, Item, Notice, Protocol, RunId};
use super::settings::{PathSettings, SlowClients};
use super::stats::PathStats;
use super::subscribe_request::{MAX_TOPICS, Start, SubscribeRequest};
use super::topics::WILDCARD;

#[derive(Debug, Default)]
pub(super) struct Broadcaster {
    pub(super) settings: PathSettings,
    /// The counters that are not derived from the backlog.
    pub(super) counts: PathStats,
    /// Whether the backlog outlives the run.
    pub(super) is_durable: bool,
    backlog: Backlog,
    cursors: Slab<Cursor>,
    /// The round-robin queue of cursors that have output and a writable socket.
    ready: VecDeque<usize>,
    /// The cursors whose socket is full.
    blocked: BTreeSet<usize>,
    /// The cursors between [`Broadcaster::defer_delivery`] and [`Broadcaster::start_delivery`].
    deferred: BTreeSet<usize>,
    scratch: Scratch,
    /// The notice that each client gets after its last item. Set when no more items will be published.
    end_notice: Option<Notice>,
}

impl Broadcaster {
    pub(super) fn new(run: RunId, settings: PathSettings) -> Self {
        Self { settings, backlog: Backlog::new(run, settings), ..Self::default() }
    }

    /// Replaces the backlog with that of a durable feed. Clients of the old one are closed, and can reconnect.
    pub(super) fn restore(&mut self, backlog: Backlog) {
        let ids: Vec<usize> = self.cursors.iter().map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| self.send_notice(id, &Notice::Aborted));
        (self.backlog, self.is_durable) = (backlog, true);
    }

    /// Returns the sequence number of the oldest item in the backlog.
    pub(super) fn get_first_seq(&self) -> u64 {
        self.backlog.first_seq
    }

    /// Returns the positions from which items would be held if all clients left now.
    pub(super) fn get_consumed_positions(&self) -> ConsumedPositions {
        let consumers = self.cursors.iter().map(|(_, cursor)| cursor).filter(|cursor| !cursor.is_passive);
        self.backlog.get_consumed_positions(consumers.flat_map(|cursor| {
            let advanced = cursor.subscriptions.iter().filter(|subscription| cursor.next > subscription.from);
            advanced.map(|subscription| (subscription.topic, cursor.next))
        }))
    }

    /// Appends `item` to the backlog. Returns false instead if that would evict an item that a client still needs.
    pub(super) fn publish(&mut self, item: &Item<'_>) -> bool {
        if !self.backlog.trim() {
            self.start_all_deliveries();
            return false;
        }
        let seq = self.backlog.get_head_seq();
        let topic = self.backlog.push(item);
        for topic in [topic, WILDCARD] {
            if self.backlog.topics[topic].waiting_cursors.is_empty() {
                continue;
            }
            for id in std::mem::take(&mut self.backlog.topics[topic].waiting_cursors) {
                let cursor = &mut self.cursors[id];
                if cursor.pin.is_none() && cursor.mode == Mode::Ring {
                    cursor.pin = Some(seq);
                    *self.backlog.get_pin_count_mut(seq) += 1;
                    self.schedule(id);
                }
            }
        }
        self.backlog.trim();
        true
    }

    /// Adds a client whose stream starts with the HTTP response `head`, and returns the id of its cursor.
    pub(super) fn join(
        &mut self,
        client_key: usize,
        protocol: Protocol,
        head: Bytes,
        options: &SubscribeRequest,
    ) -> usize {
        self.backlog.trim();
        self.counts.connections += 1;
        *self.counts.get_client_count_mut(protocol) += 1;
        let id = self.cursors.insert(Cursor::new(client_key, protocol, head, options));
        self.schedule(id);

        let (first, head) = (self.backlog.first_seq, self.backlog.get_head_seq());
        let requested_id = options.after.as_deref().map(EventId::parse);
        let resume = requested_id
            .flatten()
            .filter(|&id| id == self.backlog.to_event_id(id.seq) && id.seq < head)
            .map(|id| id.seq + 1);
        if requested_id.is_some() && resume.is_none() {
            self.send_notice(id, &Notice::Reset);
        }
        let topics = &self.backlog.topics;
        let evicted_seq = options.topics.iter().map(|name| topics.get_evicted_seq(name)).max().unwrap_or(0);
        let gap = resume.filter(|&next| next <= evicted_seq);
        if let Some(next) = gap {
            let has_wildcard = options.topics.iter().any(|name| topics.find(name) == Some(WILDCARD));
            self.send_notice(id, &Notice::Gap(has_wildcard.then(|| first - next)));
        }
        if self.cursors[id].mode == Mode::Closing {
            return id;
        }

        let from = resume.or(match options.start {
            Start::Held => None,
            Start::Now => Some(head),
            Start::Backlog => Some(first),
            Start::Latest => Some(1),
        });
        self.cursors[id].next = from.unwrap_or(first);
        if options.start == Start::Latest && (resume.is_none() || gap.is_some()) {
            self.cursors[id].mode = Mode::Retained { warn: protocol != Protocol::Plain && gap.is_none() };
        }
        options.topics.iter().for_each(|name| self.add_topic(id, name, from));
        if resume.is_none() {
            // Start all topics at one sequence number, so that the position sent here is valid for the whole stream.
            let cursor = &mut self.cursors[id];
            let start = cursor.list_positions().map(|(_, from)| from).min().unwrap_or(head);
            cursor.subscriptions.iter_mut().for_each(|subscription| subscription.from = start);
            self.send_notice(id, &Notice::Position(self.backlog.to_event_id(start - 1)));
        }
        self.update_schedule(id);
        id
    }

    /// Suspends delivery to a new client that is about to receive held items. Returns whether it was suspended.
    ///
    /// A client that disconnects before [`Broadcaster::start_delivery`] has received nothing, so the items are held
    /// again.
    pub(super) fn defer_delivery(&mut self, id: usize, options: &SubscribeRequest) -> bool {
        let cursor = &mut self.cursors[id];
        let is_first = options.start == Start::Held && options.after.is_none() && !cursor.is_passive;
        cursor.is_deferred = is_first && cursor.pin.is_some() && self.end_notice.is_none();
        cursor.is_deferred && self.deferred.insert(id)
    }

    pub(super) fn start_delivery(&mut self, id: usize) {
        if std::mem::take(&mut self.cursors[id].is_deferred) {
            self.deferred.remove(&id);
            self.schedule(id);
        }
    }

    fn start_all_deliveries(&mut self) {
        std::mem::take(&mut self.deferred).into_iter().for_each(|id| self.start_delivery(id));
    }

    /// Treats the items written to a client as not received. [`Broadcaster::leave`] must follow.
    pub(super) fn discard_progress(&mut self, id: usize) {
        self.cursors[id].next = 0;
    }

    pub(super) fn leave(&mut self, id: usize) {
        self.deferred.remove(&id);
        self.drop_topics(id, |_| true);
        self.set_pin(id, None);
        self.blocked.remove(&id);
        *self.counts.get_client_count_mut(self.cursors.remove(id).protocol) -= 1;
    }

    /// Executes a client's `subscribe` command. Named topics replace `*`, and `*` replaces named topics.
    pub(super) fn subscribe(&mut self, id: usize, names: Vec<String>) {
        let (cursor, topics) = (&self.cursors[id], &self.backlog.topics);
        let is_subscribed = |name: &str| cursor.list_positions().any(|(topic, _)| topics.find(name) == Some(topic));
        if cursor.subscriptions.len() + names.iter().filter(|name| !is_subscribed(name)).count() > MAX_TOPICS {
            return self.send_notice(id, &Notice::Refused(format!("a client may have at most {MAX_TOPICS} topics")));
        }
        if cursor.mode != Mode::Closing {
            names.iter().for_each(|name| self.add_topic(id, name, None));
            self.send_notice(id, &Notice::Subscribed(names));
            self.update_schedule(id);
        }
    }

    pub(super) fn unsubscribe(&mut self, id: usize, names: Vec<String>) {
        let slots: Vec<usize> = names.iter().filter_map(|name| self.backlog.topics.find(name)).collect();
        self.drop_topics(id, |topic| slots.contains(&topic) || slots.contains(&WILDCARD));
        self.send_notice(id, &Notice::Unsubscribed(names));
        self.update_schedule(id);
    }

    /// Subscribes to `name` from the item `from`, or else from the oldest held item.
    fn add_topic(&mut self, id: usize, name: &str, from: Option<u64>) {
        let topic = self.backlog.topics.find(name).unwrap_or_else(|| self.backlog.topics.get_or_insert(name));
        let cursor = &self.cursors[id];
        if cursor.list_positions().any(|(existing, _)| existing == topic) {
            return;
        }
        let held_from = match cursor.is_passive {
            true => self.backlog.find_held(topic, cursor.next),
            false => self.backlog.release_held(topic, cursor.next),
        };
        // The unsent items of a subscription that this one replaces must still be sent.
        let is_replaced = |existing: usize| existing == WILDCARD || topic == WILDCARD;
        let unsent = cursor
            .list_positions()
            .filter(|&(existing, _)| is_replaced(existing))
            .filter_map(|(topic, from)| self.backlog.find_oldest(topic, from));
        let from = from.or(unsent.chain(held_from).min()).unwrap_or(self.backlog.get_head_seq());
        // Count the new subscription first, or dropping the replaced ones would hold this topic's items again.
        self.backlog.topics[topic].subscriber_count += 1;
        self.backlog.topics[topic].consumer_count += usize::from(!cursor.is_passive);
        self.drop_topics(id, is_replaced);
        self.cursors[id].subscriptions.push(Subscription { topic, from });
    }

    fn drop_topics(&mut self, id: usize, is_selected: impl Fn(usize) -> bool) {
        let cursor = &mut self.cursors[id];
        for Subscription { topic, from } in cursor.subscriptions.extract_if(.., |existing| is_selected(existing.topic))
        {
            if !cursor.is_passive {
                self.backlog.remove_consumer(topic, if cursor.next > from { cursor.next } else { 0 });
            }
            let topics = &mut self.backlog.topics;
            topics[topic].subscriber_count -= 1;
            topics[topic].waiting_cursors.remove(&id);
            topics.remove_if_unused(topic);
        }
    }

    /// Queues `bytes`, which are written before the client's next item.
    pub(super) fn enqueue_frame(&mut self, id: usize, bytes: Bytes) {
        self.cursors[id].enqueue_frame(bytes);
        self.schedule(id);
    }

    pub(super) fn send_notice(&mut self, id: usize, notice: &Notice) {
        let protocol = self.cursors[id].protocol;
        self.counts.gaps += u64::from(matches!(notice, Notice::Gap(_)));
        self.cursors[id].has_ended |= *notice == Notice::End;
        self.counts.resets += u64::from(*notice == Notice::Reset);
        let frame = self.cursors[id].encode_notice(notice);
        if notice.closes_connection(protocol) { self.close(id, frame) } else { self.enqueue_frame(id, frame) }
    }

    /// Queues `last` as the client's final frame, and ends its subscriptions.
    pub(super) fn close(&mut self, id: usize, last: Bytes) {
        self.enqueue_frame(id, last);
        self.cursors[id].close();
        self.drop_topics(id, |_| true);
        self.set_pin(id, None);
    }

    pub(super) fn send_heartbeat(&mut self, id: usize) {
        let cursor = &mut self.cursors[id];
        if cursor.is_blocked {
            return;
        }
        let (protocol, head) = (cursor.protocol, self.backlog.get_head_seq());
        let is_idle = cursor.pin.is_none() && cursor.mode == Mode::Ring;
        if is_idle && protocol != Protocol::Plain && cursor.list_positions().any(|(_, from)| from < head) {
            // Other topics have advanced. Advance the client's id too, so that a later resume gets no false gap notice.
            cursor.next = head;
            self.send_notice(id, &Notice::Position(self.backlog.to_event_id(head - 1)));
        }
        self.enqueue_frame(id, framing::encode_heartbeat(protocol));
    }

    /// Ends the stream: each client gets `notice` and is closed after its last item.
    pub(super) fn end(&mut self, notice: &Notice) {
        if self.end_notice.is_some() {
            return;
        }
        self.end_notice = Some(notice.clone());
        self.start_all_deliveries();
        let ids: Vec<usize> = self.cursors.iter().map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| self.update_schedule(id));
    }

    /// Counts the items that are still held for a first client as dropped, unless the next run holds them too.
    pub(super) fn drop_held_items(&mut self) {
        if !self.is_durable {
            self.backlog.release_held(WILDCARD, u64::MAX);
        }
    }

    fn set_pin(&mut self, id: usize, pin: Option<u64>) {
        if let Some(old) = std::mem::replace(&mut self.cursors[id].pin, pin) {
            *self.backlog.get_pin_count_mut(old) -= 1;
        }
        if let Some(new) = pin {
            *self.backlog.get_pin_count_mut(new) += 1;
        }
    }

    /// Pins the client's next item and schedules a write, or registers it for the next item of its topics.
    fn update_schedule(&mut self, id: usize) {
        let cursor = &self.cursors[id];
        if cursor.mode == Mode::Ring {
            let next_unsent = cursor.find_next_unsent(&self.backlog);
            if let (None, Some(end_notice)) = (next_unsent, &self.end_notice) {
                return self.send_notice(id, &end_notice.clone());
            } else if next_unsent.is_none() {
                cursor
                    .list_positions()
                    .for_each(|(topic, _)| _ = self.backlog.topics[topic].waiting_cursors.insert(id));
            }
            self.set_pin(id, next_unsent);
        }
        let cursor = &self.cursors[id];
        let has_items = cursor.pin.is_some() && !cursor.is_deferred;
        if has_items || cursor.queued_bytes > 0 || matches!(cursor.mode, Mode::Retained { .. }) {
            self.schedule(id);
        }
    }

    fn schedule(&mut self, id: usize) {
        let cursor = &mut self.cursors[id];
        if !cursor.is_blocked && !std::mem::replace(&mut cursor.is_scheduled, true) {
            self.ready.push_back(id);
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Returns the key of the next client to write to. [`Broadcaster::write`] must follow.
    pub(super) fn pop_ready(&mut self) -> Option<usize> {
        loop {
            let id = self.ready.pop_front()?;
            if let Some(cursor) = self.cursors.get_mut(id)
                && std::mem::take(&mut cursor.is_scheduled)
                && !cursor.is_blocked
            {
                return Some(cursor.client_key);
            }
        }
    }

    /// Passes the client's unsent bytes, possibly none, to `write`. Returns the number that it accepted.
    pub(super) fn write(
        &mut self,
        id: usize,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let written = self.cursors[id].write(&mut self.backlog, &mut self.scratch, write);
        self.update_schedule(id);
        written.inspect(|&written| self.counts.bytes_sent += written as u64)
    }

    /// Marks the client's socket as full. It is not scheduled until [`Broadcaster::unblock`].
    pub(super) fn block(&mut self, id: usize) {
        self.cursors[id].is_blocked = true;
        self.blocked.insert(id);
        self.start_delivery(id);
    }

    pub(super) fn unblock(&mut self, id: usize) {
        if std::mem::take(&mut self.cursors[id].is_blocked) {
            self.blocked.remove(&id);
            self.schedule(id);
        }
    }

    pub(super) fn get_cursor(&self, id: usize) -> &Cursor {
        &self.cursors[id]
    }

    /// Charges the job's wait from `started_at` to `now` to each blocked client, unless all clients are blocked.
    pub(super) fn charge_wait(&mut self, started_at: Instant, now: Instant) {
        if self.blocked.len() < self.cursors.len() {
            self.blocked.iter().for_each(|&id| self.cursors[id].wait_time.add(started_at, now));
        }
    }

    /// Applies the slow-client policy after [`Broadcaster::publish`] has failed, given the `remaining` wait budget.
    /// Returns how long to wait, or `None` if there is no blocked client to wait for.
    ///
    /// One slow client may use only half of the budget, so that the other clients are not cut off right after it.
    pub(super) fn handle_slow_clients(&mut self, remaining: Duration, now: Instant) -> Option<Duration> {
        if self.blocked.is_empty() || self.backlog.trim() {
            return None;
        }
        let first = self.backlog.first_seq;
        let slow_ids: Vec<usize> =
            self.blocked.iter().copied().filter(|&id| self.cursors[id].pin == Some(first)).collect();
        if slow_ids.len() < *self.backlog.get_pin_count_mut(first) {
            return None;
        }
        let mut wait = None;
        for id in slow_ids {
            let cursor = &mut self.cursors[id];
            let allowance = remaining.saturating_sub(cursor.wait_time.get(now));
            match (self.settings.slow_client_policy, cursor.mode) {
                (SlowClients::Wait, _) if allowance >= TIMER_RESOLUTION => {
                    wait = Some(wait.unwrap_or(remaining).min(allowance / 2))
                }
                (SlowClients::SkipToLatest, mode) => {
                    cursor.mode = Mode::Retained { warn: cursor.protocol != Protocol::Plain };
                    self.set_pin(id, None);
                    if mode == Mode::Ring && self.cursors[id].latest_until <= first {
                        self.counts.skips += 1;
                        self.send_notice(id, &Notice::Skip);
                    }
                }
                _ => {
                    self.counts.cut_off += 1;
                    self.send_notice(id, &Notice::Cutoff(self.backlog.to_event_id(first - 1)));
                }
            }
        }
        wait
    }

    /// Updates the lag gauge. Scans only the clients that have unsent items.
    pub(super) fn measure_lag(&mut self) {
        let pinned_seqs = self.ready.iter().chain(&self.blocked).filter_map(|&id| self.cursors.get(id)?.pin);
        self.counts.lag = pinned_seqs.min().map_or(0, |oldest| self.backlog.get_head_seq() - oldest);
    }

    pub(super) fn read_stats(&self) -> PathStats {
        let head = self.backlog.get_head_seq();
        PathStats {
            published: head - 1 - self.backlog.restored_count,
            dropped: self.backlog.dropped,
            keys_forgotten: self.backlog.discarded_key_count,
            backlog_items: head - self.backlog.first_seq,
            backlog_bytes: self.backlog.bytes as u64,
            ..self.counts
        }
    }
}
