//! Port assignment while a topology is being built for a cluster.
//!
//! The submitter and every task process call the same `build` closure, often on one host, so only one of them can bind
//! each port. The others bind an unused placeholder port on loopback. The closure takes no arguments, so the assignment
//! is passed in a thread-local for the duration of the call.

#![cfg_attr(not(all(feature = "cluster", feature = "http")), allow(dead_code))]

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};

/// A mapping between socket addresses.
pub(crate) type Ports = HashMap<SocketAddr, SocketAddr>;

struct DeploymentContext {
    /// For each requested address that this process serves, the address that it binds in its place.
    assigned: Ports,
    /// For each bound address, the address that was requested.
    requested: Ports,
}

thread_local! {
    static CONTEXT: RefCell<Option<DeploymentContext>> = const { RefCell::new(None) };
}

/// Calls `build` with the `assigned` ports. Also returns the requested address for each address that it bound.
pub(crate) fn for_cluster<T>(assigned: Ports, build: impl FnOnce() -> T) -> (T, Ports) {
    struct ResetGuard;
    impl Drop for ResetGuard {
        fn drop(&mut self) {
            CONTEXT.take();
        }
    }
    CONTEXT.set(Some(DeploymentContext { assigned, requested: Ports::new() }));
    let _guard = ResetGuard;
    (build(), CONTEXT.take().map(|context| context.requested).unwrap_or_default())
}

/// Returns whether this thread is inside [`for_cluster`]. `Topology::new` records the result in its graph.
pub(super) fn is_cluster() -> bool {
    CONTEXT.with_borrow(Option::is_some)
}

/// Calls `listen` with `address` or, inside [`for_cluster`], with the assigned or placeholder address.
pub(crate) fn bind<S>(
    address: SocketAddr,
    listen: impl FnOnce(SocketAddr) -> io::Result<(S, SocketAddr)>,
) -> io::Result<(S, SocketAddr)> {
    CONTEXT.with_borrow_mut(|context| {
        let Some(DeploymentContext { assigned, requested }) = context else { return listen(address) };
        let placeholder = (Ipv4Addr::LOCALHOST, 0).into();
        let result = listen(assigned.get(&address).copied().unwrap_or(placeholder));
        result.inspect(|(_, bound)| _ = requested.insert(*bound, address))
    })
}
