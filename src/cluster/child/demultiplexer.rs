//! Routes Storm's tuples to the inbox queue of their target task, and detects gaps in each sender's sequence numbers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::encoded_batch::{BatchHeader, MAX_BATCH_TUPLES, decode};
use super::inbox::Delivery;
use super::outbox::WARN;
use super::protocol::{Command, Emit, Message};
use super::remote_input::Transport;
use crate::Outcome;

/// The receiving state of one channel: the batches from one sending task to one inbox queue.
#[derive(Default)]
struct ChannelState {
    incarnation: u64,
    next_sequence: u64,
    /// After a gap, the sender's watermarks are ignored until this time, so that they do not overtake the replays.
    ignore_watermarks_until: Option<Instant>,
}

#[derive(PartialEq, Eq, Hash)]
struct ChannelId {
    queue: usize,
    sender: usize,
}

/// Validates the header of each batch, and adds the batch to its inbox queue.
pub(super) struct Demultiplexer {
    transport: Arc<Transport>,
    /// How long a sender's watermarks are ignored after a gap in its sequence numbers.
    gap_timeout: Duration,
    channels: HashMap<ChannelId, ChannelState>,
}

impl Demultiplexer {
    pub(super) fn new(transport: Arc<Transport>, gap_timeout: Duration) -> Self {
        Self { transport, gap_timeout, channels: HashMap::new() }
    }

    /// Fails the batches that a full inbox evicts, and treats each as a gap in its channel.
    fn fail_expired(&mut self, now: Instant) {
        let (transport, mut tuple_count) = (&self.transport, 0);
        for (queue, Delivery { id, header, .. }) in transport.inbox.evict_expired(now) {
            let Some(id) = id else { continue };
            transport.outbox.push_command(Command::Fail { id });
            self.channels.entry(ChannelId { queue, sender: header.sender }).or_default().ignore_watermarks_until =
                Some(now + self.gap_timeout);
            tuple_count += header.payload.tuple_count;
        }
        if tuple_count > 0 {
            let msg = format!("{tuple_count} tuple(s) timed out while queued in this process, and were failed");
            transport.outbox.push_command(Command::Log { msg, level: WARN });
        }
    }

    pub(super) fn dispatch(&mut self, Message { id, stream, bytes, .. }: Message) -> Outcome {
        let now = Instant::now();
        self.fail_expired(now);
        let transport = &self.transport;
        if stream == "__tick" {
            // The engine has its own timers.
            transport.outbox.push_command(Command::Ack { id });
            return Ok(());
        }
        if transport.cuts.iter().flat_map(|cut| &cut.receipts).any(|receipts| receipts.stream == stream) {
            let header = decode(&mut &bytes[..])?;
            transport.outbox.state.lock().senders.iter_mut().for_each(|sender| sender.handle_receipt(&header));
            transport.outbox.push_command(Command::Ack { id });
            return Ok(());
        }
        let found = transport.cuts.iter().find(|cut| cut.stream == stream);
        let cut = found.ok_or_else(|| format!("`{stream}` is not an input stream of this piece"))?;
        let mut remaining = &bytes[..];
        let mut header: BatchHeader = decode(&mut remaining)?;
        let (offset, BatchHeader { sender, payload, .. }) = (bytes.len() - remaining.len(), header);
        let end = payload.slice.map_or(0, |slice| slice.offset).saturating_add(payload.tuple_count);
        if sender >= cut.senders || end > MAX_BATCH_TUPLES {
            return Err(format!("a batch on `{stream}` has an invalid sender or tuple count").into());
        }
        let queue = transport.get_first_queue(cut) + header.target % cut.per_process;

        // Storm drops what it cannot deliver, so a watermark can overtake the tuples that preceded it.
        let channel = self.channels.entry(ChannelId { queue, sender }).or_default();
        let expected = if channel.incarnation == header.incarnation { channel.next_sequence } else { 0 };
        let missing = header.sequence.saturating_sub(expected);
        channel.incarnation = header.incarnation;
        channel.next_sequence = header.sequence.saturating_add(u64::from(payload.tuple_count > 0));
        if missing > 0 {
            channel.ignore_watermarks_until = Some(now + self.gap_timeout);
            let msg = format!("{missing} batch(es) from task {sender} of `{}` did not reach this process", cut.from);
            transport.outbox.push_command(Command::Log { msg, level: WARN });
        }
        if channel.ignore_watermarks_until.is_some_and(|until| now < until) {
            header.progress.watermark = None;
        }

        let id = if payload.tuple_count > 0 {
            Some(id)
        } else {
            transport.outbox.push_command(Command::Ack { id });
            None
        };
        let receipt = cut.receipts.as_ref().filter(|_| header.sent_bytes.is_some()).map(|receipts| {
            let (stream, tuple) = (receipts.stream.clone(), vec![(sender / receipts.per_process).into()]);
            Box::new(Emit { stream, tuple, bytes: bytes[..offset].to_vec(), ..Emit::default() })
        });
        let delivery = Delivery { id, header, bytes, offset, receipt, received_at: now };
        if let Some(receipt) = transport.inbox.deliver(queue, delivery) {
            transport.outbox.push_command(Command::Emit(*receipt));
        }
        Ok(())
    }
}
