//! The acks that a window operator on a cluster holds until each event's last window closes.

use std::collections::BTreeMap;

use super::key::Key;
use super::store::{KeyedMap, WindowAssigner};
use crate::Held;
use crate::ack::AckToken;

/// The acks of pending events, by key and pane start.
pub(super) struct HeldAcks<K> {
    assigner: WindowAssigner,
    keys: KeyedMap<K, BTreeMap<i64, Held>>,
}

impl<K: Key> HeldAcks<K> {
    pub(super) fn new(assigner: WindowAssigner) -> Self {
        Self { assigner, keys: KeyedMap::default() }
    }

    pub(super) fn add(&mut self, key: &K, at: i64, mut event: Held) {
        let pane = self.assigner.get_pane(at).map_or(at, |(start, _)| start);
        let index = self.keys.find_or_insert(key, BTreeMap::new);
        let panes = self.keys.get_value_mut(index);
        if let Some(mut earlier) = panes.remove(&pane) {
            earlier.merge(event);
            event = earlier;
        }
        panes.insert(pane, event);
    }

    /// Returns the handle to which the result of the closing window `start..end` is anchored. It covers the window's
    /// events of `key`. Acking it releases those that are in no later window.
    pub(super) fn close(&mut self, key: &K, start: i64, end: i64) -> Option<Held> {
        let index = self.keys.find(key)?;
        let panes = self.keys.get_value_mut(index);
        let (_, first) = panes.first_key_value()?;
        let mut anchor = Held::empty(first.failures.clone());
        while let Some(first) = panes.first_entry().filter(|first| *first.key() < start + self.assigner.slide) {
            anchor.merge(first.remove());
        }
        anchor.tokens.extend(panes.range(..end).flat_map(|(_, held)| &held.tokens).map(AckToken::duplicate));
        if panes.is_empty() {
            self.keys.remove(index);
        }
        Some(anchor)
    }
}
