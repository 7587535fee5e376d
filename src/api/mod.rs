//! The traits that spouts and bolts implement, and the types that their methods receive.

pub(crate) mod bolt;
pub(crate) mod context;
pub(crate) mod control;
pub(crate) mod emitter;
pub(crate) mod health;
pub(crate) mod kit;
pub(crate) mod needs;
pub(crate) mod operator;
pub(crate) mod output;
pub(crate) mod placement;
pub(crate) mod reliable;
pub(crate) mod settings;
pub(crate) mod spout;
pub(crate) mod tracking;
