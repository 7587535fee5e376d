//! Retries: when a failed tuple is sent again, and the retry points that keep copies for that.
//!
//! A tuple is retried from the nearest upstream task that has a copy: its spout, or a [`RetryPoint`] on the output of a
//! stateful stage or on a branch of a `tee`. Both use a [`RetrySchedule`], which also acts as a circuit breaker.
//!
//! | Term | Meaning |
//! |---|---|
//! | Output | A tuple that a retry point sends. Its *sequence number* gives its order there |
//! | Settled | An attempt that is acked or failed, or an output that is delivered or given up |
//! | Given up | Failed with no retry left, and so dead-lettered or reported upstream |
//! | Row | A window's result. A newer revision of a row *supersedes* an older one |
//! | Absorbed | Applied to a stage's state, so that this stage must skip the tuple in a retry |
//! | Outage | The circuit breaker is open. Failed tuples wait, except for *probes*, which test for recovery |
//! | Fast path | `FirstAttempts`, which keeps whole batches on their first attempt |
//! | Slow path | `TrackedOutputs`, which keeps each output that has failed or waits for an older one of its key |

mod barrier;
mod first_attempts;
mod key_queue;
mod outputs;
mod point;
mod schedule;
mod state;

pub(crate) use point::{FailedKeys, OutputKind, RetryPoint, RowCodec, describe_outage};
pub(crate) use schedule::{RetryDecision, RetrySchedule};
pub(crate) use state::RetryState;
