//! Checks that the stateful stages of a topology can run on a cluster, where there are no checkpoints.

use std::time::Duration;

use super::layout::LayoutSettings;
use crate::topology::graph::Node;

/// Returns, for each node, whether it or any node downstream of it *holds its acks*: delays each tuple's ack until the
/// tuple's windows close.
pub(super) fn find_nodes_feeding_held_acks(nodes: &[Node]) -> Vec<bool> {
    let mut held = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        held[index] |= node.needs.iter().any(|needs| needs.max_ack_delay.is_some());
        node.edges.iter().for_each(|edge| held[edge.from] |= held[index]);
    }
    held
}

/// The worst case over all paths from a spout to one node.
#[derive(Clone, Copy)]
struct PathBounds<'a> {
    /// The longest total time for which stages on a path hold a tuple's ack.
    hold_time: Duration,
    /// The shortest message timeout: Storm's, or that of a spout on a path.
    timeout: Duration,
    /// The name of a spout that does not track its tuples.
    untracked_spout: Option<&'a str>,
}

/// A worker's state is lost when it dies. So each stateful stage must either hold its acks, and release them before the
/// message timeout, or accept the loss.
pub(super) fn check_stateful_stages(nodes: &[Node], settings: LayoutSettings) -> Result<(), String> {
    let mut paths: Vec<PathBounds> = Vec::new();
    let mut slack = Duration::MAX;
    for node in nodes {
        if let Some(advice) = node.needs.iter().find_map(|needs| needs.state_loss_advice) {
            return Err(format!(
                "`{}` would lose its state with its worker, and nothing would replay it: {advice}",
                node.name
            ));
        }
        let timeouts = node.tracking.iter().filter_map(|tracking| (*tracking)?.timeout);
        let mut timeout = timeouts.fold(settings.timeout, Duration::min);
        let mut untracked_spout = node.tracking.contains(&None).then_some(&*node.name);
        let mut hold_time = Duration::ZERO;
        for upstream in node.edges.iter().map(|edge| paths[edge.from]) {
            hold_time = hold_time.max(upstream.hold_time);
            timeout = timeout.min(upstream.timeout);
            untracked_spout = untracked_spout.or(upstream.untracked_spout);
        }
        if let Some(own_hold_time) = node.needs.iter().filter_map(|needs| needs.max_ack_delay).max() {
            hold_time = hold_time.saturating_add(own_hold_time);
            let (stage, alternative) = (&node.name, "or add `.ack_on_absorption()`");
            if let Some(spout) = untracked_spout {
                return Err(format!(
                    "`{stage}` holds its acks so that a dead worker's tuples are replayed, but `{spout}` does not \
                     track its tuples; make it `reliable()`, {alternative}"
                ));
            } else if own_hold_time == Duration::MAX {
                return Err(format!(
                    "`{stage}` holds its acks, but its windows may need new input to close, and held acks can block \
                     that input; remove `follow_watermarks()` and any infinite `quiet_after`, {alternative}"
                ));
            } else if hold_time >= timeout {
                return Err(format!(
                    "`{stage}` can keep a tuple pending for {hold_time:?}, and the message timeout is {timeout:?}; raise \
                     both Storm's timeout and the spout's, {alternative}"
                ));
            } else if settings.max_pending.is_some() {
                return Err(format!(
                    "`{stage}` holds its acks, so max pending in batches could block the watermark that \
                     releases them; set max pending on the spout instead, {alternative}"
                ));
            }
            slack = slack.min(timeout - hold_time);
        }
        paths.push(PathBounds { hold_time, timeout, untracked_spout });
    }
    // A stage may hold an ack for an extra half of the smallest margin to the message timeout. The other half is
    // reserved for queues and the network.
    nodes.iter().flat_map(|node| &node.needs).for_each(|needs| _ = needs.timeout_slack.set(slack / 2));
    Ok(())
}
