//! Short digests that identify pods, failures and series of failures.

use md5::{Digest, Md5};

/// A fingerprint is the same in every process and release, so it can be stored in labels and annotations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint([u8; 8]);

impl Fingerprint {
    pub fn of(parts: &[&str]) -> Self {
        let digest = Md5::digest(parts.join("\n"));
        Self(std::array::from_fn(|index| digest[index]))
    }

    pub fn shard(self, shards: usize) -> usize {
        usize::from(self.0[0]) % shards
    }
}

impl std::fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
