//! An HTTP/2 connection to the app, which many requests share.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use h2::{Reason, client::SendRequest};
use parking_lot::Mutex;
use tokio::{io::AsyncWrite, time::Instant};
use tracing::debug;

use super::{Interim, Request, RequestBody, SendError, body::CopyBound};
use crate::{
    budget::{Budget, Charge},
    message::{Body, BodyError, Frame, Headers, MAX_HEAD_BYTES, ResponseHead},
    net::{self, Descriptor, Socket},
    transport::{
        SendBodyError,
        http2::{self, Chunk, Received, Sender, Sending},
    },
};

/// Uploads that have all waited for the app this long are stalled, and not just faster than it.
const STALL: Duration = Duration::from_millis(100);

/// Each lease holds a reference, so their count is the number of streams.
pub(super) struct H2Connection {
    sender: SendRequest<Chunk>,
    pub socket: Socket,
    /// The connection has ended or was told to go away, and takes no new stream.
    is_retired: Arc<AtomicBool>,
    blocked: Arc<Mutex<BlockedUploads>>,
    budget: &'static Budget,
}

struct BlockedUploads {
    count: usize,
    last_moved: Instant,
}

impl H2Connection {
    /// Resolves once the app has sent its settings. That shows that it lives: the kernel also completes connections to a
    /// process that is being killed, and a request written there could not be sent again.
    pub async fn open(
        socket: Socket,
        app: SocketAddr,
        descriptor: Descriptor,
        budget: &'static Budget,
    ) -> Result<Self, h2::Error> {
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_header_list_size(http2::MAX_HEADER_LIST_BYTES)
            .data_frame_budget(http2::DATA_FRAME_BUDGET)
            .max_concurrent_reset_streams(http2::MAX_RESET_STREAMS)
            .max_local_error_reset_streams(None)
            .initial_max_send_streams(0)
            .enable_push(false)
            .handshake(tokio::io::join(socket.clone(), AppWriter(socket.clone())))
            .await?;
        poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.and(Err(Reason::NO_ERROR.into()))),
            Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        let is_retired = Arc::<AtomicBool>::default();
        let has_ended = Arc::clone(&is_retired);
        let charge = budget.charge(http2::CONNECTION_BYTES);
        tokio::spawn(async move {
            match connection.await {
                Ok(()) => debug!("an HTTP/2 connection to the app at {app} has ended"),
                Err(error) => debug!("an HTTP/2 connection to the app at {app} has failed: {error}"),
            }
            has_ended.store(true, Relaxed);
            drop((descriptor, charge));
        });
        let blocked = Arc::new(Mutex::new(BlockedUploads { count: 0, last_moved: Instant::now() }));
        Ok(Self { sender, socket, is_retired, blocked, budget })
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    /// Whether the app has sent GOAWAY. h2 tells that only by refusing new streams.
    fn is_going_away(&self) -> bool {
        matches!(self.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
    }

    /// Uploads that the app does not read use up its window for the whole connection, and a body that joined them would
    /// wait as long as they do. Large bodies avoid only a lasting stall, and only while memory is ample, or each of a
    /// crowd would get a connection of its own.
    pub fn has_room_for(self: &Arc<Self>, body: &RequestBody, now: Instant) -> bool {
        let max_streams = self.sender.current_max_send_streams().min(http2::MAX_STREAMS as usize);
        let would_stall = || {
            let blocked = self.blocked.lock();
            blocked.count > 0 && (body.is_small() || (now >= blocked.last_moved + STALL && self.budget.is_ample()))
        };
        Arc::strong_count(self) <= max_streams && (body.is_absent() || !would_stall())
    }

    /// The head stays in `request`, and so does the body unless the response has come.
    pub async fn send(
        &self,
        Request { head, body }: &mut Request,
        interim: &impl Interim,
    ) -> Result<(ResponseHead, Box<OpenStream>), SendError> {
        head.set_length(body.length());
        let converted = head.to_http2().map_err(|error| SendError::Unfit(error.into()))?;
        let (mut response, stream) = self.sender.clone().send_request(converted, body.is_end()).map_err(|error| {
            self.retire();
            if error.is_go_away() { SendError::Refused(error.into()) } else { SendError::Unsent(error.into()) }
        })?;
        let charge = self.budget.charge(http2::STREAM_BYTES + size_of::<OpenStream>());
        body.keep_copy(CopyBound::Window);
        let mut upload = (!body.is_end()).then(|| Upload {
            sending: Sending::new(stream),
            blocked: Arc::clone(&self.blocked),
            is_blocked: false,
            written: 0,
        });
        let response = poll_fn(|cx| {
            if let Some(Poll::Ready(sent)) = upload.as_mut().map(|upload| upload.poll(cx, body)) {
                upload = None;
                sent.map_err(|error| SendError::Broken(error.into()))?;
            }
            // An error here comes again with the response.
            while let Poll::Ready(Some(Ok(early))) = response.poll_informational(cx) {
                let head = ResponseHead::from_http2(&early.into_parts().0);
                if head.is_interim() {
                    interim.pass_on(head);
                }
            }
            Pin::new(&mut response).poll(cx).map_err(|error| self.classify(error, body))
        });
        let (parts, stream) = response.await?.into_parts();
        if Headers::text_bytes(&parts.headers) > MAX_HEAD_BYTES {
            return Err(SendError::Malformed(anyhow::anyhow!("the head is too large")));
        }
        let head = ResponseHead::from_http2(&parts);
        body.drop_copy();
        let upload = upload.map(|upload| (upload, std::mem::take(body)));
        let download = Received::new(stream, &head.headers, Sender::App, self.budget);
        Ok((head, Box::new(OpenStream { download, upload, _charge: charge })))
    }

    /// RFC 9113, section 8.7: the app has not processed a stream that it refused, or that came after the last one which
    /// its GOAWAY names. h2 gives the GOAWAY as an error to just those streams.
    fn classify(&self, error: h2::Error, body: &mut RequestBody) -> SendError {
        if !error.is_reset() {
            self.retire();
        }
        let is_unprocessed =
            error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM));
        match error {
            error if is_unprocessed && body.rewind() => SendError::Refused(error.into()),
            error if is_unprocessed => SendError::RefusedLate(error.into()),
            error if error.is_library() => SendError::Malformed(error.into()),
            error if error.is_reset() => SendError::Reset(error.into()),
            error => SendError::Broken(error.into()),
        }
    }
}

/// An app may answer, or send GOAWAY, and close while we still write. h2 would give up at the failed write, with those
/// frames still in the socket. So what cannot be written is dropped, and the reads end the connection.
struct AppWriter(Socket);

impl AsyncWrite for AppWriter {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match ready!(Pin::new(&mut self.0).poll_write_vectored(cx, bufs)) {
            Err(error) if net::is_closed_by_peer(&error) => {
                debug!("the app takes no more frames, but may have sent some: {error}");
                Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()))
            }
            result => Poll::Ready(result),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    /// Answering the app's close would make it look like a reset. The socket closes with the last lease.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.0.is_open() { Pin::new(&mut self.0).poll_shutdown(cx) } else { Poll::Ready(Ok(())) }
    }
}

/// A stream whose response has begun. It is that response's body.
pub(super) struct OpenStream {
    download: Received,
    upload: Option<(Upload, RequestBody)>,
    _charge: Charge,
}

impl OpenStream {
    pub fn is_uploading(&self) -> bool {
        self.upload.is_some()
    }

    /// Call it before each frame is asked for.
    pub fn heed_go_away(&mut self, connection: &H2Connection) {
        if self.download.is_returning_window() && connection.is_going_away() {
            self.download.withhold_window();
        }
    }

    /// Resolves when the rest of the request has been handed to h2, or cannot be.
    pub async fn finish_upload(&mut self) {
        poll_fn(|cx| self.poll_upload(cx)).await;
    }

    fn poll_upload(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some((upload, body)) = &mut self.upload {
            let sent = ready!(upload.poll(cx, body));
            sent.unwrap_or_else(|error| debug!("a request body broke off after its response had begun: {error}"));
            self.upload = None;
        }
        Poll::Ready(())
    }
}

impl Body for OpenStream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let _is_sent = self.poll_upload(cx);
        self.download.poll_frame(cx)
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        let _is_sent = self.poll_upload(cx);
        self.download.drive(cx);
    }

    fn is_given_up(&self) -> bool {
        self.download.is_given_up()
    }

    fn is_end(&self) -> bool {
        self.download.is_end()
    }

    fn length(&self) -> Option<u64> {
        self.download.length()
    }
}

struct Upload {
    sending: Sending,
    blocked: Arc<Mutex<BlockedUploads>>,
    is_blocked: bool,
    /// As of the last poll.
    written: u64,
}

impl Upload {
    /// An app that takes no more is no error here: its response, or its reset, says why.
    fn poll(&mut self, cx: &mut Context<'_>, body: &mut RequestBody) -> Poll<Result<(), BodyError>> {
        let sent = self.sending.poll_send(cx, body);
        let written = self.sending.bytes_written();
        if std::mem::replace(&mut self.written, written) != written && self.is_blocked {
            self.blocked.lock().last_moved = Instant::now();
        }
        self.set_blocked(self.sending.is_blocked());
        match ready!(sent) {
            Err(SendBodyError::Body(error)) => {
                self.sending.stream.send_reset(Reason::INTERNAL_ERROR);
                return Poll::Ready(Err(error));
            }
            Err(SendBodyError::Peer(error)) => debug!("the app takes no more of a request body: {error}"),
            Ok(()) => {}
        }
        Poll::Ready(Ok(()))
    }

    fn set_blocked(&mut self, is_blocked: bool) {
        if std::mem::replace(&mut self.is_blocked, is_blocked) != is_blocked {
            let mut blocked = self.blocked.lock();
            if blocked.count == 0 {
                blocked.last_moved = Instant::now();
            }
            blocked.count = if is_blocked { blocked.count + 1 } else { blocked.count - 1 };
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.set_blocked(false);
    }
}
