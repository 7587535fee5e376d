//! The job-level error type, and the conversion of errors and panics in user code into it.

use std::fmt;

use crate::{BoxError, Outcome, Report};

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The topology or a setting is invalid.
    Config,
    /// An operation on a port, a file or a thread failed.
    Io,
    /// The state directory is corrupt, locked, of a newer format or incompatible with the topology. It was not
    /// modified.
    State,
    /// A stage returned an error that is not the failure of a single tuple, and the job stopped.
    Stage,
    /// User code panicked, and the job stopped.
    Panic,
    /// The job completed, but some failed or late tuples reached neither a dead-letter output nor their sender.
    Lost,
    /// The job was aborted, or a drain missed its deadline.
    Aborted,
}

/// An error that prevented a job from starting, or that it ended with.
///
/// `Debug` prints the same text as `Display`, so it is readable when `main` returns it.
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<BoxError>,
    report: Option<Box<Report>>,
}

impl Error {
    /// Creates an error. `message` should name what failed and how to fix it.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None, report: None }
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn stage(stage: &str, source: BoxError) -> Self {
        let error = Self::new(ErrorKind::Stage, format!("stage `{stage}`: {source}"));
        Self { source: Some(source), ..error }
    }

    pub(crate) fn append(&mut self, note: &str) {
        self.message += note;
    }

    /// Attaches the final report. For an abort, also appends the numbers of unprocessed tuples to the message.
    pub(crate) fn with_report(mut self, report: Report) -> Self {
        if self.kind == ErrorKind::Aborted {
            self.append(&report.describe_unfinished());
        }
        Self { report: Some(Box::new(report)), ..self }
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns the job's final report, if the job had started.
    pub fn report(&self) -> Option<&Report> {
        self.report.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Runs user code of `stage`, and converts its error or panic into an [`Error`] that names the stage.
pub(crate) fn run_user_code<T>(stage: &str, run: impl FnOnce() -> Outcome<T>) -> Result<T, Error> {
    // Formatting the error also runs user code, so it happens inside the panic guard.
    let run = || run().map_err(|error| Error::stage(stage, error));
    catch_panic(run)
        .unwrap_or_else(|text| Err(Error::new(ErrorKind::Panic, format!("stage `{stage}` panicked: {text}"))))
}

/// Runs user code, and returns the panic message as the error if it panics.
pub(crate) fn catch_panic<T>(run: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).map_err(|panic| get_panic_message(&*panic).to_owned())
}

/// Returns the text of a panic payload.
fn get_panic_message(panic: &dyn std::any::Any) -> &str {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
