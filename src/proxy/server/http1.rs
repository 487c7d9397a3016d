//! An HTTP/1 connection: read a head, let hyper serve that request, and repeat.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::TryFutureExt;
use http::{HeaderValue, Request, Version, header::CONNECTION};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1::{self, Builder},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, timeout},
};
use tracing::debug;

use super::{
    Next, Peer, Server,
    linger::Input,
    phase::{Phase, PhaseWatch},
    request_stream::{Head, Lent, RequestStream},
    rewind::{READ_AHEAD, Rewind},
};
use crate::{
    net::{
        body::Source,
        budget::{BUDGET, Budget, Charge},
        protocol::{MAX_HEAD_BYTES, MAX_HEADERS},
    },
    platform::memory,
    proxy::{
        Exchange, OnDisconnect, ProxyError, ProxyRequest, ProxyResponse,
        deadline::Alarm,
        state::{Progress, RequestState},
        tunnel::Tunnel,
    },
    telemetry::metrics::Outcome,
    upstream::{HeaderCase, Refusal},
};

/// After this long without a request, a connection lets go of hyper and its buffers.
const SHED_AFTER: Duration = Duration::from_secs(1);
/// hyper's own limit. With a higher one it allocates for every head, so that is set only where a head needs it.
const USUAL_HEADERS: usize = 100;
/// When the server closes, an idle connection may have a request on the way, and a head that has begun may finish.
const IDLE_GRACE: Duration = Duration::from_millis(100);
const HEAD_GRACE: Duration = Duration::from_secs(1);
/// A client may close as soon as it has sent its body. What is in the socket by then gets this long to reach the app.
const UPLOAD_GRACE: Duration = Duration::from_secs(1);

/// hyper keeps a buffer that a large request has grown. Between requests nobody's charge covers those, so all of them
/// together may take only this fraction of the memory budget, beside it.
const GROWN_DIVISOR: usize = 8;
static GROWN_BUFFERS: Budget = Budget::new(usize::MAX);

pub async fn serve(server: &'static Server, peer: &Arc<Peer>, io: &mut Rewind) -> Next {
    let shared = Shared { server, peer, stream: Mutex::new(RequestStream::new(io)), current: Mutex::default() };
    let mut connection =
        Connection { shared: &shared, alarm: Alarm::default(), phase: server.phases.watch(), head_began: None };
    let Err(end) = connection.serve_requests().await;
    let (Connection { mut phase, .. }, current) = (connection, std::mem::take(&mut *shared.current.lock()));
    let has_input = {
        let stream = shared.stream.lock();
        stream.is_mid_request() || stream.has_unread()
    };
    match (end, current.tunnel) {
        (End::Http2Preface, _) => Next::Http2,
        (End::Closed, Some((tunnel, exchange))) => {
            tokio::select! {
                () = Box::pin(tunnel.run(exchange, io)) => Next::Close(Input::Frames),
                () = phase.reaches(Phase::Aborting) => Next::Abort,
            }
        }
        (End::Closed, None) => Next::Close(if has_input { Input::Request } else { Input::Nothing }),
        (End::Refused(error), _) => {
            debug!("{}: answering {}: {}", peer.address, error.status().as_u16(), error.text());
            let response = error.to_http1();
            match Box::pin(timeout(server.settings.head_timeout, io.write_all(&response))).await {
                Ok(Ok(())) => Next::Close(Input::Request),
                _ => Next::Abort,
            }
        }
        (End::Aborted(cause), _) => {
            debug!("{}: closing the connection: {cause:#}", peer.address);
            if let Some(socket) = peer.socket.as_ref().filter(|_| current.ends_by_closing)
                && let Err(error) = socket.reset_on_close()
            {
                debug!("{}: cannot reset the connection: {error}", peer.address);
            }
            Next::Abort
        }
    }
}

enum End {
    Http2Preface,
    /// In good order, by either side.
    Closed,
    Refused(ProxyError),
    Aborted(anyhow::Error),
}

/// What the connection's task shares with the hyper that it polls.
struct Shared<'a> {
    server: &'static Server,
    peer: &'a Arc<Peer>,
    stream: Mutex<RequestStream<'a>>,
    current: Mutex<Current>,
}

/// The request that hyper is serving.
#[derive(Default)]
struct Current {
    state: Option<Arc<RequestState>>,
    /// The response has neither a length nor chunks, so only a reset can show that it was cut.
    ends_by_closing: bool,
    tunnel: Option<(Box<Tunnel>, Box<Exchange>)>,
}

struct Connection<'a, 'b> {
    shared: &'a Shared<'b>,
    alarm: Alarm,
    phase: PhaseWatch,
    head_began: Option<Instant>,
}

impl Connection<'_, '_> {
    async fn serve_requests(&mut self) -> Result<Infallible, End> {
        let shared = self.shared;
        let service = service_fn(|request: Request<Incoming>| {
            let version = request.version();
            let call = ProxyRequest::begin(request.map(Source::Http1), shared.peer, shared.server.settings.timeouts);
            shared.current.lock().state = Some(Arc::clone(&call.exchange.state));
            (shared.server.handler)(call).map_ok(move |response| shared.adapt(response, version))
        });
        let shed = async |mut idle: Box<http1::Connection<_, _>>| {
            Pin::new(&mut *idle).graceful_shutdown();
            memory::note_activity();
            poll_fn(|cx| idle.poll_without_shutdown(cx)).await.map_err(|error| End::Aborted(error.into()))
        };
        let (mut hyper, grown) = (None, GROWN_BUFFERS.charge());
        let mut has_buffers = shared.peer.is_tls;
        loop {
            let shed_at = has_buffers.then(|| Instant::now() + SHED_AFTER);
            let mut headers = self.next_head(shed_at).await.transpose()?;
            if let Some(idle) = hyper.take_if(|_| headers.is_none_or(|count| count > USUAL_HEADERS)) {
                shed(idle).await?;
                grown.set(0);
            }
            if headers.is_none() && shared.peer.is_tls {
                headers = Some(Box::pin(self.next_head_or_give_way()).await?);
            }
            has_buffers = headers.is_some();
            let Some(headers) = headers else { continue };
            let serving = hyper.get_or_insert_with(|| {
                Box::new(builder(shared.server, headers).serve_connection(TokioIo::new(Lent(&shared.stream)), service))
            });
            self.exchange(serving).await?;
            *shared.current.lock() = Current::default();
            if let Some(idle) = hyper.take_if(|_| !may_keep_buffer(&grown, shared.stream.lock().request_bytes())) {
                shed(idle).await?;
                grown.set(0);
            }
        }
    }

    /// Waits until a valid head has come whole and gives the number of its headers, or gives `None` at `shed_at`.
    async fn next_head(&mut self, shed_at: Option<Instant>) -> Option<Result<usize, End>> {
        let mut closing_since = None;
        poll_fn(|cx| {
            let mut stream = self.shared.stream.lock();
            if let Poll::Ready(head) = stream.poll_head(cx) {
                self.head_began = None;
                return Poll::Ready(Some(match head {
                    Ok(Head::Request { headers }) => Ok(headers),
                    Ok(Head::Http2Preface) => Err(End::Http2Preface),
                    Ok(Head::Refused(error)) => Err(End::Refused(error)),
                    Ok(Head::End) if stream.has_unread() => {
                        Err(End::Aborted(anyhow::anyhow!("it ended within a head")))
                    }
                    Ok(Head::End) => Err(End::Closed),
                    Err(error) => Err(End::Aborted(error.into())),
                }));
            }
            let began = stream.has_unread().then(|| *self.head_began.get_or_insert_with(Instant::now));
            let closing =
                (self.phase.poll(cx) >= Phase::Closing).then(|| *closing_since.get_or_insert_with(Instant::now));
            let deadlines = [
                shed_at.map(|at| (at, None)),
                began.map(|at| {
                    (at + self.shared.server.settings.head_timeout, Some(End::Refused(ProxyError::HEAD_TOO_SLOW)))
                }),
                closing.map(|at| match began {
                    Some(_) => (at + HEAD_GRACE, Some(End::Refused(ProxyError::Refused(Refusal::ShuttingDown)))),
                    None => (at + IDLE_GRACE, Some(End::Closed)),
                }),
            ];
            match deadlines.into_iter().flatten().min_by_key(|(at, _)| *at) {
                Some((at, end)) => self.alarm.poll_until(cx, at).map(|()| end.map(Err)),
                None => Poll::Pending,
            }
        })
        .await
    }

    /// For an idle TLS connection. rustls cannot let go of its buffers, so only closing frees those.
    async fn next_head_or_give_way(&mut self) -> Result<usize, End> {
        tokio::select! {
            biased;
            Some(head) = self.next_head(None) => return head,
            () = BUDGET.shortage() => {}
        }
        if !self.shared.stream.lock().has_unread() {
            debug!("{}: closing an idle connection, since memory is short", self.shared.peer.address);
            return Err(End::Closed);
        }
        let head = self.next_head(Some(Instant::now() + HEAD_GRACE)).await;
        head.unwrap_or(Err(End::Refused(ProxyError::OUT_OF_MEMORY)))
    }

    /// Polls hyper until it has served the request and is ready for another.
    async fn exchange(&mut self, hyper: &mut (impl Future<Output = hyper::Result<()>> + Unpin)) -> Result<(), End> {
        let shared = self.shared;
        let mut departure = pin!(shared.departure());
        poll_fn(|cx| {
            if let Poll::Ready(result) = Pin::new(&mut *hyper).poll(cx) {
                return Poll::Ready(Err(result.map_or_else(|error| End::Aborted(error.into()), |()| End::Closed)));
            }
            if shared.stream.lock().is_between_requests() {
                return Poll::Ready(Ok(()));
            }
            let cause = match departure.as_mut().poll(cx) {
                Poll::Ready(()) => "the client has left",
                Poll::Pending => ready!(self.poll_overdue(cx)),
            };
            Poll::Ready(Err(End::Aborted(anyhow::anyhow!(cause))))
        })
        .await
    }

    /// Until the response begins, the service minds the deadlines itself, and answers 504.
    fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<&'static str> {
        let Current { state: Some(state), .. } = &*self.shared.current.lock() else { return Poll::Pending };
        let progress = state.progress();
        if self.phase.poll(cx) == Phase::Aborting && progress != Progress::Finished {
            return Poll::Ready("anteroom is shutting down");
        }
        // After a 504 the deadline has passed, and that response still has to go out.
        let is_enforced = progress >= Progress::Responding && state.timed_out().is_none();
        let Some((deadline, timeout)) = is_enforced.then(|| state.next_deadline()).flatten() else {
            return Poll::Pending;
        };
        ready!(self.alarm.poll_until(cx, deadline));
        state.time_out(timeout);
        Poll::Ready("a timeout has passed")
    }
}

impl Shared<'_> {
    fn adapt(&self, mut response: ProxyResponse, version: Version) -> ProxyResponse {
        let mut current = self.current.lock();
        current.ends_by_closing = version == Version::HTTP_10 && response.body().size_hint().exact().is_none();
        current.tunnel = response.body_mut().take_tunnel();
        if current.tunnel.is_none() && (self.peer.is_for_one_request() || self.server.is_done_with(self.peer)) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    /// Resolves when the client has left. It watches the socket, since nobody reads it while the app does not.
    async fn departure(&self) {
        self.peer.hung_up().await;
        if self.server.settings.on_disconnect == OnDisconnect::Finish {
            // It is still answered, but nearly every client that closes its side has gone.
            self.current.lock().state.iter().for_each(|state| state.count_outcome(Outcome::ClientLeft));
        }
        let (hung_up, mut alarm) = (Instant::now(), Alarm::default());
        // The state changes only while this task polls hyper, so it needs no waker.
        let has_left = poll_fn(|cx| match self.grace_after_hang_up() {
            Some(Duration::ZERO) => Poll::Ready(()),
            Some(grace) => alarm.poll_until(cx, hung_up + grace),
            None => Poll::Pending,
        });
        tokio::select! {
            () = self.peer.failed() => {}
            () = has_left => {}
        }
    }

    /// A client that has closed its side may be gone, or may still wait for its answer. `None` takes it to be waiting.
    fn grace_after_hang_up(&self) -> Option<Duration> {
        let state = self.current.lock().state.clone()?;
        let stream = self.stream.lock();
        match state.progress() {
            Progress::Finished => None,
            Progress::Subscribed => Some(Duration::ZERO),
            _ if self.server.settings.on_disconnect == OnDisconnect::Finish => None,
            _ if stream.has_next_request() => None,
            Progress::Waiting => Some(Duration::ZERO),
            _ if state.buffers.request.is_unfinished() => Some(UPLOAD_GRACE),
            _ => Some(Duration::ZERO),
        }
    }
}

/// Charges for the buffer that a request of this size leaves behind, and says whether there is room for it.
fn may_keep_buffer(grown: &Charge, request_bytes: usize) -> bool {
    if request_bytes < READ_AHEAD {
        return true;
    }
    grown.set(grown.bytes().max(2 * request_bytes.min(MAX_HEAD_BYTES)));
    GROWN_BUFFERS.used() <= BUDGET.limit() / GROWN_DIVISOR
}

fn builder(server: &Server, headers: usize) -> Builder {
    let mut builder = Builder::new();
    builder
        // The connection's task minds both the time for a head and a client that leaves.
        .header_read_timeout(None)
        .half_close(true)
        .title_case_headers(true)
        .preserve_header_case(server.settings.header_case == HeaderCase::AsReceived)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_HEAD_BYTES);
    if headers > USUAL_HEADERS {
        builder.max_headers(MAX_HEADERS);
    }
    builder
}
