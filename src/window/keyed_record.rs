//! The tuple type between the two stages of an operator.

/// What an input task sends to the keyed task that owns `key`.
pub(super) struct KeyedRecord<K, T, S> {
    pub(super) key: K,
    pub(super) at: i64,
    pub(super) payload: Payload<T, S>,
}

pub(super) enum Payload<T, S> {
    Event(T),
    /// An event whose timestamp is out of range. See `Events::absurd_after`.
    Absurd(T),
    /// The partial aggregate of the pane that starts at `at`.
    Partial(S),
    /// No content: the record carries `key` back to the input task, so that the allocating thread frees it.
    ReturnedKey,
}

impl<K, T, S> KeyedRecord<K, T, S> {
    #[inline]
    pub(super) fn event(key: K, timestamp: Result<i64, i64>, event: T) -> Self {
        match timestamp {
            Ok(at) => Self { key, at, payload: Payload::Event(event) },
            Err(at) => Self { key, at, payload: Payload::Absurd(event) },
        }
    }
}
