//! A TCP connection that can be watched and cut while hyper reads and writes it.

use std::{
    io::{self, ErrorKind::WouldBlock, IoSlice},
    mem::MaybeUninit,
    net::Shutdown,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

use super::outbox::Addressee;

#[derive(Clone)]
pub struct Socket {
    shared: Arc<Addressee>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self { shared: Arc::new(Addressee::new(stream)) }
    }

    fn stream(&self) -> &TcpStream {
        &self.shared.stream
    }

    /// Resolves once the peer has closed its side, even behind bytes that nobody has read.
    pub async fn hung_up(&self) {
        // The socket is not registered for priority data, so this interest is met by a hang-up alone.
        let _ = self.stream().ready(Interest::PRIORITY).await;
    }

    /// Whether the peer has neither sent anything nor closed. It asks the kernel, since a busy runtime hears of it late.
    pub fn is_quiet(&self) -> bool {
        SockRef::from(self.stream()).peek(&mut [MaybeUninit::uninit()]).is_err_and(|error| error.kind() == WouldBlock)
    }

    /// Keeps the next write out of the outbox.
    pub fn write_next_at_once(&self) {
        self.shared.may_post.store(false, Relaxed);
    }

    /// Whether its writer is waiting to write.
    pub fn is_blocked(&self) -> bool {
        self.shared.is_blocked.load(Relaxed)
    }

    /// Resolves when no write is left in the outbox or waiting for room.
    pub async fn settled(&self) {
        self.shared.settled().await;
    }

    /// Makes the coming close a reset, which no peer can take for the end of a message.
    pub fn reset_on_close(&self) {
        let _ = SockRef::from(self.stream()).set_linger(Some(Duration::ZERO));
    }

    fn poll_send<T>(&self, cx: &mut Context<'_>, send: impl Fn() -> io::Result<T>) -> Poll<io::Result<T>> {
        loop {
            ready!(self.stream().poll_write_ready(cx))?;
            match self.stream().try_io(Interest::WRITABLE, &send) {
                Err(error) if error.kind() == WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.stream().poll_read_ready(cx))?;
            let mut read = 0;
            let result = self.stream().try_io(Interest::READABLE, || {
                read = self.stream().try_read_buf(buf)?;
                // A short read has emptied the socket. Telling tokio so saves the call that would find it empty.
                if read > 0 && buf.remaining() > 0 { Err(WouldBlock.into()) } else { Ok(()) }
            });
            match result {
                _ if read > 0 => {
                    self.shared.may_post.store(true, Relaxed);
                    return Poll::Ready(Ok(()));
                }
                Err(error) if error.kind() == WouldBlock => {}
                // The kernel reports a reset once. If a posted write was told, this end is not a clean one.
                result => return Poll::Ready(result.and_then(|()| self.shared.failure())),
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let posted = self.shared.may_post.swap(false, Relaxed).then(|| self.shared.post(bufs)).flatten();
        let written = match posted {
            Some(length) => Poll::Ready(Ok(length)),
            None => self.poll_send(cx, || {
                self.shared.settle()?;
                match (SockRef::from(self.stream()), bufs) {
                    (socket, [only]) => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
                    (socket, _) => socket.send_vectored_with_flags(bufs, libc::MSG_NOSIGNAL),
                }
            }),
        };
        self.shared.is_blocked.store(written.is_pending(), Relaxed);
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// What was posted goes out without the writer's help, as what the kernel holds does.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A socket with nothing posted can be shut down even while it is not writable.
        match self.shared.settle() {
            Err(error) if error.kind() == WouldBlock => ready!(self.poll_send(cx, || self.shared.settle()))?,
            result => result?,
        }
        Poll::Ready(SockRef::from(self.stream()).shutdown(Shutdown::Write))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // The process may exit as soon as its last connection is dropped.
        let _ = self.shared.settle();
    }
}

#[cfg(test)]
mod tests;
