//! A TCP connection that can be watched while it is read and written.

use std::{
    io::{self, ErrorKind::WouldBlock, IoSlice},
    net::Shutdown,
    os::fd::{AsFd, BorrowedFd},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

use crate::platform;

/// The idle time before a TCP keep-alive probe, and between two of them. Go uses the same, which finds a
/// dead peer in 2.5 minutes.
pub const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// After this many bytes without a pause, the reader gives other tasks a turn. h2 keeps a record of some hundred bytes
/// for each frame until the stream's task has taken it, so a megabyte of tiny frames must not be read in one go.
const MAX_READ_IN_A_ROW: usize = 128 * 1024;

pub fn keep_alive(socket: &impl AsFd) -> io::Result<()> {
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE).with_interval(KEEP_ALIVE))
}

/// For the error of a write. What the peer sent before it closed can still be read.
pub fn is_closed_by_peer(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

/// Clones share the connection, which closes with the last of them.
#[derive(Clone)]
pub struct Socket {
    shared: Arc<Shared>,
    read_in_a_row: usize,
}

struct Shared {
    stream: TcpStream,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        let shared = Shared { stream, bytes_read: AtomicU64::new(0), bytes_written: AtomicU64::new(0) };
        Self { shared: Arc::new(shared), read_in_a_row: 0 }
    }

    pub fn stream(&self) -> &TcpStream {
        &self.shared.stream
    }

    pub fn bytes_read(&self) -> u64 {
        self.shared.bytes_read.load(Relaxed)
    }

    pub fn bytes_written(&self) -> u64 {
        self.shared.bytes_written.load(Relaxed)
    }

    /// What has been written and has not reached the peer. Where the system does not say, it counts as nothing.
    pub fn backlog(&self) -> usize {
        platform::unacknowledged_bytes(self).unwrap_or(0)
    }

    /// What has reached the peer.
    pub fn bytes_delivered(&self) -> u64 {
        self.bytes_written().saturating_sub(self.backlog() as u64)
    }

    /// Resolves once the peer has closed its side or the connection has failed, even behind bytes that nobody has read.
    pub async fn hung_up(&self) {
        if let Err(error) = platform::hung_up(self.stream()).await {
            tracing::debug!("cannot watch a connection, so it counts as closed: {error}");
        }
    }

    /// Resolves once the peer has reset the connection, or has stopped answering keep-alive probes.
    pub async fn failed(&self) {
        if let Err(error) = self.stream().ready(Interest::ERROR).await {
            tracing::debug!("cannot watch a connection, so it counts as failed: {error}");
        }
    }

    /// Whether the peer has neither sent anything nor closed. It asks the kernel, since a busy runtime hears of it late.
    pub fn is_quiet(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    /// Like `is_quiet`, but by what the runtime has heard, which mostly costs no system call.
    pub fn seems_quiet(&self) -> bool {
        let ask = || if self.is_quiet() { Err(WouldBlock.into()) } else { Ok(()) };
        self.stream().try_io(Interest::READABLE, ask).is_err()
    }

    /// Whether the peer has not closed, by the kernel's word.
    pub fn is_open(&self) -> bool {
        !platform::has_peer_closed(self.stream())
    }

    /// Whether the close is to be a reset, which no peer can take for the end of a message.
    pub fn reset_on_close(&self, resets: bool) -> io::Result<()> {
        SockRef::from(self).set_linger(resets.then_some(Duration::ZERO))
    }

    /// Whether the peer has reset the connection, as its kernel does for bytes that nobody will read.
    pub fn was_reset(&self) -> bool {
        self.stream().peer_addr().is_err()
    }

    pub fn close_sending_side(&self) -> io::Result<()> {
        self.shut_down(Shutdown::Write)
    }

    pub fn close_receiving_side(&self) -> io::Result<()> {
        self.shut_down(Shutdown::Read)
    }

    fn shut_down(&self, side: Shutdown) -> io::Result<()> {
        match SockRef::from(self).shutdown(side) {
            // Both sides have closed already.
            Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            result => result,
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream().as_fd()
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read_before = std::mem::take(&mut self.read_in_a_row);
        if read_before >= MAX_READ_IN_A_ROW {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        loop {
            ready!(self.stream().poll_read_ready(cx))?;
            let mut read = 0;
            let result = self.stream().try_io(Interest::READABLE, || {
                read = self.stream().try_read_buf(buf)?;
                // A short read has emptied the socket. Saying so saves the call that would find it empty.
                if read > 0 && buf.remaining() > 0 { Err(WouldBlock.into()) } else { Ok(()) }
            });
            match result {
                _ if read > 0 => {
                    self.read_in_a_row = read_before + read;
                    self.shared.bytes_read.fetch_add(read as u64, Relaxed);
                    return Poll::Ready(Ok(()));
                }
                Err(error) if error.kind() == WouldBlock => {}
                result => return Poll::Ready(result),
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
        let send = || match (SockRef::from(&*self), bufs) {
            (socket, [only]) => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
            (socket, _) => socket.send_vectored_with_flags(bufs, libc::MSG_NOSIGNAL),
        };
        loop {
            ready!(self.stream().poll_write_ready(cx))?;
            match self.stream().try_io(Interest::WRITABLE, send) {
                Ok(written) => {
                    self.shared.bytes_written.fetch_add(written as u64, Relaxed);
                    return Poll::Ready(Ok(written));
                }
                Err(error) if error.kind() == WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.close_sending_side())
    }
}
