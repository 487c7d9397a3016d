//! One HTTP/2 request, in a task of its own.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use anyhow::anyhow;
use futures_util::FutureExt;
use h2::{Reason, RecvStream, server::SendResponse};
use http::{HeaderMap, Method};
use tracing::debug;

use super::window::Window;
use crate::{
    budget::USUAL_READ,
    message::{Body, BodyError, Headers, MAX_METHOD_BYTES, RequestHead},
    net::{InUse, Peer, Socket},
    proxy::{Alarm, ProxyError, ProxyRequest, ProxyResponse, RequestState, ResponseBody, ResponseFuture, StallWatch},
    server::shared::Shared,
    transport::{
        SendBodyError,
        http2::{Chunk, Received, STREAM_BYTES, Sender, Sending},
    },
    upstream::{Request, RequestBody},
};

/// The request enters the stages here, so it is counted before its task first runs.
pub fn begin(
    server: &'static Shared,
    in_use: InUse,
    window: &Window,
    request: http::Request<RecvStream>,
    respond: SendResponse<Chunk>,
) -> impl Future<Output = ()> + use<> {
    let budget = server.settings.budget;
    let (mut parts, body) = request.into_parts();
    let is_too_large = !Headers::fit(&parts.headers) || parts.method.as_str().len() > MAX_METHOD_BYTES;
    if is_too_large {
        parts.method = Method::GET;
        parts.headers = HeaderMap::new();
    }
    let method = parts.method.clone();
    let head = RequestHead::from_http2(parts);
    let body = RequestBody::new(window.upload(Received::new(body, &head.headers, Sender::Client, budget)), budget);
    let head_bytes = head.headers.footprint();
    let mut call = ProxyRequest::begin(Request { head, body }, in_use.peer(), server.settings.request_limits());
    call.exchange.charge_for(STREAM_BYTES);
    let state = call.exchange.shared_state();
    // One read can bring hundreds of heads that are large only once decoded, so those cannot wait for their tasks.
    let refusal = if is_too_large {
        Some(ProxyError::HEAD_TOO_LARGE)
    } else {
        (head_bytes > USUAL_READ && !budget.may_hold(head_bytes)).then_some(ProxyError::OUT_OF_MEMORY)
    };
    let answering: ResponseFuture = match refusal {
        None => (server.handler)(call),
        Some(error) => Box::pin(std::future::ready(Ok(call.exchange.refuse(error)))),
    };
    async move {
        if let Err(error) = serve(answering, respond, &state, in_use.peer(), method).await {
            debug!("{}: a stream has ended early: {error:#}", in_use.peer().address);
        }
    }
}

async fn serve(
    mut answering: ResponseFuture,
    mut respond: SendResponse<Chunk>,
    state: &RequestState,
    peer: &Peer,
    method: Method,
) -> anyhow::Result<()> {
    let mut timers = Timers { state, peer, alarm: Alarm::default(), stall: StallWatch::default() };
    let (mut sending, body) = {
        let answer = poll_fn(|cx| {
            let answer = poll_answer(cx, &mut answering, &mut respond, state);
            // Before the response, the deadline only wakes this task.
            let _is_overdue = answer.is_pending() && timers.poll(cx, None).is_ready();
            answer
        });
        let answer = answer.await?;
        let ProxyResponse { mut head, body, is_unprocessed } = answer;
        drop(answering);
        if is_unprocessed {
            // The client knows a refused stream to be safe to retry.
            respond.send_reset(Reason::REFUSED_STREAM);
            return Ok(());
        }
        head.set_length(
            body.length().filter(|&length| length > 0 || head.headers.stated_length() != Ok(None)),
            &method,
        );
        head.headers.add_date();
        let has_body = head.has_body(&method) && !body.is_end();
        let stream = respond.send_response(head.into_http2()?, !has_body)?;
        if !has_body {
            return Ok(());
        }
        (Sending::new(stream), body)
    };
    send_body(&mut sending, body, &mut timers).await
}

struct Timers<'a> {
    state: &'a RequestState,
    peer: &'a Peer,
    alarm: Alarm,
    stall: StallWatch,
}

impl Timers<'_> {
    /// Ready when the response has to be cut.
    fn poll(&mut self, cx: &mut Context<'_>, sending: Option<&Sending>) -> Poll<()> {
        // Behind a backlog a stream waits for the whole connection, whose client may be reading slowly.
        let backlogged = || self.peer.socket.as_ref().filter(|socket| socket.backlog() > USUAL_READ);
        let moved = || sending.map_or(0, |it| it.bytes_written() + backlogged().map_or(0, Socket::bytes_delivered));
        match self.state.poll_stalled(cx, &mut self.stall, sending.is_some_and(Sending::has_unwritten), moved) {
            Poll::Ready(()) => Poll::Ready(()),
            Poll::Pending => self.state.poll_overdue(cx, &mut self.alarm),
        }
    }

    /// Runs a step of sending, and resets the stream at a timeout.
    async fn bound<T>(
        &mut self,
        sending: &mut Sending,
        mut step: impl FnMut(&mut Context<'_>, &mut Sending) -> Poll<T>,
    ) -> anyhow::Result<T> {
        poll_fn(|cx| {
            if let Poll::Ready(done) = step(cx, sending) {
                return Poll::Ready(Ok(done));
            }
            ready!(self.poll(cx, Some(sending)));
            sending.stream.send_reset(Reason::CANCEL);
            Poll::Ready(Err(anyhow!("a timeout has passed")))
        })
        .await
    }
}

/// Meanwhile passes on the app's interim responses.
fn poll_answer(
    cx: &mut Context<'_>,
    answering: &mut ResponseFuture,
    respond: &mut SendResponse<Chunk>,
    state: &RequestState,
) -> Poll<anyhow::Result<ProxyResponse>> {
    // A request that its client has cancelled must not take the slot that came at the same moment.
    if let Poll::Ready(reason) = respond.poll_reset(cx) {
        return Poll::Ready(Err(anyhow!("the client reset it: {}", reason?)));
    }
    let answer = answering.poll_unpin(cx);
    while let Some(mut head) = state.take_interim(cx) {
        head.set_length(None, &Method::GET);
        respond.send_informational(head.into_http2()?)?;
    }
    answer.map(|Ok(response)| Ok(response))
}

async fn send_body(sending: &mut Sending, mut body: ResponseBody, timers: &mut Timers<'_>) -> anyhow::Result<()> {
    let sent = timers.bound(sending, |cx, sending| sending.poll_send(cx, &mut body)).await?;
    // Dropping the body frees the slot. The last chunk may still wait for window.
    drop(body);
    if !matches!(sent, Err(SendBodyError::Body(BodyError::OutOfMemory))) {
        timers.bound(sending, |cx, sending| sending.poll_written(cx)).await?;
    }
    if let Err(SendBodyError::Body(_)) = sent {
        // A reset drops what is queued. This gives the connection a turn to send the head.
        tokio::task::yield_now().await;
        sending.stream.send_reset(Reason::INTERNAL_ERROR);
    }
    Ok(sent?)
}
