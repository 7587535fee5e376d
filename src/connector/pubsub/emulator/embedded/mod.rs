//! A Pub/Sub service in this process, on loopback.

mod api;
mod faults;
mod filter;
mod pusher;
mod queue;
mod server;
mod service;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use self::faults::InjectedFault;
pub use self::faults::{Fault, LoggedRequest, Rpc};
use self::service::Service;
use crate::base::time::clamp_duration;
use crate::connector::pubsub::rpc_client::spawn;
use crate::connector::pubsub::transport::Transport;
use crate::connector::pubsub::{Client, Code, Error};
use crate::http::{Address, PortLease, SharedPort};
use crate::sync::watch::Watch;

/// Pub/Sub's REST API on a free loopback port, which enforces the documented limits. Dropping it stops it.
///
/// ```
/// use spoutline::pubsub::Code;
/// use spoutline::pubsub::emulator::{Emulator, Fault, Rpc};
///
/// let emulator = Emulator::start()?;
/// let client = emulator.client("test")?;
/// client.create_topic("orders")?;
/// client.create_subscription("orders", "billing")?;
///
/// emulator.inject(Rpc::Publish, Fault::Error(Code::Unavailable), 1);
/// client.publish("orders", ["retried"])?;
/// assert_eq!(emulator.backlog("billing"), 1);
/// # Ok::<(), spoutline::BoxError>(())
/// ```
pub struct Emulator {
    address: SocketAddr,
    service: Arc<Watch<Service>>,
    /// The connections of the push thread. Cancelling them ends that thread.
    transport: Arc<Transport>,
    port_lease: PortLease<()>,
    push_thread: Option<JoinHandle<()>>,
}

impl Emulator {
    /// Starts an emulator on a free port of 127.0.0.1.
    pub fn start() -> Result<Self, Error> {
        Self::start_on(0)
    }

    /// Starts an emulator on this port of 127.0.0.1.
    pub fn start_on(port: u16) -> Result<Self, Error> {
        let unavailable = |error: &dyn fmt::Display| Error::new(Code::Unavailable, error.to_string());
        let port = SharedPort::bind("emulator", Address::from(SocketAddr::from(([127, 0, 0, 1], port))));
        let port = port.map_err(|e| unavailable(&e))?;
        let (address, mut port_lease) = (port.address, PortLease::new(&port));
        let transport = Arc::new(Transport::new(&ureq::http::Uri::default(), &[]));
        let service = Arc::<Watch<Service>>::default();
        server::start(&mut port_lease, service.clone()).map_err(|e| unavailable(&e))?;
        let (push_service, push_transport) = (service.clone(), transport.clone());
        let push_thread = Some(spawn("push", move || pusher::run(&push_service, &push_transport))?);
        Ok(Self { address, service, transport, port_lease, push_thread })
    }

    /// Its `host:port`, as `PUBSUB_EMULATOR_HOST` takes it.
    pub fn host(&self) -> String {
        self.address.to_string()
    }

    /// A client for `project` on this emulator. Its pulls wait for messages, as on the real service.
    pub fn client(&self, project: &str) -> Result<Client, Error> {
        Client::builder(project).emulator(&self.host()).long_pulls(true).build()
    }

    /// Injects `fault` into the next `times` calls of kind `rpc`, after any faults already queued for that kind.
    pub fn inject(&self, rpc: Rpc, fault: Fault, times: usize) {
        let injected = InjectedFault { rpc, fault, remaining_count: times };
        self.service.update(|service| service.faults.injected.push(injected));
    }

    /// Removes the faults that are still queued.
    pub fn clear_faults(&self) {
        self.service.update(|service| service.faults.injected.clear());
    }

    /// From now on, refuses calls without this bearer token. Default: `None`, which requires no token.
    pub fn require_token(&self, token: Option<&str>) {
        self.service.update(|service| service.faults.token = token.map(str::to_owned));
    }

    /// Makes ack ids at least this long, up to 4,096 bytes. Default: no padding.
    pub fn pad_ack_ids(&self, bytes: usize) {
        self.service.update(|service| service.ack_id_bytes = bytes.min(4_096));
    }

    /// Advances the service's clock, so that ack deadlines and redelivery backoffs expire without a sleep.
    pub fn advance(&self, by: Duration) {
        self.service.update(|service| service.clock_offset = clamp_duration(service.clock_offset.saturating_add(by)));
        self.service.update(Service::advance_to_now);
    }

    /// How many messages are not yet acked in the subscriptions with this id or full name.
    pub fn backlog(&self, subscription: &str) -> usize {
        self.count_messages(subscription, queue::Queue::count_unacked)
    }

    /// How many messages of the [`backlog`](Self::backlog) are leased or await redelivery, and so cannot be pulled now.
    pub fn leased(&self, subscription: &str) -> usize {
        self.count_messages(subscription, queue::Queue::count_leased)
    }

    fn count_messages(&self, subscription: &str, count: fn(&queue::Queue) -> usize) -> usize {
        let matches = |name: &str| name == subscription || name.rsplit('/').next() == Some(subscription);
        self.service.update(|service| {
            service.advance_to_now();
            service.queues.iter().filter(|(name, _)| matches(name)).map(|(_, queue)| count(queue)).sum()
        })
    }

    /// The calls of this kind among the last 100,000, oldest first.
    pub fn requests(&self, rpc: Rpc) -> Vec<LoggedRequest> {
        self.service.read(|service| service.faults.log.iter().filter(|request| request.rpc == rpc).cloned().collect())
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.transport.cancel();
        // Wakes the push thread.
        self.service.update(|_| ());
        self.port_lease.close(Instant::now());
        let _ = self.push_thread.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for Emulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Emulator").field(&self.address).finish()
    }
}
