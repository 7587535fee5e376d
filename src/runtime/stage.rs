//! A stage as the topology builder passes it to the runtime.

use std::sync::Arc;

use crate::api::settings::Settings;
use crate::base::dataflow::Downstream;
use crate::channel::batch_channel::BatchChannel;
use crate::sync::notifier::TaskNotifier;
use crate::task::Task;
use crate::{Context, Error};

/// Builds a stage's tasks, one for each context.
pub(crate) type Build = Box<dyn FnOnce(&[Context], Settings) -> Result<Vec<Box<dyn Task>>, Error> + Send>;

/// A stage whose channels are wired and whose tasks are not yet built.
pub(crate) struct Stage {
    pub(crate) name: Arc<str>,
    /// One for each task.
    pub(crate) notifiers: Vec<Arc<TaskNotifier>>,
    /// The indexes of the stages that feed it.
    pub(crate) inputs: Vec<usize>,
    pub(crate) channels: Vec<Arc<BatchChannel>>,
    /// The upstream stage that it is chained to: task `i` of both stages runs on the same worker.
    pub(crate) fused_to: Option<usize>,
    pub(crate) blocking: bool,
    /// Whether some input is shuffled among its tasks in whole batches.
    pub(crate) has_shuffled_input: bool,
    /// If other processes run some of its tasks: the index of the first local task, and the total task count.
    pub(crate) share: Option<(usize, usize)>,
    /// The properties of the stages downstream of it.
    pub(crate) downstream: Downstream,
    /// Whether its tasks issue progress tokens, as spouts and windows do.
    pub(crate) is_origin: bool,
    pub(crate) build: Build,
}
