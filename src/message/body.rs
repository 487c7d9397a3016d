//! A body on its way from one hop to the other.

use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Headers;

#[derive(Clone, Debug)]
pub enum Frame {
    /// Never empty.
    Data(Bytes),
    /// Nothing follows them.
    Trailers(Box<Headers>),
}

impl Frame {
    /// What it adds to the body's length. Trailers add nothing.
    pub fn data_len(&self) -> usize {
        if let Self::Data(data) = self { data.len() } else { 0 }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("there is no memory left to hold the body")]
    OutOfMemory,
    /// The sender cut the body or framed it wrongly.
    #[error("{0:#}")]
    Broken(anyhow::Error),
}

impl BodyError {
    pub fn broken(cause: impl Into<anyhow::Error>) -> Self {
        Self::Broken(cause.into())
    }
}

/// Whoever sends a body on takes the next frame only when it has written the last, so a slow reader holds the writer back.
pub trait Body: Send {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>>;

    /// Has to be called in place of `poll_frame` while no frame can be taken. What does not depend on the reader goes on
    /// in it, such as the upload that a response has overtaken.
    fn drive(&mut self, _: &mut Context<'_>) {}

    /// Whether `drive` has had to give the body up, for lack of memory or for its size. The next frame is then the error,
    /// and can be taken at once.
    fn is_given_up(&self) -> bool {
        false
    }

    /// Whether it is known that no frame is left.
    fn is_end(&self) -> bool;

    /// How many bytes are left, if that is known.
    fn length(&self) -> Option<u64>;
}

impl Body for Bytes {
    fn poll_frame(&mut self, _: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        Poll::Ready(Ok((!self.is_empty()).then(|| Frame::Data(std::mem::take(self)))))
    }

    fn is_end(&self) -> bool {
        self.is_empty()
    }

    fn length(&self) -> Option<u64> {
        Some(self.len() as u64)
    }
}

impl Body for mpsc::Receiver<Bytes> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        self.poll_recv(cx).map(|piece| Ok(piece.map(Frame::Data)))
    }

    fn is_end(&self) -> bool {
        false
    }

    fn length(&self) -> Option<u64> {
        None
    }
}
