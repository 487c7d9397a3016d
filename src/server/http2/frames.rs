//! What h2 does not tell of a client's frames: a head that has begun and not ended, and the answer to a PING.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, ReadBuf},
    time::Instant,
};

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 0x1;
const PING: u8 = 0x6;
const CONTINUATION: u8 = 0x9;
const ACK: u8 = 0x1;
const END_HEADERS: u8 = 0x4;

/// Follows the boundaries of the client's frames (RFC 9113, section 4.1).
pub struct Frames {
    /// Of the current frame.
    payload_left: usize,
    /// As much as has come of the next frame's header.
    header: Vec<u8>,
    /// Whether a head goes on after the current frame.
    continues: bool,
    unfinished: Option<Unfinished>,
    /// Whether the current frame answers a PING.
    is_pong: bool,
    last_pong: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished {
    pub since: Instant,
    pub bytes: usize,
    /// The part of `bytes` that came in whole frames, which h2 has decoded.
    pub decoded: usize,
}

impl Frames {
    pub fn new() -> Self {
        let header = Vec::with_capacity(FRAME_HEADER_BYTES);
        Self {
            payload_left: PREFACE_BYTES,
            header,
            continues: false,
            unfinished: None,
            is_pong: false,
            last_pong: None,
        }
    }

    pub fn unfinished(&self) -> Option<Unfinished> {
        self.unfinished
    }

    /// When the client has answered a PING since the last call.
    pub fn take_pong(&mut self) -> Option<Instant> {
        self.last_pong.take()
    }

    /// Blanks the payload of each answer to a PING, so that h2 takes it for a stray one. `go_away.rs` says why.
    fn advance(&mut self, mut bytes: &mut [u8], now: Instant) {
        while !bytes.is_empty() {
            let taken = if self.payload_left > 0 {
                let taken = self.payload_left.min(bytes.len());
                self.payload_left -= taken;
                if self.is_pong {
                    bytes[..taken].fill(0);
                }
                taken
            } else {
                let taken = (FRAME_HEADER_BYTES - self.header.len()).min(bytes.len());
                self.header.extend_from_slice(&bytes[..taken]);
                self.begin_frame(now);
                taken
            };
            bytes = &mut bytes[taken..];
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
        self.is_pong = kind == PING && flags & ACK != 0;
        if self.is_pong {
            self.last_pong = Some(now);
        }
        if kind == HEADERS || kind == CONTINUATION {
            self.continues = flags & END_HEADERS == 0;
        } else if !self.continues {
            self.unfinished = None;
        }
    }
}

/// The client's bytes on their way to h2.
pub struct FramesReader<'a, R> {
    pub inner: R,
    pub frames: &'a Mutex<Frames>,
}

impl<R: AsyncRead + Unpin> AsyncRead for FramesReader<'_, R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.inner).poll_read(cx, buf))?;
        self.frames.lock().advance(&mut buf.filled_mut()[start..], Instant::now());
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, length: u8) -> Vec<u8> {
        [vec![0, 0, length, kind, flags, 0, 0, 0, 1], vec![1; length.into()]].concat()
    }

    #[test]
    fn only_a_head_is_unfinished_and_only_until_its_last_byte() {
        let head = [frame(HEADERS, 0, 5), frame(CONTINUATION, 0, 0), frame(CONTINUATION, END_HEADERS, 3)].concat();
        let (mut frames, now) = (Frames::new(), Instant::now());
        let mut start = [&[0; PREFACE_BYTES][..], &frame(0x4, 0, 0), &frame(HEADERS, END_HEADERS, 9)].concat();
        frames.advance(&mut start, now);
        for (before, byte) in head.iter().enumerate() {
            assert_eq!(frames.unfinished().map_or(0, |head| head.bytes), before);
            frames.advance(&mut [*byte], now);
        }
        assert_eq!(frames.unfinished(), None);
        frames.advance(&mut frame(0x0, 0, 200)[..100], now);
        assert_eq!(frames.unfinished(), None);
    }

    #[test]
    fn only_the_answer_to_a_ping_is_changed_however_the_input_is_split() {
        let before = [vec![1; PREFACE_BYTES], frame(PING, 0, 8), frame(0x0, ACK, 8)].concat();
        let sent = [before.clone(), frame(PING, ACK, 8), frame(0x0, 0, 8)].concat();
        let mut expected = sent.clone();
        expected[before.len() + FRAME_HEADER_BYTES..][..8].fill(0);
        for size in [1, 5, 1000] {
            let (mut frames, mut bytes, now) = (Frames::new(), sent.clone(), Instant::now());
            for piece in bytes.chunks_mut(size) {
                frames.advance(piece, now);
            }
            assert_eq!((&bytes, frames.take_pong()), (&expected, Some(now)));
        }
    }
}
