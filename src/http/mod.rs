//! The HTTP/1.1 layer: request parsing, TLS, access checks, and the [`server`] that every port runs.

// The protocol, without I/O.
mod chunks;
mod head;
mod reader;
mod reply;
mod request;
mod response;
mod route_table;
// Access checks.
mod access;
mod auth;
mod hook;
mod hosts;
mod origins;
mod principal;
// What a port serves for GET.
mod background_queue;
mod health;
mod resources;
// Sockets and threads.
mod deadlines;
mod lease;
mod port;
mod reply_queue;
pub(crate) mod server;
mod stream;
#[cfg(feature = "tls")]
mod tls;

#[cfg(feature = "jwt")]
pub use auth::Jwt;
pub use auth::{Auth, Denied, Webhook};
pub use origins::Origins;
pub use port::Address;
pub use principal::Principal;
pub use request::{Request, RequestInfo};
pub use response::Response;
#[cfg(feature = "tls")]
pub use tls::Tls;

pub(crate) use access::{Access, AccessLog};
pub(crate) use auth::bearer_token;
#[cfg(feature = "monitor")]
pub(crate) use background_queue::BackgroundQueue;
pub(crate) use deadlines::Deadlines;
pub(crate) use head::{Head, SizeLimits};
pub(crate) use health::InputState;
pub(crate) use hook::run_hook;
pub(crate) use lease::{PortLease, SharedPort};
pub(crate) use origins::{Cors, has_own_referer};
pub(crate) use port::Port;
#[cfg(fuzzing)]
pub(crate) use reader::{ParseStatus, RequestReader};
pub(crate) use reply::Reply;
pub(crate) use reply_queue::{ReplyQueue, RequestId, Responder};
pub(crate) use request::Peer;
#[cfg(feature = "monitor")]
pub(crate) use resources::build_probe_reply;
pub(crate) use resources::{RESOURCE_METHODS, Resource, ResourceMatch, Resources, SharedAuth};
pub(crate) use route_table::{RouteTable, are_paths_equivalent, list_path_parameters, normalize_path, validate_path};
pub(crate) use stream::Stream;
