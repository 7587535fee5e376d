//! The state of one task's open and retained windows, for each kind of window. It reads no clock and emits no tuples.

mod archive;
mod chunked_vec;
mod count_windows;
mod hash_index;
mod keyed_map;
mod pane_map;
mod pane_windows;
mod panes;
mod partial_aggregates;
mod range_set;
mod retention;
mod revisions;
mod segment;
mod sessions;
mod sliding;
mod timer_map;
mod two_stack_queue;
mod window_assigner;
mod window_store;

pub(super) use archive::RowStatus;
pub(super) use count_windows::CountStore;
pub(super) use keyed_map::KeyedMap;
pub(super) use partial_aggregates::PartialAggregates;
pub(super) use retention::{Rejection, Retention};
pub(super) use sessions::SessionStore;
pub(super) use sliding::SlidingStore;
pub(super) use timer_map::{Scheduled, TimerMap};
pub(super) use window_assigner::WindowAssigner;
pub(super) use window_store::{Cursor, EventDisposition, FiredWindow, PreviousResult, WindowStore, get_step_budget};
