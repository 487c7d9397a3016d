//! The last bytes of a stream, in bounded memory.

use std::collections::VecDeque;

#[derive(Default)]
pub struct Ring<const CAPACITY: usize>(VecDeque<u8>);

impl<const CAPACITY: usize> Ring<CAPACITY> {
    /// The oldest bytes make room.
    pub fn push(&mut self, bytes: &[u8]) {
        let bytes = &bytes[bytes.len().saturating_sub(CAPACITY)..];
        let excess = (self.0.len() + bytes.len()).saturating_sub(CAPACITY);
        self.0.drain(..excess);
        self.0.extend(bytes);
    }

    pub fn bytes(&mut self) -> &[u8] {
        self.0.make_contiguous()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_bytes_are_kept() {
        let mut ring = Ring::<4>::default();
        for (piece, kept) in [("ab", "ab"), ("cde", "bcde"), ("", "bcde"), ("0123456", "3456")] {
            ring.push(piece.as_bytes());
            assert_eq!(ring.bytes(), kept.as_bytes());
        }
    }
}
