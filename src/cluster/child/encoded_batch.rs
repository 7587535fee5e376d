//! The wire format between processes: a batch is a [`BatchHeader`] followed by its tuples, all in MessagePack.

use std::ops::Range;
use std::time::Instant;

use rmp_serde::{Deserializer, Serializer};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::ack::{AckToken, Span};
use crate::{Failure, Outcome, Watermark};

/// The maximum number of tuples in a batch.
pub(super) const MAX_BATCH_TUPLES: usize = 8192;

/// A batch accepts no more tuples once it has this many bytes.
pub(super) const FULL_BATCH_BYTES: usize = 256 << 10;

/// The maximum encoded size of one tuple.
const MAX_TUPLE_BYTES: usize = 32 << 20;

/// Appends `item` to `bytes`, or nothing on an error. Structs are encoded as maps, which serde's `flatten` and `skip`
/// attributes require.
///
/// Values such as IP addresses use their human-readable form, the only one that serde can read inside a tagged or
/// flattened type.
#[inline]
pub(super) fn encode<T: Serialize>(item: &T, bytes: &mut Vec<u8>) -> Outcome {
    let before = bytes.len();
    let mut serializer = Serializer::new(&mut *bytes).with_struct_map().with_human_readable();
    let reason = match item.serialize(&mut serializer) {
        Ok(()) if bytes.len() - before <= MAX_TUPLE_BYTES => return Ok(()),
        Ok(()) => format!("it is over the limit of {} MiB", MAX_TUPLE_BYTES >> 20),
        Err(error) => error.to_string(),
    };
    bytes.truncate(before);
    Err(format!("a tuple cannot be sent to another process: {reason}").into())
}

/// Decodes the first value in `bytes`, and advances `bytes` past it even on an error.
#[inline]
pub(super) fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Outcome<T> {
    let before = *bytes;
    let item = T::deserialize(&mut Deserializer::new(&mut *bytes).with_human_readable());
    item.map_err(|error| {
        *bytes = before;
        skip_value(bytes);
        format!("a tuple from another process cannot be read: {error}").into()
    })
}

/// Advances `bytes` past one value, or to the end if the value is malformed.
pub(super) fn skip_value(bytes: &mut &[u8]) {
    if rmp_serde::from_read::<_, IgnoredAny>(&mut *bytes).is_err() {
        *bytes = &[];
    }
}

/// The watermark and the end-of-stream state of a sending task. Every header carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SenderProgress {
    pub(super) watermark: Option<Watermark>,
    pub(super) stream_state: StreamState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum StreamState {
    #[default]
    Running,
    /// Only replays can follow.
    Ending,
    /// Nothing follows, unless Storm restarts the spout.
    Ended,
}

/// Precedes the tuples of a batch. A header with no tuples is a progress update.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct BatchHeader {
    /// A random id that changes each time the sending task starts.
    pub(super) incarnation: u64,
    pub(super) sender: usize,
    pub(super) target: usize,
    /// The number of non-empty batches that the sender has sent to `target` before this one, in this `incarnation`.
    pub(super) sequence: u64,
    pub(super) payload: PayloadInfo,
    /// The sender's watermark and end-of-stream state, which take effect after the batch's tuples.
    pub(super) progress: SenderProgress,
    /// The total number of bytes that the sender has sent to `target` in this `incarnation`. If set, the receiver
    /// echoes this header as a *receipt* when it dequeues the batch, which restores the sender's credit.
    pub(super) sent_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct PayloadInfo {
    pub(super) tuple_count: usize,
    pub(super) attempt: u32,
    /// Whether a failure of the batch is reported to a spout.
    pub(super) tracked: bool,
    /// The position of these tuples in their original batch. Set only by a spout's process, which resends a failed
    /// batch in slices.
    pub(super) slice: Option<BatchSlice>,
}

/// Locates the tuples of a message in the batch in which they were first sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct BatchSlice {
    pub(super) batch_id: u64,
    /// The index in that batch of the message's first tuple.
    pub(super) offset: usize,
}

/// Adjacent tuples of a batch that share an ack token, or that are all untracked.
struct TokenRun {
    indexes: Range<usize>,
    token: Option<AckToken>,
}

/// A batch on the sending side. It owns the ack tokens of its tuples, so dropping it without `release` fails them.
pub(super) struct EncodedBatch {
    pub(super) bytes: Vec<u8>,
    /// For each tuple, its slot: the index that identifies it to the ack token of its entry in `runs`.
    slots: Vec<u16>,
    runs: Vec<TokenRun>,
    pub(super) attempt: u32,
    pub(super) created_at: Instant,
    /// The sender's progress when the batch was created. No later progress may be sent before the batch.
    pub(super) prior_progress: SenderProgress,
}

impl EncodedBatch {
    pub(super) fn new(attempt: u32, prior_progress: SenderProgress) -> Self {
        let (bytes, slots, runs) = Default::default();
        Self { bytes, slots, runs, attempt, created_at: Instant::now(), prior_progress }
    }

    pub(super) fn tuple_count(&self) -> usize {
        self.slots.len()
    }

    /// Appends the encoded tuples in `bytes`, which occupy `slots` in `token`.
    pub(super) fn add(&mut self, bytes: &[u8], slots: &[u16], token: Option<&AckToken>) {
        let token = token.map(|token| token.derive(Span::enclosing(slots)));
        self.runs.push(TokenRun { indexes: self.slots.len()..self.slots.len() + slots.len(), token });
        self.bytes.extend_from_slice(bytes);
        self.slots.extend_from_slice(slots);
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = &AckToken> {
        self.runs.iter().filter_map(|run| run.token.as_ref())
    }

    /// Fails the tuples in `range`, and returns how many of them are untracked.
    pub(super) fn fail(&self, range: Range<usize>, failure: &Failure) -> usize {
        let mut untracked = 0;
        let first = self.runs.partition_point(|run| run.indexes.end <= range.start);
        for TokenRun { indexes, token } in self.runs[first..].iter().take_while(|run| run.indexes.start < range.end) {
            let slots = &self.slots[indexes.start.max(range.start)..indexes.end.min(range.end)];
            match token {
                Some(token) => slots.iter().for_each(|&slot| token.fail(Some(Span::of(slot)), failure)),
                None => untracked += slots.len(),
            }
        }
        untracked
    }

    /// Acks every tuple that has not failed.
    pub(super) fn release(self) {
        self.runs.into_iter().filter_map(|run| run.token).for_each(AckToken::release);
    }
}
