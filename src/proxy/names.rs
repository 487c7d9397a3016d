//! A sieve over a head's header names.
//!
//! The stages ask about some twenty headers that are nearly always absent, and each such lookup costs a hash.

use http::{HeaderMap, HeaderName};

#[derive(Clone, Copy)]
pub struct Names(u128);

impl Names {
    pub fn of(headers: &HeaderMap) -> Self {
        Self(headers.keys().fold(0, |names, name| names | bit(name)))
    }

    /// False only if the head had no such header.
    #[inline]
    pub fn may_hold(self, name: &HeaderName) -> bool {
        self.0 & bit(name) != 0
    }
}

#[inline]
fn bit(name: &HeaderName) -> u128 {
    let name = name.as_str().as_bytes();
    let ends = usize::from(*name.first().unwrap_or(&0)) * 3 + usize::from(*name.last().unwrap_or(&0));
    1 << ((name.len() * 11 + ends) % 128)
}
