//! The ids of the messages that a job has applied to its state, so that a redelivery is not applied again.
//!
//! The tasks of a spout stage share one [`AppliedIds`], because the service may redeliver to any of them. An id is
//! *in flight* from its emit until the spout's `ack` or `fail`, then *unconfirmed* until the service confirms the ack,
//! and then *confirmed*. With a state directory the spout's `ack` follows the covering checkpoint, so every id that is
//! no longer in flight is covered by a checkpoint on disk.

use std::time::{Duration, Instant};

use super::id_map::{IdMap, MessageId};
use crate::Outcome;
use crate::storage::{Restored, Snapshot};

const MAX_UNCONFIRMED: usize = 200_000;
const MAX_CONFIRMED: usize = 100_000;
/// How many of the latest confirmed ids a checkpoint stores.
const MAX_SAVED_CONFIRMED: usize = 10_000;
/// An unconfirmed id counts as confirmed once it is this old and `UNCONFIRMED_MIN_LATER_ACKS` later acks have been
/// confirmed. Most restored ids become confirmed this way, since their acks had reached the service before the restart.
const UNCONFIRMED_MIN_AGE: Duration = Duration::from_secs(3_600);
const UNCONFIRMED_MIN_LATER_ACKS: u64 = 100_000;

const IN_FLIGHT: &str = "in-flight-ids";
/// The snapshot section that cancels entries of [`IN_FLIGHT`] whose effect on state is not in the checkpoint.
const UNFINISHED: &str = "unfinished-ids";
const UNCONFIRMED: &str = "unconfirmed-ids";
const CONFIRMED: &str = "confirmed-ids";

/// What the job knows of a delivered message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DeliveryStatus {
    New,
    /// An earlier delivery is in the job, and may still fail.
    InFlight,
    Applied,
}

#[derive(Default)]
pub(super) struct AppliedIds {
    in_flight: foldhash::HashSet<MessageId>,
    /// Each unconfirmed id, with the time and the `confirmed_count` at its insertion.
    unconfirmed: IdMap<(Instant, u64), MAX_UNCONFIRMED>,
    confirmed: IdMap<(), MAX_CONFIRMED>,
    confirmed_count: u64,
}

impl AppliedIds {
    /// Returns the status of the message `id`. If it is `New`, marks it as in flight.
    pub(super) fn begin_delivery(&mut self, id: MessageId) -> DeliveryStatus {
        if self.unconfirmed.contains(id) || self.confirmed.contains(id) {
            DeliveryStatus::Applied
        } else if self.in_flight.insert(id) {
            DeliveryStatus::New
        } else {
            DeliveryStatus::InFlight
        }
    }

    /// Records that the delivery in flight had no effect, so that the next one is new.
    pub(super) fn cancel_delivery(&mut self, id: MessageId) {
        self.in_flight.remove(&id);
    }

    pub(super) fn mark_applied(&mut self, id: MessageId, now: Instant) {
        self.in_flight.remove(&id);
        self.unconfirmed.insert(id, (now, self.confirmed_count));
    }

    /// Records that the service has confirmed the acks of `ids`.
    pub(super) fn confirm_acks(&mut self, ids: impl Iterator<Item = MessageId>, now: Instant) {
        for id in ids {
            self.unconfirmed.remove(id);
            self.confirmed.insert(id, ());
            self.confirmed_count += 1;
        }
        let count = self.confirmed_count;
        let is_expired = |&(since, count_then): &(Instant, u64)| {
            now.saturating_duration_since(since) >= UNCONFIRMED_MIN_AGE
                && count - count_then >= UNCONFIRMED_MIN_LATER_ACKS
        };
        while let Some(id) = self.unconfirmed.pop_oldest_if(is_expired) {
            self.confirmed.insert(id, ());
        }
    }

    /// Saves one task's snapshot, in which `in_flight` are the ids that this task has emitted.
    ///
    /// Every task saves all unconfirmed ids: tasks save at different times, and an id may stop being in flight in
    /// between.
    pub(super) fn save(
        &self,
        task_index: usize,
        mut in_flight: impl Iterator<Item = MessageId>,
        state: &mut Snapshot,
    ) -> Outcome {
        in_flight.try_for_each(|id| state.put(IN_FLIGHT, &id))?;
        self.unconfirmed.iter_ids().try_for_each(|id| state.put(UNCONFIRMED, &id))?;
        let confirmed_limit = if task_index == 0 { MAX_SAVED_CONFIRMED } else { 0 };
        self.confirmed.iter_ids().rev().take(confirmed_limit).try_for_each(|id| state.put(CONFIRMED, &id))
    }

    /// Records in `state`, which lists `id` as in flight, that the checkpoint does not include that message's effect.
    pub(super) fn save_unfinished(id: MessageId, state: &mut Snapshot) -> Outcome {
        state.put(UNFINISHED, &id)
    }

    /// Loads what all tasks saved. Repeating it has no further effect.
    pub(super) fn restore(&mut self, state: &Restored, now: Instant) -> Outcome {
        // A message that failed in one task may have succeeded in another, so deliveries are counted.
        let mut delivery_counts = foldhash::HashMap::<MessageId, i64>::default();
        for (section, change) in [(IN_FLIGHT, 1), (UNFINISHED, -1)] {
            state.all(section)?.into_iter().for_each(|id| *delivery_counts.entry(id).or_default() += change);
        }
        let applied = delivery_counts.into_iter().filter(|&(_, count)| count > 0).map(|(id, _)| id);
        state.all(UNCONFIRMED)?.into_iter().chain(applied).for_each(|id| self.mark_applied(id, now));
        state.all(CONFIRMED)?.into_iter().rev().for_each(|id| self.confirmed.insert(id, ()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unconfirmed_id_outlives_confirmed_ones_until_it_expires() {
        let (mut ids, start) = (AppliedIds::default(), Instant::now());
        ids.mark_applied(0, start);
        ids.confirm_acks(1..300_000, start);
        assert_eq!([0, 1].map(|id| ids.begin_delivery(id)), [DeliveryStatus::Applied, DeliveryStatus::New]);
        ids.confirm_acks(300_000..300_001, start + UNCONFIRMED_MIN_AGE);
        ids.confirm_acks(300_001..400_001, start + UNCONFIRMED_MIN_AGE);
        assert_eq!(ids.begin_delivery(0), DeliveryStatus::New);
    }

    #[test]
    fn restore_skips_unfinished_deliveries_unless_another_task_applied_them() {
        let mut snapshots = [Snapshot::new(0, 2), Snapshot::new(1, 2)];
        AppliedIds::default().save(0, [1, 2, u128::MAX].into_iter(), &mut snapshots[0]).unwrap();
        [1, 2].into_iter().for_each(|id| AppliedIds::save_unfinished(id, &mut snapshots[0]).unwrap());
        AppliedIds::default().save(1, [2].into_iter(), &mut snapshots[1]).unwrap();
        let mut ids = AppliedIds::default();
        ids.restore(&Restored::new(snapshots.into(), 0, 1), Instant::now()).unwrap();
        let statuses = [1, 2, u128::MAX, 1].map(|id| ids.begin_delivery(id));
        use DeliveryStatus::*;
        assert_eq!(statuses, [New, Applied, Applied, InFlight]);
    }
}
