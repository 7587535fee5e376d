//! A condition that marks the job as unhealthy while it is set.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Context;

/// Logs when the condition starts and ends, and lists it in the problems of every report in between.
pub(crate) struct HealthFlag {
    stage: Arc<str>,
    problem: Arc<Mutex<Option<String>>>,
    is_raised: bool,
}

impl HealthFlag {
    pub(crate) fn new(cx: &Context) -> Self {
        let problem = Arc::<Mutex<Option<String>>>::default();
        let observed = problem.clone();
        cx.observe(move |metrics| observed.lock().iter().for_each(|problem| metrics.unhealthy(problem)));
        Self { stage: cx.metrics.stage.clone(), problem, is_raised: false }
    }

    /// Sets or clears the condition. `describe` is called only when the condition starts.
    #[inline]
    pub(crate) fn set(&mut self, is_raised: bool, describe: impl FnOnce() -> String) {
        if std::mem::replace(&mut self.is_raised, is_raised) != is_raised {
            self.replace_problem(is_raised.then(describe));
        }
    }

    #[cold]
    fn replace_problem(&self, problem: Option<String>) {
        let previous = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        match (problem, previous) {
            (Some(problem), _) => log::error!("stage `{}`: {problem}", self.stage),
            (None, previous) => {
                log::info!("stage `{}` has recovered from: {}", self.stage, previous.unwrap_or_default())
            }
        }
    }
}
