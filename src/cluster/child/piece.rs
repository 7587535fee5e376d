//! Runs one Storm task of one piece: rebuilds the whole topology, and starts only the tasks assigned to this process.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use super::demultiplexer::Demultiplexer;
use super::in_flight_batches::InFlightBatches;
use super::inbox::Inbox;
use super::remote_input::Transport;
use super::shell::{Shell, start_job};
use crate::cluster::errors::io_error;
use crate::cluster::layout::{Layout, LayoutSettings, Piece};
use crate::cluster::planner::plan_topology;
use crate::error::run_user_code;
use crate::topology::graph::Nodes;
use crate::topology::wiring::{LocalTasks, Wiring};
use crate::{Config, Error, Outcome, Topology};

/// Runs until Storm closes standard input, then returns the layout that was submitted.
pub(in crate::cluster) fn run_piece(
    settings: LayoutSettings,
    config: &Config,
    build: impl Fn() -> Outcome<Topology>,
) -> Result<Layout, Error> {
    let shell = Shell::open()?;
    let (conf, context) = (&shell.handshake.conf, &shell.handshake.context);
    let layout = conf.get("spoutline.layout").and_then(|layout| layout.as_str()).unwrap_or_default();
    let layout: Layout = serde_json::from_str(layout).map_err(io_error("read the layout"))?;
    let piece = layout.pieces.iter().find(|piece| piece.name == context.component);
    let piece = piece.ok_or_else(|| io_error("find this piece in the layout")(&context.component))?;
    let (index, count) = context.get_task_position();
    let timeout = shell.handshake.get_timeout().unwrap_or(settings.timeout);

    let has_remote_output = layout.cuts.iter().any(|cut| cut.from == piece.name);
    let cuts = layout.cuts.iter().filter(|cut| cut.from == piece.name || cut.to == piece.name).cloned().collect();
    let inbox = Inbox::new(has_remote_output.then_some(timeout));
    let transport = Arc::new(Transport { inbox, outbox: shell.outbox.clone(), cuts, has_remote_output });
    let activation_hooks = RefCell::new(Vec::new());
    let start = || {
        if count != piece.tasks {
            let (name, expected) = (&piece.name, piece.tasks);
            return Err(Error::config(format!("cluster: Storm gave `{name}` {count} task(s); expected {expected}")));
        }
        let local_ports = piece
            .ports
            .iter()
            .filter_map(|&(_, requested)| Some((requested, Piece::get_task_address(requested, index)?)));
        let (built, nodes) =
            run_user_code(&piece.name, || Ok(plan_topology(settings, local_ports.collect(), &build)))??;
        if built != layout {
            return Err(Error::config(format!(
                "cluster: this copy of the program built a topology that differs from the submitted one; pass it the \
                 same options through `Storm::args`. It built {built}\nThe submitter built {layout}"
            )));
        }
        let mut wiring = Wiring::new(assign_local_tasks(&nodes, piece, index));
        wiring.remote_edges = Some(Box::new(transport.clone()));
        let local_needs =
            nodes.0.iter().zip(&wiring.local_tasks).flat_map(|(node, local)| &node.needs[local.tasks.clone()]);
        activation_hooks.replace(local_needs.filter_map(|needs| needs.switch.clone()).collect());
        // Start deactivated: Storm sends no `deactivate` command to a spout that starts in a deactivated topology.
        activation_hooks.borrow().iter().for_each(|hook| hook(false));
        start_job(built.name, nodes, wiring, config)
    };

    if layout.cuts.iter().any(|cut| cut.to == piece.name) {
        // After a lost batch, ignore its sender's watermarks until Storm has failed it, which takes up to twice the
        // timeout. Not if acks are held until windows close: that long a delay would time them out.
        let gap_timeout = if piece.holds_acks { Duration::ZERO } else { 2 * timeout + Duration::from_secs(1) };
        let mut demultiplexer = Demultiplexer::new(transport.clone(), gap_timeout);
        shell.run_bolt(start(), &transport.inbox, move |message| demultiplexer.dispatch(message), start)?;
    } else {
        let batches = InFlightBatches::new(piece.max_pending, timeout, piece.holds_acks);
        transport.outbox.state.lock().batch_size = Some(batches.get_batch_size(1));
        shell.run_spout(start(), batches, |active| activation_hooks.borrow().iter().for_each(|hook| hook(active)))?;
    }
    Ok(layout)
}

/// Returns, for each node, the range of its tasks that run in process `index` of `piece`.
fn assign_local_tasks(nodes: &Nodes, piece: &Piece, index: usize) -> Vec<LocalTasks> {
    let mut local_tasks = nodes.local_tasks();
    for local in &mut local_tasks {
        let total_tasks =
            piece.stages.iter().find(|(name, _)| **name == *local.name).map_or(0, |(_, task_count)| *task_count);
        let local_count = total_tasks / piece.tasks;
        let first = if piece.copied { 0 } else { index * local_count };
        (local.tasks, local.share) = (first..first + local_count, Some((index * local_count, total_tasks)));
    }
    local_tasks
}
