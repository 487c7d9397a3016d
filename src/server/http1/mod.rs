//! An HTTP/1 connection: wait for a head, relay that request, and repeat.

mod client;
mod relay;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use http::StatusCode;
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, timeout},
};
use tracing::debug;

pub use self::client::ClientConnection;
use super::{
    linger::Input,
    phase::{Generation, Phase, PhaseWatch},
    shared::Shared,
};
use crate::{
    budget::{Charge, MIN_READ},
    http1::{self, Opening, ParsedRequest, RequestParser},
    net::Peer,
    proxy::{Alarm, ProxyError, StallWatch, Tunnel},
    upstream::Refusal,
};

/// When the server closes, an idle connection may have a request on the way, and a head that has begun may finish.
const IDLE_GRACE: Duration = Duration::from_millis(100);
const HEAD_GRACE: Duration = Duration::from_secs(1);
/// rustls cannot let go of its buffers, so a TLS connection that has been idle this long is closed when memory is short.
const IDLE_WHEN_SHORT: Duration = Duration::from_secs(1);
/// A head that has come whole may be a probe's, and kubelet gives up after a second.
const MAX_WAIT_WITH_HEAD: Duration = Duration::from_millis(500);

/// What follows when HTTP/1 is done with a connection.
pub enum Next {
    Http2,
    Tunnel(Box<Tunnel>),
    Close(Input),
    /// The client is gone, or must see that its response was cut.
    Abort,
}

pub struct Connection<'a> {
    server: &'static Shared,
    peer: &'a Arc<Peer>,
    generation: Generation,
    client: &'a ClientConnection,
    alarm: Alarm,
    stall: StallWatch,
    phase: PhaseWatch,
}

/// Why no further request is read.
pub(super) enum End {
    Next(Next),
    Refused(ProxyError),
    Aborted(anyhow::Error),
}

/// The wait for one head.
#[derive(Default)]
struct Awaited {
    parser: RequestParser,
    /// Only a head that does not come in one piece has these.
    began: Option<Box<Begun>>,
    closing_since: Option<Instant>,
    idle: Idle,
}

struct Begun {
    at: Instant,
    charge: Charge,
    turn: Option<BoxFuture<'static, ()>>,
}

/// How near a TLS connection is to giving way.
#[derive(Default)]
enum Idle {
    #[default]
    Exempt,
    Since(Instant),
    Until(BoxFuture<'static, ()>),
    AskedAt(Instant),
}

impl<'a> Connection<'a> {
    pub fn new(
        server: &'static Shared,
        peer: &'a Arc<Peer>,
        generation: Generation,
        client: &'a ClientConnection,
    ) -> Self {
        Self {
            server,
            peer,
            generation,
            client,
            alarm: Alarm::default(),
            stall: StallWatch::default(),
            phase: server.phases.watch(),
        }
    }

    pub async fn serve(&mut self) -> Next {
        let mut is_first = true;
        let end = loop {
            let idle = if self.peer.is_tls { Idle::Since(Instant::now()) } else { Idle::Exempt };
            let mut awaited = Awaited { idle, ..Awaited::default() };
            let request = match poll_fn(|cx| self.poll_head(cx, &mut awaited, is_first)).await {
                Ok(request) => request,
                Err(end) => break end,
            };
            drop(awaited);
            is_first = false;
            // Boxed, so that an idle connection does not carry the room for it.
            if let Err(end) = Box::pin(self.relay(request)).await {
                break end;
            }
        };
        match end {
            End::Next(next) => next,
            End::Refused(error) => Box::pin(self.refuse(error)).await,
            End::Aborted(cause) => {
                debug!("{}: closing the connection: {cause:#}", self.peer.address);
                Next::Abort
            }
        }
    }

    async fn wait_for_room(&self, request: &ParsedRequest) {
        let budget = self.server.settings.budget;
        let _waiting = budget.charge(size_of::<ParsedRequest>() + request.head.headers.footprint());
        if timeout(MAX_WAIT_WITH_HEAD, budget.wait_for_room()).await.is_err() {
            debug!("{}: a request goes on, though there is still no room in the memory budget", self.peer.address);
        }
    }

    fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        awaited: &mut Awaited,
        is_first: bool,
    ) -> Poll<Result<Box<ParsedRequest>, End>> {
        match self.poll_opening(cx, awaited)? {
            Poll::Ready(Opening::Request(request)) => Poll::Ready(Ok(request)),
            Poll::Ready(Opening::Http2Preface) if is_first => Poll::Ready(Err(End::Next(Next::Http2))),
            Poll::Ready(Opening::Http2Preface) => Poll::Ready(Err(End::Refused(http1::Error::Malformed.into()))),
            Poll::Pending => self.poll_overdue(cx, awaited).map(Err),
        }
    }

    fn poll_opening(&mut self, cx: &mut Context<'_>, awaited: &mut Awaited) -> Poll<Result<Opening, End>> {
        let Awaited { parser, began, .. } = awaited;
        let budget = self.server.settings.budget;
        loop {
            if let Some(begun) = began
                && let Some(turn) = &mut begun.turn
            {
                ready!(turn.poll_unpin(cx));
                begun.turn = None;
                if !budget.may_hold(begun.charge.bytes()) {
                    return Poll::Ready(Err(End::Refused(ProxyError::OUT_OF_MEMORY)));
                }
            }
            let read = ready!(self.client.lock().io.poll_take(cx, |input| parser.read(input)));
            return Poll::Ready(match read.map_err(|error| End::Aborted(error.into()))? {
                Some(Ok(Some(opening))) => Ok(opening),
                Some(Err(error)) => Err(End::Refused(error.into())),
                None if parser.has_begun() => Err(End::Aborted(anyhow::anyhow!("it ended within a head"))),
                None => Err(End::Next(Next::Close(Input::Nothing))),
                Some(Ok(None)) if !parser.has_begun() => continue,
                Some(Ok(None)) => {
                    let begun = || Box::new(Begun { at: Instant::now(), charge: budget.charge(0), turn: None });
                    let begun = began.get_or_insert_with(begun);
                    begun.charge.set(parser.held_bytes());
                    // A short one is read on however full the budget is, since it may be a probe's.
                    let has_to_wait = parser.held_bytes() >= MIN_READ && !budget.has_room();
                    begun.turn = has_to_wait.then(|| budget.wait_for_room().boxed());
                    continue;
                }
            });
        }
    }

    /// An idle connection has no limit, until the server closes or its memory is wanted.
    fn poll_overdue(&mut self, cx: &mut Context<'_>, awaited: &mut Awaited) -> Poll<End> {
        let settings = &self.server.settings;
        let began = awaited.began.as_ref().map(|begun| begun.at);
        let give_way = |since: Instant, grace: Duration, error: ProxyError| match began {
            Some(_) => (since + HEAD_GRACE, Some(End::Refused(error))),
            None => (since + grace, Some(End::Next(Next::Close(Input::Nothing)))),
        };
        if self.phase.poll(cx) >= Phase::Closing {
            awaited.closing_since.get_or_insert_with(Instant::now);
        } else if began.is_none() && matches!(awaited.idle, Idle::Exempt) {
            return Poll::Pending;
        }
        loop {
            if let Idle::Until(shortage) = &mut awaited.idle
                && shortage.poll_unpin(cx).is_ready()
            {
                debug!("{}: an idle connection gives way, since memory is short", self.peer.address);
                awaited.idle = Idle::AskedAt(Instant::now());
            }
            let deadlines = [
                began.map(|at| (at + settings.head_timeout, Some(End::Refused(ProxyError::HEAD_TOO_SLOW)))),
                awaited.closing_since.map(|at| give_way(at, IDLE_GRACE, ProxyError::Refused(Refusal::ShuttingDown))),
                match awaited.idle {
                    Idle::Since(at) => Some((at + IDLE_WHEN_SHORT, None)),
                    Idle::AskedAt(at) => Some(give_way(at, Duration::ZERO, ProxyError::OUT_OF_MEMORY)),
                    Idle::Exempt | Idle::Until(_) => None,
                },
            ];
            let Some((at, end)) = deadlines.into_iter().flatten().min_by_key(|(at, _)| *at) else {
                return Poll::Pending;
            };
            ready!(self.alarm.poll_until(cx, at));
            match end {
                Some(end) => return Poll::Ready(end),
                None => awaited.idle = Idle::Until(settings.budget.shortage().boxed()),
            }
        }
    }

    async fn refuse(&mut self, error: ProxyError) -> Next {
        debug!("{}: answering {}: {}", self.peer.address, error.status().as_u16(), error.text());
        error.count_overload();
        let written = timeout(self.server.settings.head_timeout, self.client.write_all(&error.to_http1())).await;
        if matches!(written, Ok(Ok(()))) { Next::Close(Input::Request) } else { Next::Abort }
    }
}

impl From<http1::Error> for ProxyError {
    fn from(error: http1::Error) -> Self {
        let (status, fault) = match error {
            http1::Error::TooLarge => return Self::HEAD_TOO_LARGE,
            http1::Error::UnsupportedCoding => (StatusCode::NOT_IMPLEMENTED, "unsupported transfer encoding"),
            http1::Error::AmbiguousLength => {
                (StatusCode::BAD_REQUEST, "the request body's length is malformed or ambiguous")
            }
            _ => (StatusCode::BAD_REQUEST, "the request is not valid HTTP"),
        };
        Self::BadRequest(status, fault)
    }
}
