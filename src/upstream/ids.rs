//! The names of revisions and replicas in `run`.

use std::{fmt, num::ParseIntError, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct RevisionId(u64);

impl RevisionId {
    pub const FIRST: Self = Self(1);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl From<u64> for RevisionId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<RevisionId> for u64 {
    fn from(RevisionId(number): RevisionId) -> Self {
        number
    }
}

impl fmt::Display for RevisionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:05}", self.0)
    }
}

impl FromStr for RevisionId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse().map(Self).map_err(|_| "expected a revision's number, such as 3 or 00003")
    }
}

/// Counts from 1 in each revision. The number of a replica that has stopped is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaNumber(u16);

impl ReplicaNumber {
    pub const FIRST: Self = Self(1);

    pub fn lowest_free(is_taken: impl Fn(Self) -> bool) -> Self {
        (1..=u16::MAX).map(Self).find(|&number| !is_taken(number)).unwrap_or(Self::FIRST)
    }
}

impl fmt::Display for ReplicaNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for ReplicaNumber {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
