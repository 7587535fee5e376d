//! Fault injection, and the request log that a test can inspect.

use std::collections::VecDeque;
use std::time::Duration;

use crate::connector::pubsub::Code;

const MAX_LOGGED_REQUESTS: usize = 100_000;

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rpc {
    /// `:publish`.
    Publish,
    /// `:pull`.
    Pull,
    /// `:acknowledge`.
    Acknowledge,
    /// `:modifyAckDeadline`, which extends or nacks.
    ModifyAckDeadline,
    /// Any other call.
    Admin,
}

/// A fault to inject into a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The call is refused with this status.
    Error(Code),
    /// The call is neither executed nor answered.
    Hang,
    /// The connection closes, and the call is not executed.
    Disconnect,
    /// The call is executed, and the connection closes without a reply.
    LoseReply,
    /// The call is executed, and the reply comes this much later.
    Delay(Duration),
    /// The call's first ack id fails transiently, as on an exactly-once subscription, and the others succeed.
    TransientAckId,
}

/// A call that the emulator received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoggedRequest {
    /// Its kind.
    pub rpc: Rpc,
    /// The size of its body.
    pub bytes: usize,
    /// How many messages or ack ids it carried, or how many messages it asked for.
    pub items: usize,
    /// Its `Authorization` header.
    pub authorization: Option<String>,
    /// Its `x-goog-user-project` header.
    pub quota_project: Option<String>,
}

pub(super) struct InjectedFault {
    pub(super) rpc: Rpc,
    pub(super) fault: Fault,
    pub(super) remaining_count: usize,
}

#[derive(Default)]
pub(super) struct Faults {
    pub(super) injected: Vec<InjectedFault>,
    pub(super) token: Option<String>,
    pub(super) log: VecDeque<LoggedRequest>,
}

impl Faults {
    /// Records a call, and returns the fault to inject into it.
    pub(super) fn record_request(&mut self, request: LoggedRequest) -> Option<Fault> {
        let bearer = request.authorization.as_deref().and_then(|header| header.strip_prefix("Bearer "));
        let (rpc, refused) = (request.rpc, self.token.is_some() && self.token.as_deref() != bearer);
        if self.log.len() == MAX_LOGGED_REQUESTS {
            self.log.pop_front();
        }
        self.log.push_back(request);
        if refused {
            return Some(Fault::Error(Code::Unauthenticated));
        }
        self.injected.retain(|injected| injected.remaining_count > 0);
        let injected = self.injected.iter_mut().find(|injected| injected.rpc == rpc)?;
        injected.remaining_count -= 1;
        Some(injected.fault)
    }
}
