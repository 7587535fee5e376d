//! Path matching: paths are compared after percent-decoding, and trailing slashes are ignored.
//!
//! A segment `{name}` is a parameter, which matches any one segment that is not empty. Among the paths that match a
//! request, the one with a literal at the first segment where they differ wins.

use std::collections::BTreeMap;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::request::Request;

/// Returns the canonical form of a configured path: a leading slash, and no trailing slash unless it is the root.
pub(crate) fn normalize_path(path: &str) -> String {
    format!("/{}", path.strip_prefix('/').unwrap_or(path).trim_end_matches('/'))
}

fn parse_parameter(segment: &str) -> Option<&str> {
    segment.strip_prefix('{')?.strip_suffix('}')
}

/// Returns the parameter names of a configured path, in order.
pub(crate) fn list_path_parameters(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter_map(parse_parameter)
}

/// Returns an error that names the cause if a parameter of `path` is malformed or repeated.
pub(crate) fn validate_path(path: &str) -> Result<(), String> {
    let is_name = |name: &str| !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    for segment in path.split('/').filter(|segment| segment.contains(['{', '}'])) {
        let Some(name) = parse_parameter(segment).filter(|name| is_name(name)) else {
            let expected = "a parameter is a whole segment such as {name}, of letters, digits and _";
            return Err(format!("the path {path} has the malformed segment {segment:?}; {expected}"));
        };
        if list_path_parameters(path).filter(|other| *other == name).count() > 1 {
            return Err(format!("the path {path} has the parameter {segment} twice"));
        }
    }
    Ok(())
}

/// Returns whether two configured paths match the same requests.
pub(crate) fn are_paths_equivalent(first: &str, second: &str) -> bool {
    parse_segments(&normalize_path(first)) == parse_segments(&normalize_path(second))
}

/// Ordered by precedence.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Segment {
    Literal(String),
    Parameter,
}

fn parse_segments(path: &str) -> Vec<Segment> {
    let parse = |segment: &str| match parse_parameter(segment) {
        Some(_) => Segment::Parameter,
        None => Segment::Literal(segment.into()),
    };
    path.split('/').map(parse).collect()
}

/// Decodes each segment separately, so that `%2F` stays inside its parameter.
fn matches_segments(segments: &[Segment], raw_path: &str) -> bool {
    let mut values = raw_path.split('/').map(|value| percent_decode_str(value).decode_utf8());
    let is_match = |segment: &Segment| match (segment, values.next()) {
        (Segment::Literal(literal), Some(Ok(value))) => *literal == value,
        (Segment::Parameter, Some(Ok(value))) => !value.is_empty(),
        _ => false,
    };
    segments.iter().all(is_match) && values.next().is_none()
}

fn trim_path(path: &str) -> &str {
    match path.trim_end_matches('/') {
        "" => "/",
        path => path,
    }
}

/// A map from paths to routes.
#[derive(Debug)]
pub(crate) struct RouteTable<T> {
    literals: BTreeMap<String, T>,
    /// The paths that have parameters, in order of precedence, each with its normalized text.
    patterns: BTreeMap<Vec<Segment>, (Arc<str>, T)>,
}

impl<T> Default for RouteTable<T> {
    fn default() -> Self {
        Self { literals: BTreeMap::new(), patterns: BTreeMap::new() }
    }
}

impl<T> RouteTable<T> {
    /// Adds `route`. Returns the route with an equivalent `path` that it replaces.
    pub(crate) fn insert(&mut self, path: &str, route: T) -> Option<T> {
        let path = normalize_path(path);
        if list_path_parameters(&path).next().is_none() {
            return self.literals.insert(path, route);
        }
        self.patterns.insert(parse_segments(&path), (path.into(), route)).map(|(_, replaced)| replaced)
    }

    /// Returns the route whose path is equivalent to the configured `path`.
    pub(crate) fn get(&self, path: &str) -> Option<&T> {
        let path = normalize_path(path);
        self.literals.get(&path).or_else(|| self.patterns.get(&parse_segments(&path)).map(|(_, route)| route))
    }

    /// Returns the route of `request`. Allocates only if its path has a percent-encoded byte.
    pub(crate) fn find(&self, request: &Request<'_>) -> Option<&T> {
        self.find_with_pattern(request).map(|(route, _)| route)
    }

    /// Like [`find`](Self::find), and also returns the argument for [`Request::with_path_pattern`].
    pub(crate) fn find_with_pattern(&self, request: &Request<'_>) -> Option<(&T, Option<&Arc<str>>)> {
        let raw_path = trim_path(request.raw_path());
        let literal = match raw_path.contains('%') {
            true => self.literals.get(trim_path(&request.path())),
            false => self.literals.get(raw_path),
        };
        literal.map(|route| (route, None)).or_else(|| {
            let (_, (pattern, route)) =
                self.patterns.iter().find(|(segments, _)| matches_segments(segments, raw_path))?;
            Some((route, Some(pattern)))
        })
    }
}
