//! Selects the headers and query parameters of a request that the journal keeps: only those that its route asks for.

use crate::http::{Access, Request};

/// Which *fields* (headers and query parameters) a route's journal keeps. Names match ignoring case and punctuation.
#[derive(Clone, Debug, Default)]
pub(super) struct FieldRules {
    /// Whether `Route::journal_fields` has been called.
    pub(super) has_list: bool,
    /// Each name, and whether it is kept or withheld. The last rule for a name applies.
    rules: Vec<(String, bool)>,
}

impl FieldRules {
    pub(super) fn keep(&mut self, name: &str) {
        self.rules.push((name.into(), true));
    }

    pub(super) fn withhold(&mut self, name: &str) {
        self.rules.push((name.into(), false));
    }

    /// Returns `Some(true)` if `name` is kept, `Some(false)` if it is withheld, and `None` if no rule names it.
    fn find_rule(&self, name: &str) -> Option<bool> {
        fn normalize(name: &str) -> impl Iterator<Item = char> {
            name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase())
        }
        self.rules.iter().rfind(|(rule, _)| normalize(rule).eq(normalize(name))).map(|&(_, is_kept)| is_kept)
    }

    /// The head of `request` without the withheld fields, and their names. `None` if no rule withholds any.
    pub(super) fn remove_withheld(&self, request: &Request<'_>) -> Option<(Vec<u8>, Vec<String>)> {
        self.rules.iter().any(|&(_, is_kept)| !is_kept).then(|| {
            let mut withheld = Vec::new();
            let head = filter_head(request, |_, name| {
                let is_withheld = self.find_rule(name) == Some(false);
                withheld.extend(is_withheld.then(|| name.to_owned()));
                !is_withheld
            });
            (head, withheld)
        })
    }

    /// The head of `request` with only the fields that a rule keeps, or that have no rule and are read in `accesses`.
    pub(super) fn select(&self, request: &Request<'_>, accesses: &[Access]) -> Vec<u8> {
        filter_head(request, |kind, name| {
            let is_read = |access: &Access| match (kind, access) {
                (FieldKind::Header, Access::Header(read)) => read.eq_ignore_ascii_case(name),
                (FieldKind::Parameter, Access::Parameter(read)) => read == name,
                _ => false,
            };
            self.find_rule(name).unwrap_or_else(|| accesses.iter().any(is_read))
        })
    }
}

#[derive(Clone, Copy)]
enum FieldKind {
    Header,
    Parameter,
}

/// The method and path of `request`, with the fields that `is_kept` accepts.
fn filter_head(request: &Request<'_>, mut is_kept: impl FnMut(FieldKind, &str) -> bool) -> Vec<u8> {
    let request = request.with_access_log(None);
    // Not the whole target: an absolute URL can have a password in it.
    let mut head = [request.method(), " ", request.raw_path()].concat().into_bytes();
    let mut separator = b'?';
    for pair in request.raw_query().split('&').map(str::as_bytes) {
        if form_urlencoded::parse(pair).any(|(name, _)| is_kept(FieldKind::Parameter, &name)) {
            head.push(std::mem::replace(&mut separator, b'&'));
            head.extend_from_slice(pair);
        }
    }
    head.extend_from_slice(b" HTTP/1.1\r\n");
    for (name, value) in request.headers().filter(|(name, _)| is_kept(FieldKind::Header, name)) {
        [name.as_bytes(), b": ", value, b"\r\n"].iter().for_each(|part| head.extend_from_slice(part));
    }
    head.extend_from_slice(b"\r\n");
    head
}
