//! One HTTP/1 request, from its head to the last byte of its response, in the connection's own task.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use anyhow::anyhow;
use futures_util::FutureExt;
use http::{StatusCode, Version};
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, timeout},
};
use tracing::debug;

use super::{ClientConnection, Connection, End, Next, client::Inner};
use crate::{
    http1::{Client, Encoder, Framing, ParsedRequest, Persistence},
    message::{Body, BodyError, ResponseHead, names::UPGRADE},
    net::Peer,
    proxy::{
        Alarm, OnDisconnect, Progress, ProxyRequest, ProxyResponse, RequestState, ResponseFuture, StallWatch, Timeout,
    },
    server::{
        linger::{Input, MAX_DISCARD},
        phase::{Generation, Phase},
        shared::Shared,
    },
    transport::{SendBodyError, http1::Writer},
    upstream::Request,
};

/// A client may close as soon as it has sent its body. What is in the socket by then gets this long to reach the app.
const UPLOAD_GRACE: Duration = Duration::from_secs(1);

/// Writes what the stages answer.
struct Responder<'a> {
    server: &'static Shared,
    peer: &'a Peer,
    generation: Generation,
    connection: &'a ClientConnection,
    state: &'a RequestState,
    client: Client,
    expects_continue: bool,
    offers_upgrade: bool,
    writer: Writer,
}

impl Connection<'_> {
    /// An error ends the connection.
    pub(in crate::server) async fn relay(&mut self, parsed: Box<ParsedRequest>) -> Result<(), End> {
        let Self { server, peer, generation, client: connection, .. } = *self;
        let settings = &server.settings;
        let _in_use = peer.begin_use().ok_or(End::Next(Next::Close(Input::Nothing)))?;
        if !settings.budget.has_room() {
            Box::pin(self.wait_for_room(&parsed)).await;
        }
        let ParsedRequest { head, framing, client } = *parsed;
        let expects_continue = head.expects_continue();
        let offers_upgrade = head.headers.contains(UPGRADE);
        let request = Request { head, body: connection.lend(framing, settings.budget) };
        let call = ProxyRequest::begin(request, peer, settings.request_limits());
        let state = &*call.exchange.shared_state();
        let answering = (server.handler)(call);

        let writer = Writer::new(settings.budget);
        let mut responder =
            Responder { server, peer, generation, connection, state, client, expects_continue, offers_upgrade, writer };
        {
            let mut responding = pin!(responder.respond(answering));
            let mut departure = pin!(departure(peer, connection, state, settings.on_disconnect));
            let responded = poll_fn(|cx| {
                if let Poll::Ready(result) = responding.as_mut().poll(cx) {
                    return Poll::Ready(result);
                }
                let cause = match departure.as_mut().poll(cx) {
                    Poll::Ready(()) => "the client has left",
                    Poll::Pending => ready!(self.poll_cut(cx, state)),
                };
                Poll::Ready(Err(End::Aborted(anyhow!(cause))))
            });
            responded.await?;
        }
        self.stall = StallWatch::default();
        let persistence = responder.client.persistence;
        if persistence == Persistence::KeepAlive && !connection.lock().is_mid_request() {
            return Ok(());
        }
        // A client that has stalled is not waited for a second time.
        if state.timed_out() == Some(Timeout::Stall) {
            return Err(End::Next(Next::Close(Input::Nothing)));
        }
        Box::pin(finish_request(connection, persistence)).await
    }

    /// Ready with the reason when the request has to be cut.
    fn poll_cut(&mut self, cx: &mut Context<'_>, state: &RequestState) -> Poll<&'static str> {
        if self.phase.poll(cx) == Phase::Aborting && state.progress() != Progress::Finished {
            return Poll::Ready("anteroom is shutting down");
        }
        let is_blocked = self.client.lock().is_blocked();
        if state.poll_stalled(cx, &mut self.stall, is_blocked, || self.peer.bytes_moved()).is_ready() {
            // Or the kernel would go on holding what the client does not take.
            reset_on_close(self.peer, true);
            return Poll::Ready("the client has stalled");
        }
        state.poll_overdue(cx, &mut self.alarm).map(|()| "a timeout has passed")
    }
}

impl Responder<'_> {
    async fn respond(&mut self, mut answering: ResponseFuture) -> Result<(), End> {
        let (mut body, has_body, tunnel, framing) = {
            let ProxyResponse { mut head, mut body, .. } = poll_fn(|cx| self.poll_answer(cx, &mut answering)).await?;
            // The request goes with it, and so does its body unless the app is still being sent that.
            drop(answering);
            let tunnel = body.take_tunnel();
            if tunnel.is_none() && poll_fn(|cx| Poll::Ready(self.has_to_close(cx, head.status))).await {
                self.client.persistence = Persistence::Close;
            }
            let framing = self.begin(&mut head, body.length());
            (body, head.has_body(&self.client.method), tunnel, framing)
        };
        self.reset_on_close(framing, true);
        let sent = if has_body {
            poll_fn(|cx| self.writer.poll_send(cx, &mut self.connection, &mut body)).await
        } else {
            Ok(())
        };
        // Dropping the body frees the slot, before the client can know of the end and send its next request.
        drop(body);
        if let Err(error @ (SendBodyError::Peer(_) | SendBodyError::Body(BodyError::OutOfMemory))) = sent {
            return Err(End::Aborted(error.into()));
        }
        // The client of a body that broke off still gets what came before.
        poll_fn(|cx| self.poll_flush(cx)).await?;
        sent.map_err(|error| End::Aborted(error.into()))?;
        self.reset_on_close(framing, false);
        tunnel.map_or(Ok(()), |tunnel| Err(End::Next(Next::Tunnel(tunnel))))
    }

    /// Meanwhile passes on the app's interim responses.
    fn poll_answer(
        &mut self,
        cx: &mut Context<'_>,
        answering: &mut ResponseFuture,
    ) -> Poll<Result<ProxyResponse, End>> {
        let answer = answering.poll_unpin(cx);
        while answer.is_ready() || self.poll_flush(cx)?.is_ready() {
            match self.state.take_interim(cx) {
                Some(mut head) if self.client.version == Version::HTTP_11 => drop(self.begin(&mut head, Some(0))),
                Some(_) => {}
                None => break,
            }
        }
        answer.map(|Ok(response)| Ok(response))
    }

    fn begin(&mut self, head: &mut ResponseHead, length: Option<u64>) -> Framing {
        let case = self.server.settings.header_case;
        self.writer.begin(|output| Encoder::response(head, length, &mut self.client, case, output))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        if self.writer.is_flushed() {
            return Poll::Ready(Ok(()));
        }
        self.writer.poll_flush(cx, &mut self.connection).map_err(|error| End::Aborted(error.into()))
    }

    /// A response that does not say `Connection: close` promises that the next request will be read.
    fn has_to_close(&self, cx: &mut Context<'_>, status: StatusCode) -> bool {
        let mut connection = self.connection.lock();
        let is_unsure = if connection.is_lent() {
            // The upload goes on unless it was turned down. A client that waits for a 100 may or may not send it now.
            status >= StatusCode::BAD_REQUEST || (self.expects_continue && !self.state.has_continued())
        } else {
            // What a client sent behind an offer to switch protocols was not meant as HTTP.
            !matches!(connection.poll_discard(cx), Poll::Ready(Ok(())))
                || (self.offers_upgrade && self.has_sent_more(&connection))
        };
        is_unsure || self.peer.is_for_one_request() || self.server.is_done_with(self.generation)
    }

    fn has_sent_more(&self, connection: &Inner) -> bool {
        connection.has_next_request() || self.peer.socket.as_ref().is_some_and(|socket| !socket.is_quiet())
    }

    /// Where the close ends the body, any other end has to be a reset. The kernel sends that even if anteroom is killed.
    fn reset_on_close(&self, framing: Framing, resets: bool) {
        if framing == Framing::UntilClose {
            reset_on_close(self.peer, resets);
        }
    }
}

fn reset_on_close(peer: &Peer, resets: bool) {
    if let Some(Err(error)) = peer.socket.as_ref().map(|socket| socket.reset_on_close(resets)) {
        debug!("{}: cannot set how the connection closes: {error}", peer.address);
    }
}

/// After the response: lets an upload that is still under way go on, and reads past what nobody wants of it.
async fn finish_request(mut connection: &ClientConnection, persistence: Persistence) -> Result<(), End> {
    if persistence == Persistence::Close && connection.lock().is_lent() {
        connection.shutdown().await.map_err(|error| End::Aborted(error.into()))?;
    }
    poll_fn(|cx| connection.lock().poll_returned(cx)).await;
    if persistence == Persistence::KeepAlive {
        match timeout(MAX_DISCARD, poll_fn(|cx| connection.lock().poll_discard(cx))).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => debug!("a request body that nobody wants broke off: {error}"),
            Err(_) => return Err(End::Aborted(anyhow!("a request body that nobody wants does not end"))),
        }
    }
    let connection = connection.lock();
    let has_input = connection.is_mid_request() || !connection.io.unread.is_empty();
    Err(End::Next(Next::Close(if has_input { Input::Request } else { Input::Nothing })))
}

/// Resolves when the client has left. It watches the socket, since nobody reads it while the app does not.
/// An `async fn` would keep its arguments twice, in every request's task.
fn departure(
    peer: &Peer,
    connection: &ClientConnection,
    state: &RequestState,
    on_disconnect: OnDisconnect,
) -> impl Future<Output = ()> {
    let leaving = async move || {
        let hung_up = Instant::now();
        let mut alarm = Alarm::default();
        // This check runs whenever the task polls the response, which is when the state changes in any way that matters.
        let has_left = poll_fn(|cx| {
            // A client that has closed its side may be gone, or may still wait for its answer.
            let may_wait = on_disconnect == OnDisconnect::Finish || connection.lock().has_next_request();
            match state.progress() {
                Progress::Finished => Poll::Pending,
                Progress::Subscribed => Poll::Ready(()),
                Progress::Responding if may_wait => Poll::Pending,
                // The reset would take the unread rest of the body with it.
                Progress::Receiving | Progress::Sending if may_wait && state.is_uploading() => Poll::Pending,
                _ if may_wait => connection.lock().send_ahead(cx).map_or(Poll::Ready(()), |()| Poll::Pending),
                Progress::Arrived | Progress::Waiting => Poll::Ready(()),
                _ if state.has_body_to_send() => alarm.poll_until(cx, hung_up + UPLOAD_GRACE),
                _ => Poll::Ready(()),
            }
        });
        tokio::select! {
            () = peer.failed() => {}
            () = has_left => {}
        }
    };
    async move {
        peer.hung_up().await;
        Box::pin(leaving()).await;
    }
}
