//! A sieve over a head's header names.
//!
//! The stages ask about some twenty headers that are nearly always absent, and each such lookup costs a hash.

use http::{HeaderMap, HeaderName};

#[derive(Clone, Copy)]
pub struct Names(u128);

impl Names {
    pub fn of(headers: &HeaderMap) -> Self {
        Self(headers.keys().fold(0, |names, name| names | bit(name.as_str())))
    }

    /// From names in lower case.
    pub const fn listed(names: &[&str]) -> Self {
        match names {
            [] => Self(0),
            [first, rest @ ..] => Self(bit(first) | Self::listed(rest).0),
        }
    }

    /// False only if the head had no such header.
    #[inline]
    pub fn may_hold(self, name: &HeaderName) -> bool {
        self.0 & bit(name.as_str()) != 0
    }

    pub fn may_hold_any(self, names: Self) -> bool {
        self.0 & names.0 != 0
    }
}

#[inline]
const fn bit(name: &str) -> u128 {
    let ends = match *name.as_bytes() {
        [first, .., last] => first as usize * 3 + last as usize,
        _ => 0,
    };
    1 << ((name.len() * 11 + ends) % 128)
}
