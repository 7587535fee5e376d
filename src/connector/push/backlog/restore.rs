//! Rebuilding the backlog of a durable feed at a start, and reading the consumers' positions that it needs for that.

use serde::{Deserialize, Serialize};

use super::Backlog;
use crate::connector::push::framing::{EventId, Item};
use crate::connector::push::settings::PathSettings;
use crate::connector::push::topics::{Topics, WILDCARD};

/// The sequence numbers before which items have been sent to a consumer. Later items are held after a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::connector::push) struct ConsumedPositions {
    all_topics: u64,
    /// The topics that are ahead of `all_topics`.
    topics: Vec<(String, u64)>,
}

impl Backlog {
    /// Creates a backlog to load items into. [`Backlog::finish_restore`] must follow.
    ///
    /// `runs` has the first id of each run, and items up to `discarded_seq` may be lost.
    pub(in crate::connector::push) fn with_history(
        runs: Vec<EventId>,
        discarded_seq: u64,
        settings: PathSettings,
    ) -> Self {
        let settings = PathSettings { latest: settings.get_stored_latest_capacity(), ..settings };
        Self { runs, settings, first_seq: 1, topics: Topics::with_discarded_seq(discarded_seq), ..Self::default() }
    }

    /// Makes `seq` the sequence number of the next item, and treats all earlier ones as evicted. The ring must be empty.
    pub(in crate::connector::push) fn skip_to(&mut self, seq: u64) {
        self.first_seq = seq;
        self.topics[WILDCARD].evicted_seq = seq - 1;
    }

    /// Adds the item `seq` as a retained item. The ring must be empty.
    pub(in crate::connector::push) fn restore_retained(&mut self, seq: u64, item: &Item<'_>) {
        self.skip_to(seq);
        self.push(item);
        self.evict();
    }

    /// Applies the limits of `settings`, holds the items from the `consumed` positions on, and resets the counters.
    pub(in crate::connector::push) fn finish_restore(&mut self, consumed: &ConsumedPositions, settings: PathSettings) {
        self.settings = settings;
        self.trim_retained();
        let head = self.get_head_seq();
        for (name, seq) in &consumed.topics {
            if let Some(slot) = self.topics.find(name) {
                self.topics[slot].consumed_until = head.min(*seq);
            }
        }
        let floor = head.min(consumed.all_topics);
        self.topics[WILDCARD].consumed_until = floor;
        for topic in self.topics.iter_mut().filter(|topic| topic.held_from.is_some()) {
            let oldest = topic.list_from(topic.consumed_until.max(floor)).next();
            topic.held_from = oldest;
        }
        (self.dropped, self.discarded_key_count, self.restored_count) = (0, 0, head - 1);
    }

    /// Returns the consumed positions. `connected` has a topic and a position for each subscription of a consumer.
    pub(in crate::connector::push) fn get_consumed_positions(
        &self,
        connected: impl Iterator<Item = (usize, u64)>,
    ) -> ConsumedPositions {
        let mut by_topic = foldhash::HashMap::<usize, u64>::default();
        connected
            .for_each(|(slot, seq)| _ = by_topic.entry(slot).and_modify(|max| *max = seq.max(*max)).or_insert(seq));
        let get_position =
            |slot: usize| self.topics[slot].consumed_until.max(by_topic.get(&slot).copied().unwrap_or(0));
        let all_topics = get_position(WILDCARD);
        let topics =
            self.topics.iter().filter(|&(slot, topic)| !topic.seqs.is_empty() && get_position(slot) > all_topics);
        let topics = topics.map(|(slot, topic)| (topic.name.to_string(), get_position(slot))).collect();
        ConsumedPositions { all_topics, topics }
    }
}
