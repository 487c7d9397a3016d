//! An HTTP/1 connection.
//!
//! hyper runs only while there is a request. Between requests, and while a short head trickles in, the connection is
//! parked without hyper's buffers, which is what makes an idle one cheap.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::TryFutureExt;
use http::{Request, StatusCode};
use hyper::{body::Incoming, server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, timeout},
};

use super::{
    Server,
    phase::{Phase, PhaseWatch},
    tap::{Seen, Tap},
    wire::{PEEK, Wire},
};
use crate::{
    net::Stream,
    proxy::{
        Exchange, ProxyError, ProxyRequest,
        deadline::Alarm,
        lane::{Lane, Peer, Watch},
        tunnel::Tunnel,
    },
    upstream::{HeaderCase, MAX_HEAD_BYTES, MAX_HEADERS},
};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// Closing with an upload unread resets the connection, which can destroy the response before the client reads it.
const LINGER: Duration = Duration::from_secs(2);

/// A connection that is accepted as the server closes has its request on the way.
const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(100);

/// Why hyper stopped, or the connection ended without it.
enum End {
    Parked,
    Closed,
    /// It was parked when its client left or the server closed.
    AtRest,
    Aborted,
    Unreadable(StatusCode, &'static str),
}

struct Connection {
    server: &'static Server,
    lane: Arc<Lane>,
    wire: Wire,
    alarm: Alarm,
    phase: PhaseWatch,
    /// While part of a head has come.
    head_deadline: Option<Instant>,
    closes_at: Option<Instant>,
    tunnel: Option<(Box<Tunnel>, Box<Exchange>)>,
}

/// Returns the connection if it turns out to be HTTP/2.
pub async fn serve(server: &'static Server, peer: &Arc<Peer>, stream: Stream) -> Option<Wire> {
    let mut connection = Connection {
        server,
        lane: Lane::new(Arc::clone(peer), server.settings.timeouts),
        wire: Wire { stream, unread: Vec::new() },
        alarm: Alarm::default(),
        phase: server.phases.watch(),
        head_deadline: None,
        closes_at: None,
        tunnel: None,
    };
    let mut may_hold_a_request = false;
    let end = loop {
        if !may_hold_a_request && let Err(end) = poll_fn(|cx| connection.poll_parked(cx)).await {
            break end;
        }
        let (unread, requests) = (&connection.wire.unread, connection.lane.finished());
        if requests == 0 && unread.starts_with(HTTP2_PREFACE) {
            return Some(connection.wire);
        }
        if requests > 0 || !HTTP2_PREFACE.starts_with(unread) {
            server.turnstile.pass().await;
            match connection.run_hyper().await {
                End::Parked => {}
                end => break end,
            }
        }
        // After many pipelined requests hyper yields, with more of them still in its buffer.
        may_hold_a_request = connection.lane.finished() > requests && !connection.wire.unread.is_empty();
    };
    Box::pin(connection.finish(end)).await;
    None
}

impl Connection {
    fn poll_parked(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        if let Poll::Ready(more) = self.wire.poll_fill(cx) {
            return Poll::Ready(if more { Ok(()) } else { Err(End::AtRest) });
        }
        if self.phase.poll(cx) == Phase::Closing {
            let grace = if self.lane.finished() == 0 { FIRST_REQUEST_GRACE } else { Duration::ZERO };
            let deadline = *self.closes_at.get_or_insert_with(|| Instant::now() + grace);
            return self.alarm.poll_until(cx, deadline).map(|()| Err(End::AtRest));
        }
        if self.wire.unread.is_empty() {
            return Poll::Pending;
        }
        let deadline = *self.head_deadline.get_or_insert_with(|| Instant::now() + self.server.settings.head_timeout);
        self.alarm.poll_until(cx, deadline).map(|()| Err(TOO_SLOW))
    }

    async fn run_hyper(&mut self) -> End {
        let Self { server, lane, wire, alarm, phase, head_deadline, .. } = self;
        // A long head is not parsed from its start again for every piece.
        let may_park_early = wire.unread.len() < PEEK;
        let requests_before = lane.finished();
        let seen = Seen::new();
        let service = service_fn(|request: Request<Incoming>| {
            seen.request.store(true, Relaxed);
            let version = request.version();
            let answering = (server.handler)(ProxyRequest::begin(request, lane));
            answering.map_ok({
                let (seen, lane, server) = (&seen, &*lane, *server);
                move |reply| seen.adapt(reply, version, lane.peer.is_surplus || server.phases.get() > Phase::Serving)
            })
        });
        let mut hyper = Builder::new()
            .header_read_timeout(None)
            .title_case_headers(true)
            .preserve_header_case(server.settings.header_case == HeaderCase::AsReceived)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(Tap { wire, lane, seen: &seen }), service);

        let end = poll_fn(|cx| {
            loop {
                if let Poll::Ready(result) = Pin::new(&mut hyper).poll(cx) {
                    return Poll::Ready(End::of(result, &seen));
                }
                let watch = lane.watch(cx, alarm);
                let is_flushed = seen.is_flushed(lane);
                match watch {
                    Watch::InTime => return Poll::Pending,
                    Watch::Expired => continue,
                    Watch::Abort => return Poll::Ready(End::Aborted),
                    Watch::AtRest if is_flushed && (may_park_early || lane.finished() > requests_before) => {
                        return Poll::Ready(End::Parked);
                    }
                    Watch::AtRest | Watch::Uploading => {}
                }
                if seen.wrote.swap(false, Relaxed) {
                    *head_deadline = None;
                }
                // What is left is a long head, an upload after its response, or a client that reads slowly.
                if is_flushed && phase.poll(cx) == Phase::Closing {
                    return Poll::Ready(End::Aborted);
                }
                let deadline = *head_deadline.get_or_insert_with(|| Instant::now() + server.settings.head_timeout);
                let late = if seen.request.load(Relaxed) { End::Aborted } else { TOO_SLOW };
                return alarm.poll_until(cx, deadline).map(|()| late);
            }
        })
        .await;

        let unused = hyper.into_parts().read_buf;
        if matches!(end, End::Aborted) && seen.ends_by_closing.load(Relaxed) {
            self.lane.peer.socket.reset_on_close();
        }
        if self.lane.finished() > requests_before {
            self.head_deadline = None;
        }
        self.wire.rewind(&unused);
        self.tunnel = seen.tunnel.into_inner();
        end
    }

    async fn finish(mut self, end: End) {
        match (end, self.tunnel.take()) {
            (End::Closed, Some((tunnel, exchange))) => {
                let early = std::mem::take(&mut self.wire.unread).into();
                tunnel.run(exchange, &mut self.wire.stream, early, &mut self.alarm).await;
            }
            (End::Closed, None) if self.lane.is_uploading() => self.linger(&[]).await,
            (End::AtRest, _) => {
                let _ = timeout(self.server.settings.head_timeout, self.lane.peer.socket.settled()).await;
            }
            (End::Unreadable(status, fault), _) => {
                let (head, body) = ProxyError::BadRequest(status, fault).response().into_parts();
                let lines = head
                    .headers
                    .iter()
                    .map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap_or_default()));
                let (lines, length) = (lines.collect::<String>(), body.len());
                let head = format!("HTTP/1.1 {status}\r\n{lines}content-length: {length}\r\nconnection: close\r\n\r\n");
                self.linger(&[head.as_bytes(), &body].concat()).await;
            }
            _ => {}
        }
    }

    async fn linger(&mut self, last_words: &[u8]) {
        let stream = &mut self.wire.stream;
        let lingering = async {
            stream.write_all(last_words).await?;
            let _ = stream.shutdown().await;
            tokio::io::copy(stream, &mut tokio::io::sink()).await
        };
        let _ = timeout(LINGER, lingering).await;
    }
}

impl End {
    fn of(result: hyper::Result<()>, seen: &Seen) -> Self {
        match result {
            Ok(()) => End::Closed,
            Err(error) if seen.request.load(Relaxed) || !error.is_parse() => End::Aborted,
            Err(error) if error.is_parse_too_large() => {
                End::Unreadable(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the request head is too large")
            }
            Err(_) => End::Unreadable(StatusCode::BAD_REQUEST, "the request is not valid HTTP"),
        }
    }
}

const TOO_SLOW: End = End::Unreadable(StatusCode::REQUEST_TIMEOUT, "the request head took too long");
