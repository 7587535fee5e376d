//! Computes which origins (the spout and window tasks that issue progress tokens) are upstream of each task.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::Stage;
use crate::progress::Origin;
use crate::sync::notifier::TaskNotifier;

/// The origins upstream of each task. A task is identified by the address of its notifier, and an origin by its index
/// in `origins`.
#[derive(Default)]
pub(super) struct OriginMap {
    origins: Vec<Arc<Origin>>,
    inputs: HashMap<*const TaskNotifier, BTreeSet<usize>>,
    own: HashMap<*const TaskNotifier, usize>,
}

impl OriginMap {
    /// The map is empty if no stage reads progress tokens.
    pub(super) fn new(stages: &[Stage]) -> Self {
        let mut map = Self::default();
        if !stages.iter().any(|stage| stage.downstream.needs_progress) {
            return map;
        }
        for stage in stages {
            for channel in &stage.channels {
                let sender = Arc::as_ptr(channel.sender());
                let sent = map.own.get(&sender).map(|&own| [own].into()).or_else(|| map.inputs.get(&sender).cloned());
                map.inputs.entry(Arc::as_ptr(channel.receiver())).or_default().extend(sent.unwrap_or_default());
            }
            for notifier in stage.notifiers.iter().filter(|_| stage.is_origin && stage.downstream.needs_progress) {
                map.own.insert(Arc::as_ptr(notifier), map.origins.len());
                map.origins.push(Origin::new(notifier.clone()));
            }
        }
        map
    }

    /// Returns the origins upstream of the task with `notifier`, and the task's own origin if it has one.
    pub(super) fn get(&self, notifier: &Arc<TaskNotifier>) -> (Vec<Arc<Origin>>, Option<Arc<Origin>>) {
        let (task, get_origin) = (Arc::as_ptr(notifier), |&index: &usize| self.origins[index].clone());
        (self.inputs.get(&task).into_iter().flatten().map(get_origin).collect(), self.own.get(&task).map(get_origin))
    }
}
