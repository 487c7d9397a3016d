//! Noticing an HTTP/2 head that has begun and not ended, which h2 does not tell. No I/O.

use tokio::time::Instant;

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

/// Follows the boundaries of the client's frames (RFC 9113, section 4.1).
pub struct HeaderBlocks {
    /// Of the current frame.
    payload_left: usize,
    /// As much as has come of the next frame's header.
    header: Vec<u8>,
    /// Whether a head goes on after the current frame.
    continues: bool,
    unfinished: Option<Unfinished>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished {
    pub since: Instant,
    pub bytes: usize,
    /// Those of them that came in whole frames, which h2 has decoded.
    pub decoded: usize,
}

impl HeaderBlocks {
    pub fn new() -> Self {
        let header = Vec::with_capacity(FRAME_HEADER_BYTES);
        Self { payload_left: PREFACE_BYTES, header, continues: false, unfinished: None }
    }

    pub fn unfinished(&self) -> Option<Unfinished> {
        self.unfinished
    }

    pub fn advance(&mut self, mut bytes: &[u8], now: Instant) {
        while !bytes.is_empty() {
            let taken = if self.payload_left > 0 {
                let taken = self.payload_left.min(bytes.len());
                self.payload_left -= taken;
                taken
            } else {
                let taken = (FRAME_HEADER_BYTES - self.header.len()).min(bytes.len());
                self.header.extend_from_slice(&bytes[..taken]);
                self.begin_frame(now);
                taken
            };
            bytes = &bytes[taken..];
            let is_between_frames = self.payload_left == 0 && self.header.is_empty();
            if let Some(head) = &mut self.unfinished {
                head.bytes += taken;
                head.decoded = if is_between_frames { head.bytes } else { head.decoded };
            }
            self.unfinished.take_if(|_| is_between_frames && !self.continues);
        }
    }

    fn begin_frame(&mut self, now: Instant) {
        // Until its type is known, any frame may be a head.
        self.unfinished.get_or_insert(Unfinished { since: now, bytes: 0, decoded: 0 });
        let [high, middle, low, kind, flags, _, _, _, _] = self.header[..] else { return };
        self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
        self.header.clear();
        if kind == HEADERS || kind == CONTINUATION {
            self.continues = flags & END_HEADERS == 0;
        } else if !self.continues {
            self.unfinished = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_head_is_unfinished_and_only_until_its_last_byte() {
        let frame =
            |kind, flags, length: u8| [vec![0, 0, length, kind, flags, 0, 0, 0, 1], vec![1; length.into()]].concat();
        let head = [frame(HEADERS, 0, 5), frame(CONTINUATION, 0, 0), frame(CONTINUATION, END_HEADERS, 3)].concat();
        let (mut blocks, now) = (HeaderBlocks::new(), Instant::now());
        blocks.advance(&[&[0; PREFACE_BYTES][..], &frame(0x4, 0, 0), &frame(HEADERS, END_HEADERS, 9)].concat(), now);
        for (before, byte) in head.iter().enumerate() {
            assert_eq!(blocks.unfinished().map_or(0, |head| head.bytes), before);
            blocks.advance(&[*byte], now);
        }
        assert_eq!(blocks.unfinished(), None);
        blocks.advance(&frame(0x0, 0, 200)[..100], now);
        assert_eq!(blocks.unfinished(), None);
    }
}
