//! The service's documented limits. The client stays under them, and the embedded emulator enforces them.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::Error;

/// Messages in one publish request, or in one pull reply.
pub(super) const REQUEST_MESSAGES: usize = 1_000;
/// Bytes in an HTTP body, after base64 and JSON escaping.
pub(super) const REQUEST_BYTES: usize = 10_485_760;
/// Bytes in a publish request as the service counts them, in protobuf.
pub(super) const PUBLISH_BYTES: usize = 10_000_000;
/// Attributes on one message.
pub(super) const ATTRIBUTES: usize = 100;
pub(super) const ATTRIBUTE_KEY_BYTES: usize = 256;
pub(super) const ATTRIBUTE_VALUE_BYTES: usize = 1_024;
pub(super) const ORDERING_KEY_BYTES: usize = 1_024;
/// Bytes in an acknowledge or modifyAckDeadline request.
pub(super) const ACK_REQUEST_BYTES: usize = 524_288;
/// Ack ids that Google's clients put in one request.
pub(super) const ACK_REQUEST_IDS: usize = 1_000;
/// Seconds that a deadline can be extended by.
pub(super) const LEASE_SECONDS: RangeInclusive<u64> = 0..=600;

/// Returns an error that has `name` if `value` is outside `range`.
pub(super) fn check_range<N: PartialOrd + Display>(
    name: &str,
    value: N,
    range: RangeInclusive<N>,
) -> Result<(), Error> {
    match range.into_inner() {
        (min, _) if value < min => Err(Error::invalid(format!("{name} is {value}; the minimum is {min}"))),
        (_, max) if value > max => Err(Error::invalid(format!("{name} is {value}; the maximum is {max}"))),
        _ => Ok(()),
    }
}
