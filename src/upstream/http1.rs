//! An HTTP/1 connection to the app.

use std::{
    error::Error,
    io::{self, ErrorKind, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use anyhow::anyhow;
use bytes::Bytes;
use http::{Request, Response, Version};
use hyper::{client::conn::http1::SendRequest, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::{
    HeaderCase, Repeat, RequestBody, SendError,
    head_copy::HeadCopy,
    head_guard::{HeadError, HeadGuard},
};
use crate::net::{self, Descriptor, Socket, body::Source, protocol};

/// Dropping it closes the connection, without waiting for an upload that a frozen app would never take.
pub(super) struct H1Connection {
    sender: SendRequest<RequestBody>,
    pub socket: Socket,
    heads: Arc<Mutex<Heads>>,
    case: HeaderCase,
    has_answered_in_http10: bool,
    _task: AbortOnDropHandle<()>,
}

/// What follows the current request's two heads as they cross the socket.
#[derive(Default)]
struct Heads {
    request: HeadCopy,
    response: HeadGuard,
}

impl H1Connection {
    pub async fn open(
        socket: Socket,
        app: SocketAddr,
        case: HeaderCase,
        descriptor: Descriptor,
    ) -> hyper::Result<Self> {
        let heads = Arc::<Mutex<Heads>>::default();
        let stream = AppStream { socket: socket.clone(), heads: Arc::clone(&heads) };
        let mut builder = protocol::traffic_client();
        builder.preserve_header_case(case == HeaderCase::AsReceived);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
        let task = tokio::spawn(async move {
            match connection.with_upgrades().await {
                Ok(()) => debug!("a connection to the app at {app} has ended"),
                Err(error) => debug!("a connection to the app at {app} has failed: {:#}", anyhow::Error::new(error)),
            }
            drop(descriptor);
        });
        Ok(Self { sender, socket, heads, case, has_answered_in_http10: false, _task: AbortOnDropHandle::new(task) })
    }

    pub async fn send(
        &mut self,
        request: &mut Request<RequestBody>,
        repeat: Repeat,
    ) -> Result<Response<Source>, SendError> {
        {
            let mut heads = self.heads.lock();
            heads.response = HeadGuard::default();
            if repeat == Repeat::Allowed {
                heads.request.start();
            }
        }
        let mut error = match self.sender.try_send_request(std::mem::take(request)).await {
            Ok(response) => {
                self.heads.lock().request.stop();
                self.has_answered_in_http10 = response.version() == Version::HTTP_10;
                return Ok(response.map(Source::Http1));
            }
            Err(error) => error,
        };
        if let Some(unsent) = error.take_message() {
            *request = unsent;
            return Err(SendError::Unsent(error.into_error().into()));
        }
        let error = error.into_error();
        let guarded = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref());
        match guarded {
            Some(HeadError::Tls) => return Err(SendError::Tls(error.into())),
            None if !error.is_parse() => {}
            _ => return Err(SendError::Malformed(error.into())),
        }
        if repeat == Repeat::Allowed {
            let copy = std::mem::take(&mut self.heads.lock().request);
            let unusable = |cause| SendError::Reset(anyhow!("{error}, and the request cannot be repeated: {cause}"));
            let head = Box::pin(copy.restore(self.case)).await.map_err(unusable)?;
            *request = Request::from_parts(head, RequestBody::default());
        }
        Err(SendError::Broken(error.into()))
    }

    /// After an answer in HTTP/1.0, hyper would send the next request in that version too. That request would lose a body
    /// of unknown length, and could neither upgrade nor expect a 100.
    pub fn is_reusable(&self) -> bool {
        !self.has_answered_in_http10
    }

    /// Whether it can take a request now.
    pub fn is_idle(&self) -> bool {
        self.sender.is_ready()
    }

    /// Resolves when the last request has been written and it can take another, or with false if it ends first.
    pub async fn becomes_idle(&mut self) -> bool {
        tokio::select! {
            ready = self.sender.ready() => ready.is_ok(),
            () = self.socket.hung_up() => false,
        }
    }
}

/// The connection after a 101, with what the app has sent behind its head. hyper's buffers are left behind.
pub async fn upgraded(upgrade: OnUpgrade) -> anyhow::Result<(Socket, Bytes)> {
    let parts = upgrade.await?.downcast::<TokioIo<AppStream>>().map_err(|_| anyhow!("it is not ours"))?;
    Ok((parts.io.into_inner().socket, Bytes::copy_from_slice(&parts.read_buf)))
}

/// The socket as hyper's client sees it.
struct AppStream {
    socket: Socket,
    heads: Arc<Mutex<Heads>>,
}

impl AsyncRead for AppStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
        Poll::Ready(self.heads.lock().response.inspect(&buf.filled()[start..]).map_err(|error| {
            buf.set_filled(start);
            io::Error::new(ErrorKind::InvalidData, error)
        }))
    }
}

impl AsyncWrite for AppStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    /// An app may answer an upload, as with 413, and close without reading it. hyper would give up at the failed write,
    /// with the answer still in the socket. So the write just never finishes, and the reads end the connection.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(cx, bufs);
        self.heads.lock().request.record(bufs, if let Poll::Ready(Ok(count)) = written { count } else { 0 });
        match ready!(written) {
            Err(error) if net::is_closed_by_peer(&error) => {
                debug!("the app takes no more of a request, but may have answered it: {error}");
                Poll::Pending
            }
            result => Poll::Ready(result),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
