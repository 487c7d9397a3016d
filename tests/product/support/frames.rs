//! HTTP/2 frame by frame, for what no library would send.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Raw, soon};

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;
/// Flags.
pub const END_STREAM: u8 = 1;
pub const ACK: u8 = 1;
pub const END_HEADERS: u8 = 4;
/// Header blocks, from HPACK's static table.
pub const GET: &[u8] = b"\x82\x86\x84\x01\x01h";
pub const POST: &[u8] = b"\x83\x86\x84\x01\x01h";
pub const OK: &[u8] = b"\x88";

#[derive(Debug)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

impl Raw {
    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        soon("a write", self.0.write_all(bytes)).await.unwrap();
    }

    pub async fn send_frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.send_bytes(&frame(kind, flags, stream, payload)).await;
    }

    /// As a client, with this window for each stream and a large one for the connection.
    pub async fn open_http2(&mut self, window: u32) {
        self.write("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
        self.send_settings(window).await;
    }

    pub async fn accept_http2(&mut self, window: u32) {
        self.through("SM\r\n\r\n").await;
        self.send_settings(window).await;
    }

    async fn send_settings(&mut self, window: u32) {
        self.send_frame(SETTINGS, 0, 0, &[&[0, 4][..], &window.to_be_bytes()].concat()).await;
        self.send_frame(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes()).await;
    }

    /// Acknowledges settings and pings on the way. `None` at the connection's end.
    pub async fn frame(&mut self) -> Option<Frame> {
        let mut header = [0; 9];
        soon("a frame", self.0.read_exact(&mut header)).await.ok()?;
        let [high, middle, low, kind, flags, stream @ ..] = header;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        self.0.read_exact(&mut payload).await.ok()?;
        match (kind, flags) {
            (SETTINGS, 0) => self.send_frame(SETTINGS, ACK, 0, &[]).await,
            (PING, 0) => self.send_frame(PING, ACK, 0, &payload).await,
            _ => {}
        }
        Some(Frame { kind, flags, stream: u32::from_be_bytes(stream), payload })
    }

    /// Passes over other frames, but never over a reset or a GOAWAY.
    pub async fn frame_of(&mut self, kind: u8) -> Frame {
        loop {
            match self.frame().await.expect("the connection has ended") {
                frame if frame.kind == kind => return frame,
                frame => assert!(![RST_STREAM, GOAWAY].contains(&frame.kind), "{frame:?}"),
            }
        }
    }

    /// Resolves when the peer has read all that was sent before.
    pub async fn ping(&mut self) {
        self.send_frame(PING, 0, 0, &[0; 8]).await;
        self.frame_of(PING).await;
    }

    /// The length of the next body, which has to be the only one under way.
    pub async fn body_length(&mut self) -> usize {
        let mut length = 0;
        loop {
            let data = self.frame_of(DATA).await;
            length += data.payload.len();
            if data.flags & END_STREAM != 0 {
                return length;
            }
        }
    }
}
