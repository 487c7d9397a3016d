//! Gathering what an HTTP/2 connection writes in one turn of its task into few system calls.
//!
//! h2 flushes after each DATA frame of more than a few hundred bytes, so eight responses that are ready together would be
//! eight packets. Here its flushes wait for the end of the task's poll, so no timer delays them.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

/// One TLS record. A full frame of a large body is just over this, and so is not copied.
pub const CORK_BYTES: usize = 16 * 1024;

/// A reference to it is the stream. The lock is never contended, since one task does all the polling.
pub struct Cork<S>(Mutex<BufWriter<S>>);

impl<S: AsyncWrite + Unpin> Cork<S> {
    pub fn new(stream: S) -> Self {
        Self(Mutex::new(BufWriter::with_capacity(CORK_BYTES, stream)))
    }

    /// Runs whatever writes to the stream, and flushes after each of its polls. The work has to end with a
    /// shutdown, which waits for the flush. Otherwise what a slow peer has not yet taken is lost.
    pub async fn flushing<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut work = pin!(work);
        poll_fn(|cx| {
            let polled = work.as_mut().poll(cx);
            match (polled, Pin::new(&mut *self.0.lock()).poll_flush(cx)) {
                (Poll::Pending, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
                (polled, _) => polled.map(Ok),
            }
        })
        .await
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for &Cork<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for &Cork<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn writes_leave_together_as_soon_as_the_work_waits() {
        let (ours, mut theirs) = duplex(64);
        let (cork, mut received) = (Cork::new(ours), [0; 8]);
        let work = async {
            for piece in [b"ab", b"cd"] {
                (&cork).write_all(piece).await.unwrap();
                (&cork).flush().await.unwrap();
                assert!(theirs.read(&mut received).now_or_never().is_none());
            }
            theirs.read(&mut received).await.unwrap()
        };
        assert_eq!(cork.flushing(work).await.unwrap(), 4);
    }

    #[tokio::test]
    async fn a_slow_reader_holds_the_writer_back_and_gets_every_byte() {
        let sent: Vec<u8> = (0..3 * CORK_BYTES).map(|index| (index % 251) as u8).collect();
        for shuts_down in [false, true] {
            let (ours, mut theirs) = duplex(100);
            let (cork, mut received) = (Cork::new(ours), vec![0; sent.len()]);
            let writer = Mutex::new(0);
            let mut writing = pin!(cork.flushing(async {
                for piece in sent.chunks(1000) {
                    (&cork).write_all(piece).await.unwrap();
                    *writer.lock() += piece.len();
                }
                if shuts_down { (&cork).shutdown().await.unwrap() } else { pending().await }
            }));
            assert!(writing.as_mut().now_or_never().is_none());
            assert_eq!(*writer.lock(), 16_000);
            let mut reading = pin!(theirs.read_exact(&mut received));
            tokio::select! {
                read = &mut reading => read.unwrap(),
                written = writing => written.and(reading.await).unwrap(),
            };
            assert!(received == sent);
        }
    }

    #[tokio::test]
    async fn a_flush_that_fails_ends_the_work() {
        let cork = Cork::new(duplex(64).0);
        let work = async {
            (&cork).write_all(b"lost").await.unwrap();
            pending::<()>().await;
        };
        assert_eq!(cork.flushing(work).await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
}
