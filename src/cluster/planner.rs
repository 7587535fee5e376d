//! Computes a [`Layout`]: cuts a topology into pieces at its portable edges, and rejects one that cannot keep its
//! delivery guarantee on Storm.

use std::collections::{HashMap, HashSet};

use super::errors::{build_error, unsupported_topology};
use super::held_acks::{check_stateful_stages, find_nodes_feeding_held_acks};
use super::layout::{CutEdge, Layout, LayoutSettings, Piece, ReceiptStream};
use crate::topology::deployment::{self, Ports};
use crate::topology::graph::{Node, Nodes};
use crate::{Error, Needs, Outcome, Topology};

/// The default max pending, in batches, upstream of a stage that holds its acks. Watermarks must still be sent however
/// many batches are pending in open windows, so only the spouts' own limits, in tuples, apply.
const UNBOUNDED_MAX_PENDING: usize = 1 << 24;

/// Calls `build` and computes the layout of its topology.
///
/// `local_ports` maps each requested address that this process serves to the address to bind instead.
pub(super) fn plan_topology(
    settings: LayoutSettings,
    local_ports: Ports,
    build: impl FnOnce() -> Outcome<Topology>,
) -> Result<(Layout, Nodes), Error> {
    let (topology, requested_addresses) = deployment::for_cluster(local_ports, build);
    let (name, nodes) = topology.map_err(build_error)?.finish_for_cluster()?;
    let layout =
        compute_layout(&name, &nodes.0, &requested_addresses, settings).map_err(unsupported_topology(&name))?;
    Ok((layout, nodes))
}

/// `requested_addresses` maps each address that the topology bound to the address that it requested.
fn compute_layout(
    name: &str,
    nodes: &[Node],
    requested_addresses: &Ports,
    settings: LayoutSettings,
) -> Result<Layout, String> {
    for node in nodes {
        if let Some(reason) = node.needs.iter().find_map(|needs| needs.refusal_reason.as_ref()) {
            return Err(format!("stage `{}`: {reason}", node.name));
        } else if node.name.starts_with("__") {
            return Err(format!("Storm reserves names such as `{}`; rename the stage", node.name));
        }
    }
    check_stateful_stages(nodes, settings)?;
    let feeds_held_acks = find_nodes_feeding_held_acks(nodes);
    let roots = find_piece_roots(nodes);
    let mut pieces = HashMap::new();
    for root in (0..nodes.len()).filter(|&index| roots[index] == index) {
        let holds_acks = feeds_held_acks.iter().zip(&roots).any(|(&feeds, &index)| feeds && index == root);
        pieces.insert(root, plan_piece(nodes, &roots, root, holds_acks, requested_addresses, settings.workers)?);
    }
    check_cycles(nodes, &roots)?;
    check_ports(nodes, |index| pieces[&roots[index]].tasks, requested_addresses)?;

    let total_tasks = |index: usize| {
        let piece = &pieces[&roots[index]];
        nodes[index].tasks * if piece.copied { piece.tasks } else { 1 }
    };
    let has_remote_input = |index: &usize| nodes[*index].edges.iter().any(|edge| roots[edge.from] != roots[*index]);
    let bolt_roots: HashSet<_> = (0..nodes.len()).filter(has_remote_input).map(|index| roots[index]).collect();
    let mut cuts = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        for (input, edge) in node.edges.iter().enumerate() {
            let (from, to) = (&pieces[&roots[edge.from]], &pieces[&roots[index]]);
            if from.name != to.name {
                cuts.push(CutEdge {
                    stream: format!("{}-{input}", node.name),
                    edge: (index, input),
                    from: from.name.clone(),
                    to: to.name.clone(),
                    senders: total_tasks(edge.from),
                    targets: total_tasks(index),
                    per_process: total_tasks(index) / to.tasks,
                    receipts: bolt_roots.contains(&roots[edge.from]).then(|| ReceiptStream {
                        stream: format!("{}-{input}-taken", node.name),
                        per_process: total_tasks(edge.from) / from.tasks,
                    }),
                });
            }
        }
    }
    let mut pieces: Vec<_> = (0..nodes.len()).filter_map(|index| pieces.remove(&index)).collect();
    for piece in &mut pieces {
        let targets: usize = cuts.iter().filter(|cut| cut.from == piece.name).map(|cut| cut.targets).sum();
        let default = if piece.holds_acks { UNBOUNDED_MAX_PENDING } else { (4 * targets).max(64) };
        piece.max_pending = settings.max_pending.unwrap_or(default);
    }
    Ok(Layout { name: name.into(), workers: settings.workers, pieces, cuts })
}

/// Returns, for each node, the index of the first node of its piece. Two nodes are in one piece if an edge that is not
/// portable joins them, or if they share a port.
fn find_piece_roots(nodes: &[Node]) -> Vec<usize> {
    let mut roots: Vec<_> = (0..nodes.len()).collect();
    let mut first_at_port = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        let ports = node.needs.iter().filter_map(|needs| needs.port);
        let port_sharers = ports.map(|port| *first_at_port.entry(port).or_insert(index));
        let local_senders = node.edges.iter().filter(|edge| !edge.portable).map(|edge| edge.from);
        for other in local_senders.chain(port_sharers) {
            let (own_root, other_root) = (roots[index], roots[other]);
            for root in roots.iter_mut().filter(|root| **root == own_root.max(other_root)) {
                *root = own_root.min(other_root);
            }
        }
    }
    roots
}

/// Plans the piece whose first node is `root`. The caller sets `max_pending`.
fn plan_piece(
    nodes: &[Node],
    roots: &[usize],
    root: usize,
    holds_acks: bool,
    requested_addresses: &Ports,
    workers: usize,
) -> Result<Piece, String> {
    let members: Vec<_> = nodes.iter().zip(roots).filter(|(_, index)| **index == root).map(|(node, _)| node).collect();
    let find = |predicate: &dyn Fn(&Node) -> bool| members.iter().copied().find(|node| predicate(node));
    let has_need = |node: &Node, predicate: fn(&Needs) -> bool| node.needs.iter().any(predicate);
    let is_replicated = |node: &Node| has_need(node, |needs| needs.every_worker);

    let remote_receiver = find(&|node| node.edges.iter().any(|edge| roots[edge.from] != root));
    if let (Some(spout), Some(remote_receiver)) = (find(&|node| node.edges.is_empty()), remote_receiver) {
        return Err(format!(
            "spout `{}` would share a process with the portable input of `{}`, and Storm tracks no tuple that \
             starts in a bolt; mark the spout's stream `portable()` too",
            spout.name, remote_receiver.name
        ));
    }
    if let Some(spout) = find(&|node| holds_acks && node.tracking.contains(&None)) {
        return Err(format!(
            "`{}` does not track its tuples, so nothing would limit them in a process that feeds a stage which holds \
             its acks; make it `reliable()`",
            spout.name
        ));
    }
    // A stage that must receive all of the piece's tuples, or all tuples of a key, confines the piece to one process.
    let singleton = find(&|node| {
        has_need(node, |needs| needs.once) || node.edges.iter().any(|edge| edge.is_routed && roots[edge.from] == root)
    });
    let copied = find(&is_replicated);
    let tasks = match copied {
        Some(copied) => {
            let conflict = singleton.or(find(&|node| node.edges.is_empty() && !is_replicated(node)));
            if let Some(conflict) = conflict.filter(|_| workers > 1) {
                return Err(format!(
                    "`{}` runs on every worker and `{}` cannot; mark a stream between them `portable()`",
                    copied.name, conflict.name
                ));
            }
            workers
        }
        None if singleton.is_some() => 1,
        None => members.iter().map(|node| node.tasks).fold(0, greatest_common_divisor),
    };

    let mut ports = Vec::new();
    for node in &members {
        let addresses = node.needs.iter().filter_map(|needs| requested_addresses.get(&needs.port?));
        ports.extend(addresses.map(|&address| (node.name.to_string(), address)));
    }
    ports.sort();
    ports.dedup();
    let copies = if copied.is_some() { tasks } else { 1 };
    Ok(Piece {
        name: nodes[root].name.to_string(),
        tasks,
        stages: members.iter().map(|node| (node.name.to_string(), node.tasks * copies)).collect(),
        copied: copied.is_some(),
        holds_acks,
        max_pending: 0,
        ports,
    })
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Rejects a cycle between pieces, in which back-pressure could deadlock.
fn check_cycles(nodes: &[Node], roots: &[usize]) -> Result<(), String> {
    let pairs =
        nodes.iter().zip(roots).flat_map(|(node, &to)| node.edges.iter().map(move |edge| (roots[edge.from], to)));
    let mut edges: Vec<_> = pairs.filter(|(from, to)| from != to).collect();
    while let Some(&(_, in_cycle)) = edges.first() {
        let (senders, receivers): (HashSet<_>, HashSet<_>) = edges.iter().copied().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| receivers.contains(from) && senders.contains(to));
        if edges.len() == before {
            return Err(format!(
                "tuples would leave the process of `{}` and return to it; mark all of the streams that lead \
                 to the later stage `portable()`, or none",
                nodes[in_cycle].name
            ));
        }
    }
    Ok(())
}

/// Rejects ports that are 0 or that collide: Storm can schedule any two tasks on one host.
///
/// `count_processes` returns the number of processes that run the node with the given index.
fn check_ports(
    nodes: &[Node],
    count_processes: impl Fn(usize) -> usize,
    requested_addresses: &Ports,
) -> Result<(), String> {
    let mut port_owners = HashMap::new();
    for (index, Node { name: stage, needs, .. }) in nodes.iter().enumerate() {
        for socket in needs.iter().filter_map(|needs| needs.port) {
            let Some(&address) = requested_addresses.get(&socket) else {
                let advice = "bind it in the function that builds the topology, on the same thread";
                return Err(format!("the port of `{stage}` was already bound; {advice}"));
            };
            if address.port() == 0 {
                return Err(format!("`{stage}` has port 0, which clients could not discover; set a fixed port"));
            }
            for task in 0..count_processes(index) {
                let Some(port) = Piece::get_task_address(address, task).map(|address| address.port()) else {
                    return Err(format!("`{stage}` needs a port for each worker, up to 65535"));
                };
                // Stages may share a socket, but two sockets cannot share a port. Binding does not detect the conflict,
                // because the submitting process binds placeholder ports instead of the requested ones.
                let (other, owner) = *port_owners.entry(port).or_insert((stage, socket));
                if owner != socket {
                    return Err(format!(
                        "`{other}` and `{stage}` would both bind port {port}; give each a different port, and allow \
                         for a listener, which binds one consecutive port for each worker"
                    ));
                }
            }
        }
    }
    Ok(())
}
