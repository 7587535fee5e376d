//! The backlog: a ring buffer of items with sequence numbers, framed once for each protocol and bounded in items and
//! bytes.
//!
//! An item that is evicted while it is the latest of its key is *retained*, like an MQTT retained message, under a
//! separate limit. Items published while their topic has no *consumer* (a subscriber that is not passive) can be *held*
//! for its first one. The *head* is the sequence number of the next item. Does no I/O and reads no clock.

pub(super) mod restore;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use slab::Slab;

use super::chunked_buffer::ChunkedBuffer;
use super::framing::{EventId, Framer, Item, Protocol, RunId};
use super::settings::{Capacity, PathSettings};
use super::topics::{Topic, Topics, WILDCARD, is_same_name};

/// The bookkeeping bytes charged for each item, for a key's first item, and for a topic's first item.
const ITEM_COST: usize = size_of::<Entry>() + size_of::<u64>();
const KEY_COST: usize = 128;
const TOPIC_COST: usize = size_of::<Topic>() + 256;

/// A longer frame is copied out of the ring only once, and clients share the copy.
const MAX_UNSHARED_FRAME_BYTES: u64 = 2048;

#[derive(Debug)]
struct Entry {
    /// The end offset of its frame in each protocol's buffer.
    ends: [u64; 3],
    cost: usize,
    key: usize,
    /// The number of cursors for which this is the next item. Above 0, the item is *pinned*, and is not evicted.
    pin_count: usize,
}

#[derive(Debug)]
struct Key {
    name: Arc<str>,
    topic: usize,
    latest: u64,
}

#[derive(Debug)]
struct Retained {
    /// Its frames for all protocols, concatenated. Frame `i` is at `offsets[i]..offsets[i + 1]`.
    frames: Bytes,
    offsets: [usize; 4],
    cost: usize,
    key: usize,
}

#[derive(Debug, Default)]
pub(super) struct Backlog {
    pub(super) topics: Topics,
    /// The number of items that no client received because none was subscribed.
    pub(super) dropped: u64,
    /// The number of retained items that were discarded because of the `keep_latest` limits.
    pub(super) discarded_key_count: u64,
    /// The number of items that earlier runs published.
    pub(super) restored_count: u64,
    /// The first id of each run, oldest first.
    runs: Vec<EventId>,
    settings: PathSettings,
    framer: Framer,
    entries: VecDeque<Entry>,
    /// The sequence number of the oldest entry. Sequence numbers start at 1.
    pub(super) first_seq: u64,
    /// The start offset of the oldest entry in each protocol's buffer.
    starts: [u64; 3],
    buffers: [ChunkedBuffer; 3],
    /// The total cost of `entries`.
    pub(super) bytes: usize,
    shared_frames: BTreeMap<u64, [Bytes; 3]>,
    keys: Slab<Key>,
    retained: BTreeMap<u64, Retained>,
    retained_bytes: usize,
}

impl Backlog {
    pub(super) fn new(run: RunId, settings: PathSettings) -> Self {
        Self { runs: vec![EventId { run, seq: 0 }], settings, first_seq: 1, ..Self::default() }
    }

    pub(super) fn to_event_id(&self, seq: u64) -> EventId {
        let index = self.runs[1..].partition_point(|first_id| first_id.seq <= seq);
        EventId { run: self.runs[index].run, seq }
    }

    /// Returns the sequence number of the next item to be pushed.
    pub(super) fn get_head_seq(&self) -> u64 {
        self.first_seq + self.entries.len() as u64
    }

    /// Appends `item` and returns the slot of its topic. Call [`Backlog::trim`] afterwards to enforce the limits.
    pub(super) fn push(&mut self, item: &Item<'_>) -> usize {
        let id = self.to_event_id(self.get_head_seq());
        let mut cost = ITEM_COST;
        for protocol in Protocol::ALL.into_iter().filter(|&protocol| self.settings.supports(protocol)) {
            let frame = self.framer.encode(protocol, id, item);
            self.buffers[protocol as usize].push(frame);
            cost += frame.len();
        }

        let slot = self.topics.get_or_insert(item.topic);
        let has_consumer = self.topics[WILDCARD].consumer_count + self.topics[slot].consumer_count > 0;
        let topic = &mut self.topics[slot];
        topic.seqs.push_back(id.seq);
        if !has_consumer && self.settings.holds_items {
            topic.held_from.get_or_insert(id.seq);
        } else if !has_consumer {
            self.dropped += 1;
        }

        let previous = self.entries.back().map(|entry| entry.key);
        let known_key =
            previous.filter(|&key| self.keys[key].topic == slot && is_same_name(&self.keys[key].name, item.key));
        let key = known_key.or_else(|| topic.keys.get(item.key).copied()).unwrap_or_else(|| {
            cost += KEY_COST + item.key.len() + if topic.keys.is_empty() { TOPIC_COST + item.topic.len() } else { 0 };
            let name = Arc::<str>::from(item.key);
            let key = self.keys.insert(Key { name: name.clone(), topic: slot, latest: id.seq });
            topic.keys.insert(name, key);
            key
        });
        let superseded = std::mem::replace(&mut self.keys[key].latest, id.seq);
        if superseded < self.first_seq {
            self.remove_retained(superseded);
        }

        let ends = self.buffers.each_ref().map(|buffer| buffer.end);
        self.entries.push_back(Entry { ends, cost, key, pin_count: 0 });
        self.bytes += cost;
        slot
    }

    /// Evicts the oldest items until the ring is within its limits. Returns false if a pinned item prevents that.
    ///
    /// An item larger than the byte limit stays, as the only item, until the next one is pushed.
    pub(super) fn trim(&mut self) -> bool {
        let Capacity { items, bytes } = self.settings.backlog;
        while self.entries.len() > items || (self.bytes > bytes && self.entries.len() > 1) {
            if self.entries[0].pin_count > 0 {
                return false;
            }
            self.evict();
        }
        true
    }

    fn evict(&mut self) {
        let seq = self.first_seq;
        let frames = self.is_latest(seq).then(|| self.copy_all_frames(seq));
        let Some(Entry { ends, cost, key, .. }) = self.entries.pop_front() else { return };
        self.first_seq += 1;
        self.starts = ends;
        self.bytes -= cost;
        self.buffers.iter_mut().zip(ends).for_each(|(buffer, end)| buffer.release(end));
        self.shared_frames.remove(&seq);

        self.topics[WILDCARD].evicted_seq = seq;
        let topic = &mut self.topics[self.keys[key].topic];
        topic.seqs.pop_front();
        topic.evicted_seq = seq;
        if topic.seqs.capacity() > 64 && topic.seqs.len() < topic.seqs.capacity() / 4 {
            topic.seqs.shrink_to(topic.seqs.len() * 2);
        }
        self.dropped += u64::from(topic.held_from.is_some_and(|held_from| held_from <= seq));

        if let Some((frames, offsets)) = frames {
            let cost = cost + size_of::<Retained>();
            topic.retained.insert(seq);
            self.retained.insert(seq, Retained { frames, offsets, cost, key });
            self.retained_bytes += cost;
            self.trim_retained();
        }
    }

    fn copy_all_frames(&self, seq: u64) -> (Bytes, [usize; 4]) {
        let spans = Protocol::ALL.map(|protocol| self.get_span(protocol, &(seq..seq + 1)));
        let mut frames = Vec::with_capacity(spans.iter().map(|span| (span.end - span.start) as usize).sum());
        let mut offsets = [0; 4];
        for (index, span) in spans.into_iter().enumerate() {
            self.buffers[index].get_slices(span).for_each(|slice| frames.extend_from_slice(slice));
            offsets[index + 1] = frames.len();
        }
        (frames.into(), offsets)
    }

    fn trim_retained(&mut self) {
        let Capacity { items, bytes } = self.settings.latest;
        while self.retained.len() > items || self.retained_bytes > bytes {
            let Some(&seq) = self.retained.keys().next() else { return };
            let Some(key) = self.remove_retained(seq) else { return };
            let Key { name, topic, .. } = self.keys.remove(key);
            self.topics[topic].keys.remove(&name);
            self.topics[topic].discarded_seq = seq;
            self.topics[WILDCARD].discarded_seq = seq;
            self.topics.remove_if_unused(topic);
            self.discarded_key_count += u64::from(items > 0);
        }
    }

    /// Removes a retained item, and returns its key.
    fn remove_retained(&mut self, seq: u64) -> Option<usize> {
        let Retained { cost, key, .. } = self.retained.remove(&seq)?;
        self.retained_bytes -= cost;
        self.topics[self.keys[key].topic].retained.remove(&seq);
        Some(key)
    }

    /// Ends the hold on the items of `topic` that were published without a consumer, and returns the oldest that is
    /// still in the ring. Those with a sequence number below `floor` can no longer be sent, and count as dropped.
    pub(super) fn release_held(&mut self, topic: usize, floor: u64) -> Option<u64> {
        let mut release_held = |topic: &mut Topic| {
            let held_from = topic.held_from.take()?;
            topic.consumed_until = topic.consumed_until.max(floor);
            let mut sendable = topic.list_from(held_from.max(floor));
            self.dropped += (topic.list_from(held_from).len() - sendable.len()) as u64;
            sendable.next()
        };
        match topic {
            WILDCARD if self.topics[WILDCARD].consumer_count > 0 => None,
            WILDCARD => self.topics.iter_mut().filter_map(release_held).min(),
            _ => release_held(&mut self.topics[topic]),
        }
    }

    /// Returns what [`Backlog::release_held`] would, and leaves the items held.
    pub(super) fn find_held(&mut self, topic: usize, floor: u64) -> Option<u64> {
        let find = |topic: &mut Topic| topic.list_from(topic.held_from?.max(floor)).next();
        if topic == WILDCARD { self.topics.iter_mut().filter_map(find).min() } else { find(&mut self.topics[topic]) }
    }

    /// Removes a consumer of `topic` that has received its items before `consumed_until`.
    ///
    /// If it was the last consumer, the items that no consumer has received are held again for the next one.
    pub(super) fn remove_consumer(&mut self, topic: usize, consumed_until: u64) {
        let entry = &mut self.topics[topic];
        entry.consumer_count -= 1;
        entry.consumed_until = entry.consumed_until.max(consumed_until);
        if !self.settings.holds_items || self.topics[WILDCARD].consumer_count > 0 {
            return;
        }
        let floor = self.topics[WILDCARD].consumed_until;
        let hold = |topic: &mut Topic| {
            if topic.consumer_count == 0 && topic.held_from.is_none() {
                let oldest = topic.list_from(topic.consumed_until.max(floor)).next();
                topic.held_from = oldest;
            }
        };
        if topic == WILDCARD { self.topics.iter_mut().for_each(hold) } else { hold(&mut self.topics[topic]) }
    }

    fn get_entry(&self, seq: u64) -> &Entry {
        &self.entries[(seq - self.first_seq) as usize]
    }

    pub(super) fn get_pin_count_mut(&mut self, seq: u64) -> &mut usize {
        &mut self.entries[(seq - self.first_seq) as usize].pin_count
    }

    /// Returns whether the item `seq`, which must be in the ring, is the latest of its key.
    pub(super) fn is_latest(&self, seq: u64) -> bool {
        self.keys[self.get_entry(seq).key].latest == seq
    }

    /// Returns the start offset of the item `seq` in the buffer of `protocol`. `seq` may be the head.
    pub(super) fn get_offset(&self, protocol: Protocol, seq: u64) -> u64 {
        if seq == self.first_seq {
            self.starts[protocol as usize]
        } else {
            self.get_entry(seq - 1).ends[protocol as usize]
        }
    }

    /// Returns the item whose frame contains `offset`, or the head if `offset` is past the end.
    pub(super) fn find_seq_at(&self, protocol: Protocol, offset: u64) -> u64 {
        if offset >= self.buffers[protocol as usize].end {
            return self.get_head_seq();
        }
        self.first_seq + self.entries.partition_point(|entry| entry.ends[protocol as usize] <= offset) as u64
    }

    /// Returns the byte range of the items `seqs` in the buffer of `protocol`.
    pub(super) fn get_span(&self, protocol: Protocol, seqs: &Range<u64>) -> Range<u64> {
        self.get_offset(protocol, seqs.start)..self.get_offset(protocol, seqs.end)
    }

    pub(super) fn get_slices(&self, protocol: Protocol, span: Range<u64>) -> impl Iterator<Item = &[u8]> {
        self.buffers[protocol as usize].get_slices(span)
    }

    /// Returns a copy of the frame of the item `seq`, which stays valid after its eviction.
    pub(super) fn copy_frame(&mut self, protocol: Protocol, seq: u64) -> Bytes {
        let span = self.get_span(protocol, &(seq..seq + 1));
        let size = span.end - span.start;
        let buffer = &self.buffers[protocol as usize];
        let copy = || {
            let mut frame = Vec::with_capacity(size as usize);
            buffer.get_slices(span).for_each(|slice| frame.extend_from_slice(slice));
            Bytes::from(frame)
        };
        if size <= MAX_UNSHARED_FRAME_BYTES {
            return copy();
        }
        let shared = &mut self.shared_frames.entry(seq).or_default()[protocol as usize];
        if shared.is_empty() {
            *shared = copy();
        }
        shared.clone()
    }

    /// Appends to `seqs` the sequence numbers of up to `limit` items of `topic` in the ring, starting at `from`.
    pub(super) fn list(&self, topic: usize, from: u64, limit: usize, seqs: &mut Vec<u64>) {
        match topic {
            WILDCARD => seqs.extend((from.max(self.first_seq)..self.get_head_seq()).take(limit)),
            _ => seqs.extend(self.topics[topic].list_from(from).take(limit)),
        }
    }

    /// Like [`Backlog::list`], for retained items.
    pub(super) fn list_retained(&self, topic: usize, from: u64, limit: usize, seqs: &mut Vec<u64>) {
        match topic {
            WILDCARD => seqs.extend(self.retained.range(from..).map(|(seq, _)| seq).take(limit)),
            _ => seqs.extend(self.topics[topic].retained.range(from..).take(limit)),
        }
    }

    /// Returns the oldest item of `topic` in the ring whose sequence number is at least `from`.
    pub(super) fn find_oldest(&self, topic: usize, from: u64) -> Option<u64> {
        match topic {
            WILDCARD => Some(from.max(self.first_seq)).filter(|&seq| seq < self.get_head_seq()),
            _ => self.topics[topic].list_from(from).next(),
        }
    }

    pub(super) fn get_retained_frame(&self, protocol: Protocol, seq: u64) -> Bytes {
        let Retained { frames, offsets, .. } = &self.retained[&seq];
        frames.slice(offsets[protocol as usize]..offsets[protocol as usize + 1])
    }
}
