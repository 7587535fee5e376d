//! A response that the application builds.

use serde::Serialize;

use super::reply::Reply;

/// The headers that frame a message or control its connection. Only the server sets them.
const RESERVED_HEADERS: [&str; 7] =
    ["connection", "content-length", "date", "keep-alive", "trailer", "transfer-encoding", "upgrade"];

/// An HTTP response: a status, headers and a body.
///
/// An argument that would make it invalid turns it into a 500 that names the cause.
///
/// ```
/// use spoutline::net::Response;
///
/// let created = Response::json(&[1, 2, 3]).status(201).header("Location", "/orders/7");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response(Result<Reply, String>);

impl Response {
    /// Creates a response with this `Content-Type` and body. Default status: 200.
    pub fn new(content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self(Ok(Reply::new(200).body(content_type, body).header("X-Content-Type-Options", "nosniff")))
    }

    /// Creates a response whose body is `value` as JSON. Default status: 200.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Self {
        match serde_json::to_vec(value) {
            Ok(body) => Self::new("application/json", body),
            Err(error) => Self(Err(format!("the body cannot be serialized as JSON: {error}"))),
        }
    }

    /// Creates a response whose body is plain text in UTF-8. Default status: 200.
    pub fn text(body: impl Into<String>) -> Self {
        Self::new("text/plain; charset=utf-8", body.into())
    }

    /// Sets the status, which must be from 200 to 599. With 204 and 304, the body is not sent.
    #[must_use]
    pub fn status(self, status: u16) -> Self {
        if !(200..600).contains(&status) {
            return Self(Err(format!("the status {status} is not from 200 to 599")));
        }
        Self(self.0.map(|reply| reply.with_status(status)))
    }

    /// Adds a header, or replaces `Content-Type`. Control characters in `value` become spaces.
    ///
    /// `name` must be a valid header name, and not one that the server sets, such as `Content-Length`.
    #[must_use]
    pub fn header(self, name: &str, value: &str) -> Self {
        match http::HeaderName::try_from(name) {
            Ok(parsed) if parsed == http::header::CONTENT_TYPE => {
                Self(self.0.map(|reply| reply.replace_content_type(value)))
            }
            Ok(parsed) if !RESERVED_HEADERS.contains(&parsed.as_str()) => {
                Self(self.0.map(|reply| reply.header(name, value)))
            }
            Ok(_) => Self(Err(format!("the header {name} is set by the server"))),
            Err(_) => Self(Err(format!("{name:?} is not a valid header name"))),
        }
    }
}

impl From<Response> for Reply {
    fn from(response: Response) -> Self {
        response.0.unwrap_or_else(|cause| Self::text(500, format!("the application's response is invalid: {cause}")))
    }
}
