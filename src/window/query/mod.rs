//! Queryable state: a query is a message to the keyed task that owns its key.
//!
//! `handle` is the host's side, `server` the tasks' side, and `coordinator` decides when a task's state is complete
//! enough to answer. `window::queryable` has the builder steps that attach a handle to a stage.

mod coordinator;
mod error;
mod handle;
mod server;

pub use error::QueryError;
pub use handle::{PendingQuery, Query, WindowQuery};
pub(super) use server::{InputServer, KeyedServer, QueryBinding, ReadableOperator, StageBinding};
