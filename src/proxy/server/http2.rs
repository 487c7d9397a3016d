//! An HTTP/2 connection. Each stream has a task of its own.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
    time::SystemTime,
};

use anyhow::anyhow;
use h2::{Reason, RecvStream, server::SendResponse};
use http::{
    HeaderValue, Method, Request, Response,
    header::{CONTENT_LENGTH, DATE},
};
use hyper::body::Body;
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::timeout};
use tracing::debug;

use super::{
    Next, Peer, Server,
    cork::Cork,
    frames::{Frames, FramesReader},
    go_away::GoAway,
    http2_limits::{Exceeded, Limits},
    linger::{self, Input},
    phase::Phase,
    rewind::{READ_AHEAD, Rewind},
};
use crate::{
    net::{
        body::{Chunk, Source},
        budget::Priority,
        http2::{self, Received},
        protocol::{MAX_HEAD_BYTES, MAX_HEADERS, header_bytes, header_footprint},
    },
    proxy::{ProxyError, ProxyRequest, ResponseFuture, error::RefusedStream, state::RequestState},
};

pub async fn serve(server: &'static Server, peer: &Arc<Peer>, io: &mut Rewind) -> Next {
    let io = Cork::new(io);
    if let Err(error) = io.flushing(serve_streams(server, peer, &io)).await.unwrap_or_else(|error| Err(error.into())) {
        debug!("{}: an HTTP/2 connection has failed: {error:#}", peer.address);
    }
    Next::Close(Input::Frames)
}

async fn serve_streams(server: &'static Server, peer: &Arc<Peer>, io: &Cork<&mut Rewind>) -> anyhow::Result<()> {
    let frames = Mutex::new(Frames::new());
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(http2::MAX_STREAMS)
        .initial_window_size(http2::STREAM_WINDOW)
        .initial_connection_window_size(http2::CONNECTION_WINDOW)
        .max_header_list_size(http2::MAX_HEADER_LIST_BYTES)
        .data_frame_budget(http2::DATA_FRAME_BUDGET)
        .max_pending_accept_reset_streams(http2::MAX_RESET_STREAMS)
        .max_concurrent_reset_streams(http2::MAX_RESET_STREAMS)
        .handshake(tokio::io::join(FramesReader { inner: io, frames: &frames }, io));
    let mut connection = timeout(server.settings.head_timeout, handshake).await??;

    let mut limits = Limits::new(&frames, server.settings.head_timeout);
    let (mut streams, mut watch) = (JoinSet::new(), server.phases.watch());
    let (mut has_served, mut go_away) = (false, None::<GoAway>);
    let last_word = poll_fn(|cx| {
        loop {
            if std::iter::from_fn(|| streams.try_join_next()).count() > 0 {
                limits.note_stream();
            }
            let accepted = connection.poll_accept(cx);
            let is_past_grace = go_away.as_mut().is_some_and(|go_away| go_away.poll_grace(cx).is_ready());
            if let Poll::Ready(accepted) = accepted {
                let Some((request, mut respond)) = accepted.transpose()? else { return Poll::Ready(Ok(None)) };
                if is_past_grace {
                    respond.send_reset(Reason::REFUSED_STREAM);
                    continue;
                }
                streams.spawn(begin_stream(server, peer, request, respond));
                limits.note_stream();
                has_served = true;
                continue;
            }
            if is_past_grace && !connection.has_streams() {
                return Poll::Ready(Ok(Some(Reason::NO_ERROR)));
            }
            if watch.poll(cx) == Phase::Aborting {
                // Dropping a stream resets it.
                streams.abort_all();
            }
            // A client that is sent away before its one request would only connect again, and again.
            if go_away.is_none() && (server.is_done_with(peer) || (has_served && peer.is_for_one_request())) {
                go_away = Some(GoAway::begin(&frames));
                connection.graceful_shutdown();
                continue;
            }
            // No other frame can come within a head, so it fails the whole connection. There is no stream to answer on.
            let Exceeded(error, reason) = ready!(limits.poll_exceeded(cx, !streams.is_empty()));
            debug!("{}: ending an HTTP/2 connection: {}", peer.address, error.text());
            return Poll::Ready(Ok::<_, h2::Error>(Some(reason)));
        }
    })
    .await?;

    let Some(reason) = last_word else { return Ok(()) };
    connection.abrupt_shutdown(reason);
    // The end of a finished response may still be ahead of the GOAWAY.
    tokio::select! {
        closed = poll_fn(|cx| connection.poll_closed(cx)) => Ok(closed?),
        () = linger::abandoned(peer, linger::MAX_DELIVERY) => Err(anyhow!("the client takes no more")),
    }
}

/// The request enters the stages here, so it is counted before its task first runs.
fn begin_stream(
    server: &'static Server,
    peer: &Arc<Peer>,
    request: Request<RecvStream>,
    respond: SendResponse<Chunk>,
) -> impl Future<Output = ()> + use<> {
    let (head, body) = request.into_parts();
    let is_head = head.method == Method::HEAD;
    let source = Source::Http2(Received::new(body, &head.headers));
    let call = ProxyRequest::begin(Request::from_parts(head, source), peer, server.settings.timeouts);
    let (state, client) = (Arc::clone(&call.exchange.state), peer.address);
    let response: ResponseFuture = match check_head(&call) {
        Ok(()) => (server.handler)(call),
        Err(error) => Box::pin(std::future::ready(Ok(call.exchange.refuse(error)))),
    };
    async move {
        if let Err(error) = serve_stream(response, respond, &state, is_head).await {
            debug!("{client}: a stream has ended early: {error:#}");
        }
    }
}

/// One read can bring hundreds of heads that are large only once decoded, so those are charged before the next is taken.
fn check_head(call: &ProxyRequest) -> Result<(), ProxyError> {
    let headers = call.request.headers();
    match header_footprint(headers) {
        ..=READ_AHEAD => Ok(()),
        _ if headers.len() > MAX_HEADERS || header_bytes(headers) > MAX_HEAD_BYTES => Err(ProxyError::HEAD_TOO_LARGE),
        bytes => {
            call.exchange.state.buffers.charge.try_grow(bytes, Priority::Normal).map_err(|_| ProxyError::OUT_OF_MEMORY)
        }
    }
}

async fn serve_stream(
    response: ResponseFuture,
    mut respond: SendResponse<Chunk>,
    state: &RequestState,
    is_head: bool,
) -> anyhow::Result<()> {
    let Ok(response) = tokio::select! {
        // A request that its client has cancelled must not take the slot that came at the same moment.
        biased;
        reason = poll_fn(|cx| respond.poll_reset(cx)) => return Err(anyhow!("the client reset it: {}", reason?)),
        response = response => response,
    };
    if response.extensions().get::<RefusedStream>().is_some() {
        respond.send_reset(Reason::REFUSED_STREAM);
        return Ok(());
    }
    let (mut head, mut body) = response.into_parts();
    head.headers.entry(DATE).or_insert_with(|| {
        HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now())).expect("a date is plain text")
    });
    if let Some(length @ 1..) = body.size_hint().exact() {
        head.headers.entry(CONTENT_LENGTH).or_insert_with(|| length.into());
    }
    let has_body = !is_head && !body.is_end_stream();
    let mut stream = respond.send_response(Response::from_parts(head, ()), !has_body)?;
    if !has_body {
        return Ok(());
    }
    let sending = async {
        poll_fn(|cx| http2::poll_send_body(cx, &mut body, &mut stream)).await?;
        // That frees the slot. The last chunk may still wait for window, and holds the request's memory until then.
        drop(body);
        // A 504 is past its deadline already, and still has to go out.
        if state.timed_out().is_none() {
            poll_fn(|cx| state.buffers.response.poll_written(cx)).await;
        }
        anyhow::Ok(())
    };
    state.within_deadlines(sending).await.unwrap_or_else(|timeout| {
        stream.send_reset(Reason::CANCEL);
        Err(anyhow!("it ran into {timeout}"))
    })
}
