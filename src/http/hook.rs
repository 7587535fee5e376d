//! Panic isolation for user code that runs on a server's threads.

/// Calls `hook`. If it panics, logs an error that names `description` and returns `None`.
pub(crate) fn run_hook<T>(description: &str, hook: impl FnOnce() -> T) -> Option<T> {
    crate::error::catch_panic(hook).inspect_err(|_| log::error!("{description} panicked")).ok()
}
