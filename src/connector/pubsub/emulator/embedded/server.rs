//! The emulator's HTTP handler. A pull, a delayed reply and a hung call are deferred requests.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Registry;

use super::api::{self, Action as ApiAction};
use super::service::Service;
use crate::http::server::{Action, CompleteRequest, Handler, Server, ServerConfig};
use crate::http::{Cors, PortLease, Reply, ReplyQueue, Request, RequestId};
use crate::sync::watch::Watch;

/// How often deferred requests are polled, so that they see leases and delays expire.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Starts serving the port of `lease`. Dropping `lease` stops the server.
pub(super) fn start(lease: &mut PortLease<()>, service: Arc<Watch<Service>>) -> Result<(), crate::Error> {
    let handle = Arc::clone(&lease.port.server);
    let handler = EmulatorHandler { service, replies: Arc::clone(&handle.replies), deferred: Vec::new() };
    handle.start_accepting();
    lease.open(|port, ()| {
        // The default body limit is above the service's, so an oversized request gets the service's own error.
        let mut server = Server::new(port, ServerConfig::default(), Arc::clone(&handle), handler)?;
        handle.spawn("pubsub-emulator".into(), move || server.run(), || log::error!("pubsub: the emulator has failed"))
    })
}

struct EmulatorHandler {
    service: Arc<Watch<Service>>,
    replies: Arc<ReplyQueue>,
    /// In order of arrival.
    deferred: Vec<(RequestId, ApiAction)>,
}

impl Handler for EmulatorHandler {
    type Route = ();
    type Upgrade = Infallible;

    fn route(&mut self, _: &Request<'_>, _: &Cors) -> Result<(), Reply> {
        Ok(())
    }

    fn handle(&mut self, (): (), request: CompleteRequest<'_>) -> Action<Infallible> {
        match self.service.update(|service| api::handle_request(service, &request.view())) {
            ApiAction::Reply(reply, due_at) if due_at <= Instant::now() => Action::Respond(reply),
            ApiAction::Close => Action::Disconnect,
            action => {
                self.deferred.push((request.id, action));
                Action::Defer
            }
        }
    }

    /// Cancels the connection's call, so that an abandoned pull leases no message.
    fn on_hang_up(&mut self, connection_key: usize) {
        for (request_id, _) in self.deferred.extract_if(.., |(request_id, _)| request_id.connection == connection_key) {
            self.replies.push(request_id, Reply::text(499, "the client closed the connection"));
        }
    }

    fn prepare_poll(&mut self, _: &Registry, _may_block: bool) -> io::Result<Option<Instant>> {
        Ok((!self.deferred.is_empty()).then(|| Instant::now() + POLL_INTERVAL))
    }

    fn end_iteration(&mut self, _: Instant, _: &Registry) -> io::Result<()> {
        for (request_id, action) in std::mem::take(&mut self.deferred) {
            match self.service.update(|service| api::poll_pull(service, action)) {
                ApiAction::Reply(reply, due_at) if due_at <= Instant::now() => self.replies.push(request_id, reply),
                action => self.deferred.push((request_id, action)),
            }
        }
        Ok(())
    }
}
