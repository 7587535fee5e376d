//! Authentication and authorization of requests.

mod denied;
#[cfg(feature = "jwt")]
mod jwt;
mod rule;
mod signature;
mod webhook;

pub use denied::Denied;
#[cfg(feature = "jwt")]
pub use jwt::Jwt;
pub use rule::Auth;
pub use webhook::Webhook;

pub(crate) use rule::bearer_token;
