//! Names of topics and subscriptions: checked once, and safe to put in a URL.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Error;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The two kinds of resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Topic,
    Subscription,
}

impl Kind {
    pub(super) fn get_collection(self) -> &'static str {
        match self {
            Self::Topic => "topics",
            Self::Subscription => "subscriptions",
        }
    }
}

/// A full, valid name: `projects/{project}/{collection}/{id}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Name(String);

impl Name {
    /// Takes an id within `project`, or a full name in any project.
    pub(super) fn new(kind: Kind, project: &str, name: &str) -> Result<Self, Error> {
        let collection = kind.get_collection();
        let noun = collection.trim_end_matches('s');
        let (project, id) = match name.split('/').collect::<Vec<_>>()[..] {
            ["projects", project, middle, id] if middle == collection => (project, id),
            [id] => (project, id),
            _ => {
                return Err(Error::invalid(format!("{name:?} is neither an id nor projects/PROJECT/{collection}/ID")));
            }
        };
        check_project(project)?;
        let valid = (3..=255).contains(&id.len())
            && id.starts_with(|c: char| c.is_ascii_alphabetic())
            && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.~+%".contains(&b))
            && !id.starts_with("goog");
        if !valid {
            return Err(Error::invalid(format!(
                "{id:?} is not a {noun} id: use 3 to 255 letters, digits and -_.~+%, a letter first, and no \"goog\" prefix"
            )));
        }
        Ok(Self(format!("projects/{project}/{collection}/{id}")))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    /// The path below `/v1/`, ending in `suffix`.
    pub(super) fn get_path(&self, suffix: &str) -> String {
        format!("{}{suffix}", utf8_percent_encode(&self.0, ESCAPED))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Accepts project ids and numbers, and the older `domain:id` form.
pub(super) fn check_project(project: &str) -> Result<(), Error> {
    let valid = project.starts_with(|c: char| c.is_ascii_alphanumeric())
        && project.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.:".contains(&b));
    if valid { Ok(()) } else { Err(Error::invalid(format!("{project:?} is not a project id, such as \"my-project\""))) }
}
