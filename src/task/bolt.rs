//! The bolt task. Each turn executes input while there is capacity and time, then flushes, acks and sends the output.

use std::mem;
use std::time::{Duration, Instant};

use super::batch_sizer::{BatchSizer, MAX_INPUT_DELAY, TARGET_TURN_DURATION};
use super::bolt_checkpoint::BoltCheckpointer;
use super::bolt_progress::OutputProgress;
use super::bolt_state::TaskState;
use super::execute::Executor;
use super::{InputGate, Status, Task};
use crate::ack::AckToken;
use crate::api::settings::Settings;
use crate::base::failure::{Panicked, is_transient};
use crate::base::time::{Clock, deadline_after, earliest};
use crate::channel::batch::{Batch, Signal};
use crate::channel::batch_channel::CHANNEL_CAPACITY;
use crate::channel::outlet::Outlet;

use crate::dead_letter::{Kind, Record};
use crate::storage::Restored;
use crate::{Bolt, Context, Outcome, Output};

/// Whether a turn that has stopped working needs another turn immediately.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TurnEnd {
    /// More work may be ready.
    Yield,
    /// Nothing can be done until the task is notified.
    Idle,
}

/// The input that the current turn has executed.
#[derive(Default)]
struct TurnInput {
    tuple_count: u64,
    duration: Duration,
}

pub(crate) struct BoltTask<In, B: Bolt<In>> {
    bolt: B,
    state: TaskState,
    input_gate: InputGate<In>,
    out: Output<B::Out>,
    outlet: Box<dyn Outlet<B::Out>>,
    input_sizer: BatchSizer,
    /// Limits how many tuples the bolt emits before it should suspend, in case its output is slow to produce.
    output_sizer: BatchSizer,
    executor: Executor<In>,
    progress: Option<OutputProgress>,
    /// `None` without a state directory.
    checkpointer: Option<BoltCheckpointer>,
    next_tick: Option<Instant>,
    turn_input: TurnInput,
}

impl<In: Send, B: Bolt<In>> BoltTask<In, B> {
    pub(crate) fn new(
        bolt: B,
        input_gate: InputGate<In>,
        outlet: Box<dyn Outlet<B::Out>>,
        cx: &Context,
        settings: Settings,
    ) -> Self {
        let traits = crate::api::bolt::get_traits(&bolt).resolve(cx.is_durable());
        let checkpointer = BoltCheckpointer::new(&bolt, cx);
        let mut out = Output::new(cx, settings.clock);
        out.holds = checkpointer.as_ref().map(|checkpointer| checkpointer.holds.clone());
        (out.needs_keys, out.absorbs_input) = (outlet.needs_keys(), traits.absorbs_input && settings.is_local);
        Self {
            bolt,
            state: TaskState::Running,
            input_gate,
            out,
            outlet,
            input_sizer: BatchSizer::new::<In>(settings.batch_size),
            output_sizer: BatchSizer::new::<B::Out>(settings.batch_size),
            executor: Executor::new(traits, cx),
            progress: OutputProgress::new(cx, settings.clock.now()),
            checkpointer,
            next_tick: None,
            turn_input: TurnInput::default(),
        }
    }

    /// Resumes the bolt or advances its state until no work, downstream capacity or time is left in this turn.
    fn run_until_turn_end(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<TurnEnd> {
        let started = clock.now();
        loop {
            let (iteration_start, emitted_before) = (clock.now(), self.out.batch.items.len());
            self.out.turn_limit = emitted_before + self.output_sizer.target_size();
            if self.out.suspended {
                self.resume()?;
                clock.read();
            } else if let Some(record) = self.take_redelivery(cx) {
                self.redeliver(&record, cx);
                return Ok(TurnEnd::Yield);
            } else if let Some(turn_end) = self.advance(clock, cx)? {
                return Ok(turn_end);
            }
            self.out.clock = *clock;
            let emitted = self.out.batch.items.len();
            if self.out.suspended && emitted > emitted_before {
                self.output_sizer.update(emitted - emitted_before, clock.now() - iteration_start, 0, 0);
            }
            if self.out.suspended || emitted >= self.out.room || clock.now() - started >= MAX_INPUT_DELAY {
                return Ok(TurnEnd::Yield);
            }
        }
    }

    /// Performs the action of the current state. Returns `None` if it executed input and the turn may continue.
    fn advance(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Option<TurnEnd>> {
        self.state = match self.state {
            TaskState::Running if self.input_gate.take_barrier() => TaskState::AtBarrier,
            TaskState::Running => return self.poll_input(clock, cx),
            TaskState::InputEnding => {
                (self.out.is_input_ending, self.out.batch.tail.signal) = (true, Some(Signal::Ending));
                TaskState::Running
            }
            TaskState::InputEnded if !cx.mailbox.try_close() => TaskState::InputEnded,
            TaskState::InputEnded if cx.will_resume() => {
                self.out.is_input_ending = true;
                TaskState::Stopping
            }
            TaskState::InputEnded | TaskState::ReadyToFinish => {
                self.out.is_input_ending = true;
                self.bolt.finish(&mut self.out)?;
                TaskState::Finishing
            }
            TaskState::Finishing if self.bolt.ready() => TaskState::Finished,
            TaskState::Finishing
            | TaskState::AtBarrier
            | TaskState::Stopping
            | TaskState::Finished
            | TaskState::Ended => {
                return Ok(Some(TurnEnd::Idle));
            }
        };
        Ok(Some(TurnEnd::Yield))
    }

    /// Saves the bolt after a flush if its state requires that, and forwards the barrier or the end of the stream.
    ///
    /// Returns whether it saved, so that the task needs another turn.
    fn save_if_due(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<bool> {
        let Some(checkpointer) = self.checkpointer.as_mut().filter(|_| self.state.is_save_due()) else {
            return Ok(false);
        };
        let Some(mut saved) = checkpointer.try_save(&mut self.bolt, &mut self.out, clock, cx)? else {
            return Ok(false);
        };
        // No input follows a final save, so it need not be incremental.
        while self.state != TaskState::AtBarrier && !self.bolt.save_more(&mut saved.snapshot)? {}
        self.state = match self.state {
            TaskState::AtBarrier => {
                self.out.round = checkpointer.record_barrier(saved);
                self.outlet.send(&mut Batch::signal(Some(Signal::Barrier)))?;
                TaskState::Running
            }
            TaskState::Stopping if !checkpointer.has_state(&saved) => TaskState::ReadyToFinish,
            // Every later checkpoint reuses the final snapshot, so save again until no tuple is held.
            state if saved.defect.is_some() => state,
            _ => {
                checkpointer.submit_final(saved);
                self.outlet.send(&mut Batch::signal(Some(Signal::End)))?;
                TaskState::Ended
            }
        };
        self.out.room = self.outlet.room()?;
        Ok(true)
    }

    /// Continues an incremental save, and returns whether one was in progress.
    ///
    /// Its budget is an eighth of the time spent on the turn's input, so that a nearly saturated task keeps up.
    fn continue_save(&mut self, clock: &mut Clock) -> Outcome<bool> {
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(false) };
        let TurnInput { tuple_count, duration } = self.turn_input;
        let budget = if tuple_count > 0 { duration / 8 } else { TARGET_TURN_DURATION / 2 };
        checkpointer.continue_save(&mut self.bolt, budget, clock)
    }

    /// Takes the next redelivered dead letter, but only if this turn has no output yet: the record's retry history
    /// applies to the whole output batch.
    fn take_redelivery(&self, cx: &Context) -> Option<Record> {
        (self.state.accepts_redelivery() && self.out.batch.items.is_empty()).then(|| cx.mailbox.pop()).flatten()
    }

    #[cold]
    fn redeliver(&mut self, record: &Record, cx: &Context) {
        match self.bolt.redeliver(record, &mut self.out) {
            Ok(()) => cx.control.dead_letters.mark_redelivered(record, self.out.round),
            Err(cause) => cx.control.dead_letters.resubmit(record, cause, self.out.round, &cx.metrics),
        }
        if record.kind == Kind::Failed && !self.out.batch.items.is_empty() {
            self.out.batch.annotations.get_or_insert_default().history = Some(record.get_history());
        }
        self.out.requests_checkpoint = true;
    }

    /// Executes the next input batch if there is one and the bolt is ready. Returns `None` if the turn may continue.
    fn poll_input(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Option<TurnEnd>> {
        if !self.input_gate.poll_batch() {
            return Ok(Some(TurnEnd::Idle));
        }
        let batch = &self.input_gate.batch;
        if !batch.items.is_empty() {
            if !self.bolt.ready() {
                return Ok(Some(TurnEnd::Idle));
            }
            // A turn's output carries one progress token, so input with another token must wait for the next turn.
            if self.out.progress.is_some() && self.out.progress != batch.progress {
                return Ok(Some(TurnEnd::Yield));
            }
        }
        self.execute_batch(clock, cx);
        if !self.out.suspended {
            self.release_batch(clock, cx)?;
        }
        Ok(None)
    }

    /// Executes tuples from the current input batch, up to the target batch size.
    fn execute_batch(&mut self, clock: &mut Clock, cx: &Context) {
        let (started, emitted_before) = (clock.now(), self.out.batch.items.len());
        let (mut taken, limit) = (0, self.input_sizer.get_take_count(self.input_gate.batch.items.len()));
        let Self { bolt, out, input_gate: InputGate { batch, .. }, executor, .. } = self;
        if limit > 0 {
            out.progress.clone_from(&batch.progress);
        }
        while taken < limit && cx.control.take_fault(cx.stage()) {
            let fail = |_: &mut B, _, _: &mut _| Err("the test kit failed this tuple".into());
            taken += executor.execute((bolt, out, cx), batch, (1, false), fail);
        }
        // A panic in `look_ahead` identifies no tuple, whereas one in `execute` does.
        let needs_execute = cx.must_isolate_tuples()
            || batch.lineage.iter_runs().any(|(_, token)| token.is_some_and(AckToken::has_filter));
        let processed = taken + bolt.look_ahead(&batch.items[..if needs_execute { 0 } else { limit - taken }], out);
        while taken < processed {
            taken += executor.execute((bolt, out, cx), batch, (processed - taken, true), |_, _, _| Ok(()));
        }
        while taken < limit && !out.suspended {
            taken += executor.execute(
                (bolt, out, cx),
                batch,
                (limit - taken, false),
                #[inline(always)]
                |bolt, item, out| bolt.execute(item, out),
            );
        }
        if let Some(token) = &out.progress {
            bolt.end_batch(out);
            match self.progress.as_mut().filter(|progress| progress.forwards_tokens()) {
                Some(progress) => progress.record_input(token),
                None => out.progress = None,
            }
        }
        if taken > 0 {
            let duration = clock.read() - started;
            self.input_sizer.update(taken, duration, self.out.batch.items.len() - emitted_before, self.out.room);
            self.turn_input.tuple_count += taken as u64;
            self.turn_input.duration += duration;
        }
    }

    /// Returns the input batch to its sender if it is consumed, and handles the watermark and signal that follow it.
    fn release_batch(&mut self, clock: &mut Clock, cx: &Context) -> Outcome {
        let give_back = |buffer: &mut _| self.bolt.give_back(buffer);
        let tail = self.input_gate.release_batch(self.input_sizer.target_size(), give_back, || cx.will_resume());
        match tail.signal {
            Some(Signal::Ending) => self.state = TaskState::InputEnding,
            Some(Signal::End) => self.state = TaskState::InputEnded,
            // `InputGate` reports an aligned barrier through `take_barrier`.
            Some(Signal::Barrier) | None => {}
        }
        if let Some(watermark) = tail.watermark {
            self.bolt.watermark(watermark, &mut self.out)?;
            clock.read();
        }
        Ok(())
    }

    fn resume(&mut self) -> Outcome {
        // The input gate still has the batch that the bolt suspended in.
        self.out.progress =
            self.out.progress.take().or(self.input_gate.batch.progress.clone().filter(|_| self.progress.is_some()));
        self.executor.resume(&mut self.out, |out| self.bolt.resume(out))
    }

    /// Flushes the bolt, acks the turn's input and sends its output. Returns the number of tuples sent.
    fn flush(&mut self, now: Instant, cx: &Context) -> Outcome<usize> {
        if let Some(checkpointer) = self.checkpointer.as_mut().filter(|_| self.state.is_save_due()) {
            checkpointer.prepare(&mut self.bolt, &mut self.out, now)?;
        }
        match self.bolt.flush(&mut self.out) {
            Err(error) if is_transient(&error) && self.turn_input.tuple_count > 0 && !self.out.absorbs_input => {
                self.out.hold().fail(error)
            }
            flushed => flushed?,
        }
        if self.state == TaskState::Finished && self.checkpointer.is_none() && !self.out.suspended {
            (self.state, self.out.batch.tail.signal) = (TaskState::Ended, Some(Signal::End));
        }
        self.out.release();
        let (emitted, input_token) = (self.out.batch.items.len(), self.out.progress.take());
        if emitted > 0 {
            self.out.batch.progress = self.progress.as_ref().map(|progress| progress.get_token(input_token, now));
        }
        if !self.out.batch.is_empty() {
            self.outlet.send(&mut self.out.batch)?;
            self.out.room = self.outlet.room()?;
        }
        if matches!(self.state, TaskState::Finished | TaskState::Ended) && !self.out.suspended {
            self.progress.iter().filter(|_| !cx.will_resume()).for_each(OutputProgress::end);
        }
        Ok(emitted)
    }

    /// Returns the time of the next tick. Ticks continue under back-pressure, until `CHANNEL_CAPACITY` output batches
    /// are waiting to be sent.
    fn get_next_tick(&self) -> Option<Instant> {
        self.next_tick.filter(|_| self.state != TaskState::Ended && self.outlet.get_backlog_len() < CHANNEL_CAPACITY)
    }

    /// Returns whether a tick is due at `now`. Schedules the first tick, and the one after a due tick.
    fn take_due_tick(&mut self, now: Instant, cx: &Context) -> bool {
        let is_due = self.get_next_tick().is_some_and(|tick| tick <= now);
        if let Some(period) = cx.tick.filter(|_| is_due || self.next_tick.is_none()) {
            let on_schedule = self.next_tick.map(|tick| deadline_after(tick, period)).filter(|&next| next > now);
            self.next_tick = on_schedule.or(Some(deadline_after(now, period)));
        }
        is_due
    }

    /// Returns when the task must run again if it is not notified.
    fn get_deadline(&self) -> Option<Instant> {
        let deadline = earliest(self.get_next_tick(), self.outlet.get_deadline());
        if self.state == TaskState::Ended || self.out.room == 0 {
            return deadline;
        }
        let hold_deadline = self.checkpointer.as_ref().and_then(BoltCheckpointer::get_deadline);
        earliest(deadline, earliest(self.out.wake_at, hold_deadline))
    }
}

impl<In: Send, B: Bolt<In>> Task for BoltTask<In, B> {
    fn open(&mut self, cx: &mut Context) -> Outcome {
        cx.is_feed_stage = self.executor.traits.absorbs_input_if_durable;
        self.bolt.open(cx)
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.bolt.restore(state)
    }

    fn fail_panicked_tuple(&mut self, panic: Panicked) {
        self.out.fail_on_panic(panic);
    }

    fn step(&mut self, clock: &mut Clock, cx: &Context) -> Outcome<Status> {
        let started = clock.now();
        self.outlet.poll(started)?;
        (self.out.room, self.out.clock) = (self.outlet.room()?, *clock);
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.notify_completed(&mut self.bolt)?;
        }

        let is_tick_due = self.take_due_tick(started, cx);
        let can_work = self.out.room > 0 && self.state != TaskState::Ended;
        // A turn that starts without capacity does not poll its input. If it finds capacity later, no notification
        // follows, so it must report that it has more work.
        let (mut has_more_work, mut emitted) = (!can_work, 0);
        if is_tick_due || can_work {
            let is_timer_due = self.out.wake_at.take_if(|at| *at <= started).is_some();
            let was_woken = self.checkpointer.is_some() && (cx.take_external_wake() || is_tick_due || is_timer_due);
            if is_tick_due {
                self.bolt.tick(&mut self.out)?;
                clock.read();
            }
            has_more_work |= can_work && self.run_until_turn_end(clock, cx)? == TurnEnd::Yield;
            emitted = self.flush(clock.now(), cx)?;
            if let Some(checkpointer) = &mut self.checkpointer {
                checkpointer.record_turn(&mut self.out, self.turn_input.tuple_count > 0 || emitted > 0, was_woken);
            }
            has_more_work |= self.save_if_due(clock, cx)?;
        }
        self.bolt.serve_queries(self.state.has_input_ended());
        let is_saving = self.continue_save(clock)?;

        let (is_blocked, input) = (self.out.room == 0, mem::take(&mut self.turn_input));
        let has_ended = self.state == TaskState::Ended && self.outlet.get_backlog_len() == 0;
        if has_ended {
            cx.end_output();
        }
        let mut counts = cx.metrics.counts();
        counts.stage.received += input.tuple_count;
        counts.stage.emitted += emitted as u64;
        counts.stage.latency.record_shared(input.duration, input.tuple_count);
        counts.end_turn(started, clock.read(), is_blocked && !has_ended);

        let can_continue = self.state != TaskState::Ended && !is_blocked;
        Ok(if has_ended && !self.checkpointer.as_ref().is_some_and(BoltCheckpointer::awaits_completion) {
            Status::Done
        } else if is_saving || (can_continue && (has_more_work || self.out.suspended)) {
            Status::Busy
        } else {
            Status::Waiting(self.get_deadline())
        })
    }

    fn close(&mut self, _: &mut Clock, cx: &Context) -> Outcome {
        self.bolt.close(cx)
    }
}
