//! Tasks: a spout or a bolt with its channels, run cooperatively one short *turn* at a time by a worker.

mod batch_sizer;
mod bolt;
mod bolt_checkpoint;
mod bolt_progress;
mod bolt_state;
mod dead_letter_spout;
mod execute;
mod input_gate;
mod outlet;
mod partitioner;
mod source;
mod spout;
mod spout_checkpoint;
mod spout_fences;
mod step;
mod threaded;

pub(crate) use bolt::BoltTask;
pub(crate) use dead_letter_spout::DeadLetterSpout;
pub(crate) use execute::StateChanged;
pub(crate) use input_gate::InputGate;
pub(crate) use outlet::{Discard, Map, Split, Tee};
pub(crate) use partitioner::Partitioner;
pub(crate) use spout::SpoutTask;
pub(crate) use step::{Status, Task};
pub(crate) use threaded::Threaded;
