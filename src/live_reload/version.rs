//! What a page says of itself when it asks to be told of a change.

use std::{fmt, str::FromStr};

use crate::upstream::RevisionId;

/// What served a page. The next anteroom on the same port counts its revisions from 1 again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PageVersion {
    pub instance: u32,
    pub revision: RevisionId,
}

impl fmt::Display for PageVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.instance, self.revision)
    }
}

impl FromStr for PageVersion {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (instance, revision) = text.split_once('-').ok_or(())?;
        Ok(Self { instance: instance.parse().map_err(drop)?, revision: revision.parse().map_err(drop)? })
    }
}
