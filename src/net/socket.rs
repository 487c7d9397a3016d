//! A TCP connection that can be watched and cut while hyper reads and writes it.

use std::{
    io::{self, ErrorKind::WouldBlock, IoSlice, Write},
    net::Shutdown,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use rustix::net::SendFlags;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

/// Up to this size, copying a head and its body together costs less than having the kernel gather them.
const GATHERED: usize = 1024;

#[derive(Clone)]
pub struct Socket(Arc<TcpStream>);

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self(Arc::new(stream))
    }

    /// Resolves once the peer has closed its side, even behind bytes that nobody has read.
    pub async fn hung_up(&self) {
        // The socket is not registered for priority data, so this interest is met by a hang-up alone.
        let _ = self.0.ready(Interest::PRIORITY).await;
    }

    /// Makes the coming close a reset, which no peer can take for the end of a message.
    pub fn reset_on_close(&self) {
        let _ = SockRef::from(&*self.0).set_linger(Some(Duration::ZERO));
    }

    fn poll_send(
        &self,
        cx: &mut Context<'_>,
        send: impl Fn(SockRef<'_>) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.0.poll_write_ready(cx))?;
            match self.0.try_io(Interest::WRITABLE, || send(SockRef::from(&*self.0))) {
                Err(error) if error.kind() == WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            let mut read = 0;
            let result = self.0.try_io(Interest::READABLE, || {
                read = self.0.try_read_buf(buf)?;
                // A short read has emptied the socket. Telling tokio so saves the call that would find it empty.
                if read > 0 && buf.remaining() > 0 { Err(WouldBlock.into()) } else { Ok(()) }
            });
            match result {
                _ if read > 0 => return Poll::Ready(Ok(())),
                Err(error) if error.kind() == WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_send(cx, |socket| Ok(rustix::net::send(&*socket, buf, SendFlags::NOSIGNAL)?))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match bufs {
            [only] => self.poll_write(cx, only),
            _ if bufs.iter().map(|buf| buf.len()).sum::<usize>() <= GATHERED => {
                let mut gathered = io::Cursor::new([0; GATHERED]);
                let length = gathered.write_vectored(bufs)?;
                self.poll_write(cx, &gathered.get_ref()[..length])
            }
            _ => self.poll_send(cx, |socket| socket.send_vectored(bufs)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(SockRef::from(&*self.0).shutdown(Shutdown::Write))
    }
}
