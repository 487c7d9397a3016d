//! An HTTP/2 connection. Each stream has a task of its own.

mod cork;
mod frames;
mod go_away;
mod limits;
mod stream;
mod window;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
};

use anyhow::anyhow;
use h2::Reason;
use parking_lot::Mutex;
use tokio::{io::AsyncReadExt, task::JoinSet, time::timeout};
use tracing::debug;

use self::{
    cork::Cork,
    frames::{Frames, FramesReader},
    go_away::GoAway,
    limits::{Exceeded, Limits},
    window::Window,
};
use super::{
    linger,
    phase::{Generation, Phase},
    shared::Shared,
};
use crate::{
    http1::HTTP2_PREFACE,
    net::{Buffered, Peer, Stream},
    transport::http2,
};

/// The preface has been read.
pub async fn serve(server: &'static Shared, peer: &Arc<Peer>, generation: Generation, io: &mut Buffered<Stream>) {
    let io = Cork::new(io);
    if let Err(error) =
        io.flushing(serve_streams(server, peer, generation, &io)).await.unwrap_or_else(|error| Err(error.into()))
    {
        debug!("{}: an HTTP/2 connection has failed: {error:#}", peer.address);
    }
}

async fn serve_streams(
    server: &'static Shared,
    peer: &Arc<Peer>,
    generation: Generation,
    io: &Cork<&mut Buffered<Stream>>,
) -> anyhow::Result<()> {
    let frames = Mutex::new(Frames::new());
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(http2::MAX_STREAMS)
        .initial_window_size(http2::STREAM_WINDOW)
        .initial_connection_window_size(http2::CONNECTION_WINDOW)
        .max_header_list_size(http2::MAX_HEADER_LIST_BYTES)
        .data_frame_budget(http2::DATA_FRAME_BUDGET)
        .max_pending_accept_reset_streams(http2::MAX_RESET_STREAMS)
        .max_concurrent_reset_streams(http2::MAX_RESET_STREAMS)
        .handshake(tokio::io::join(FramesReader { inner: HTTP2_PREFACE.chain(io), frames: &frames }, io));
    let mut connection = timeout(server.settings.head_timeout, handshake).await??;

    let mut limits = Limits::new(&frames, server.settings.head_timeout, server.settings.budget);
    let mut window = Window::new();
    let mut streams = JoinSet::new();
    let mut watch = server.phases.watch();
    let mut has_served = false;
    let mut go_away = None::<GoAway>;
    let last_word = poll_fn(|cx| {
        loop {
            if std::iter::from_fn(|| streams.try_join_next()).count() > 0 {
                limits.note_stream();
            }
            window.adjust(streams.len(), server.settings.budget, |size| connection.set_initial_window_size(size));
            let accepted = connection.poll_accept(cx);
            let is_past_grace = go_away.as_mut().is_some_and(|go_away| go_away.poll_grace(cx).is_ready());
            if let Poll::Ready(accepted) = accepted {
                let Some((request, mut respond)) = accepted.transpose()? else { return Poll::Ready(Ok(None)) };
                let Some(in_use) = peer.begin_use().filter(|_| !is_past_grace) else {
                    respond.send_reset(Reason::REFUSED_STREAM);
                    continue;
                };
                streams.spawn(stream::begin(server, in_use, &window, request, respond));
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
            if go_away.is_none() && (server.is_done_with(generation) || (has_served && peer.is_for_one_request())) {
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
        () = linger::abandoned(peer, linger::STALL_TIMEOUT, linger::MAX_DELIVERY) => Err(anyhow!("the client takes no more")),
    }
}
