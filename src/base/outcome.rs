//! The error and result types of user code.

/// Any error from user code. `?` converts into it, and so does `"text".into()`.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The result type of spout and bolt methods.
pub type Outcome<T = ()> = Result<T, BoxError>;
