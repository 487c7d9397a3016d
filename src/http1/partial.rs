//! Gathering a head, or a set of trailers, that comes in several reads.

use super::Error;
use crate::message::MAX_HEAD_BYTES;

/// httparse starts over each time. Up to here that is cheap, and refuses nonsense at once. A longer head is parsed only
/// when its end may have come, or one that trickles in would take quadratic time.
const ALWAYS_PARSED: usize = 1024;

/// The start of a head whose rest is still to come. It holds nothing while heads come whole.
#[derive(Default)]
pub struct Partial(Vec<u8>);

/// A whole head with its length in bytes, or `None` if the bytes are only the start of one.
pub type Parsed<T> = Result<Option<(T, usize)>, Error>;

impl Partial {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.0.capacity()
    }

    /// Takes all of the input, or what is left of the head.
    #[inline]
    pub fn read<T>(&mut self, input: &mut &[u8], parse: impl FnOnce(&[u8]) -> Parsed<T>) -> Result<Option<T>, Error> {
        let earlier = self.0.len();
        let piece = &input[..input.len().min(MAX_HEAD_BYTES - earlier)];
        let parsed = if earlier == 0 {
            parse(piece)?
        } else {
            self.append(piece);
            let is_due = self.0.len() <= ALWAYS_PARSED || has_empty_line(&self.0[earlier.saturating_sub(2)..]);
            if is_due { parse(&self.0)? } else { None }
        };
        if let Some((head, length)) = parsed {
            // An end among the earlier bytes would have been found then.
            *input = &input[length.checked_sub(earlier).ok_or(Error::Malformed)?..];
            self.0 = Vec::new();
            return Ok(Some(head));
        }
        if earlier == 0 {
            self.append(piece);
        }
        *input = &input[piece.len()..];
        if self.0.len() < MAX_HEAD_BYTES { Ok(None) } else { Err(Error::TooLarge) }
    }

    fn append(&mut self, piece: &[u8]) {
        self.0.reserve_exact((self.0.len() + piece.len()).next_power_of_two() - self.0.len());
        self.0.extend_from_slice(piece);
    }
}

fn has_empty_line(bytes: &[u8]) -> bool {
    memchr::memchr_iter(b'\n', bytes).any(|end| matches!(bytes[end + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
}
