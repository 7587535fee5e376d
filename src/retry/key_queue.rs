//! The slow-path outputs of one ordering key, indexed by state.

use std::collections::BTreeSet;

use crate::ack::AckToken;

/// The delivery state of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OutputState {
    /// It is sent as soon as the older outputs of its key allow.
    Ready,
    /// It waits in the retry schedule, for its backoff or for the end of an outage.
    Scheduled,
    /// It has failed, and a newer output of its key is sent first, to distinguish an outage from a poison tuple.
    Bypassed,
    InFlight,
    /// A bolt has received it and keeps it in a `Held`, so the next output of its key cannot arrive before it.
    Held,
    /// It is acked. The slow path keeps it while an older output of its key is undelivered, in case it must be resent.
    Delivered,
}

/// The sequence numbers of one ordering key's slow-path outputs, indexed by state.
#[derive(Default)]
pub(super) struct KeyQueue {
    pub(super) all: BTreeSet<u64>,
    /// The outputs that are `Ready` or `Scheduled`.
    pub(super) unsent: BTreeSet<u64>,
    pub(super) bypassed: BTreeSet<u64>,
    pub(super) in_flight_count: usize,
    /// The limit on `in_flight_count`, once an output has failed. A failure sets it to 1 and each ack
    /// adds 1, as in TCP slow start, so a failure makes stages return at most about as many outputs as
    /// were delivered since the previous failure.
    pub(super) max_in_flight: Option<usize>,
    /// The input tokens of delivered outputs, kept until no output must be resent. An earlier ack would let upstream
    /// send the key's next input, which could reach the sink through another task before the resent output.
    pub(super) deferred_acks: Vec<AckToken>,
    /// The sequence number of the newest output that was sent out of order, as a probe during an outage.
    pub(super) last_probe: Option<u64>,
    /// The highest `send_number` and `settle_number` of the outputs removed from the front of the queue. A remaining
    /// output with a lower number may have been overwritten at the sink by one of those older outputs.
    pub(super) removed_send_number: u64,
    pub(super) removed_settle_number: u64,
}

impl KeyQueue {
    pub(super) fn insert(&mut self, sequence: u64, state: OutputState) {
        self.all.insert(sequence);
        match state {
            OutputState::Ready | OutputState::Scheduled => _ = self.unsent.insert(sequence),
            OutputState::Bypassed => _ = self.bypassed.insert(sequence),
            OutputState::InFlight => self.in_flight_count += 1,
            OutputState::Held | OutputState::Delivered => {}
        }
    }

    pub(super) fn remove(&mut self, sequence: u64, state: OutputState) {
        self.all.remove(&sequence);
        self.unsent.remove(&sequence);
        self.bypassed.remove(&sequence);
        self.in_flight_count -= usize::from(state == OutputState::InFlight);
    }
}
