//! The start of a connection on a TLS port, and the memory that such a connection takes.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use anyhow::bail;
use http::StatusCode;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::sleep,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tracing::warn;

use super::linger::{self, Input};
use crate::{
    budget::{Budget, Charge, USUAL_READ},
    net::{Buffered, Peer, Socket, Stream},
    proxy::ProxyError,
};

/// What rustls may gather of a handshake that its client does not finish.
const HANDSHAKE_BYTES: usize = 64 * 1024;
/// What rustls holds for a connection without telling: its state and keys, and a record that has not come whole.
const CONNECTION_BYTES: usize = 24 * 1024;
/// The records that may wait for a client that does not read.
const MAX_UNSENT_BYTES: usize = 64 * 1024;
/// How long a handshake may keep its memory while that is short. It is enough for a few lost packets on a slow link.
const HANDSHAKE_WHEN_SHORT: Duration = Duration::from_secs(3);
const RETRY_WHEN_FULL: Duration = Duration::from_millis(250);
const PLAIN_HTTP: ProxyError = ProxyError::BadRequest(StatusCode::BAD_REQUEST, "this port takes HTTPS, not plain HTTP");

pub async fn accept(
    acceptor: &TlsAcceptor,
    mut socket: Socket,
    peer: &Peer,
    budget: &'static Budget,
) -> anyhow::Result<Stream> {
    let mut first = [0];
    socket.stream().peek(&mut first).await?;
    // A client that has left out `https://` could not read a TLS alert. Its method tells it from a handshake, which
    // begins with a control character.
    if first[0].is_ascii_alphabetic() {
        socket.write_all(&PLAIN_HTTP.to_http1()).await?;
        linger::close(Buffered::new(Box::new(socket), budget), peer, Input::Request).await;
        bail!(PLAIN_HTTP.text());
    }
    // No 503 can be sent before the handshake, so the client waits, and its bytes stay in the kernel.
    if !budget.has_room() {
        tokio::select! {
            biased;
            () = wait_for_memory(budget) => {}
            () = peer.hung_up() => bail!("the client left while it waited for memory"),
        }
    }
    if !budget.has_room() {
        peer.discourage_reuse();
    }
    let charge = budget.charge(HANDSHAKE_BYTES);
    let is_in_the_way = async {
        sleep(HANDSHAKE_WHEN_SHORT).await;
        budget.shortage().await;
    };
    let securing = acceptor.accept_with(socket, |connection| connection.set_buffer_limit(Some(MAX_UNSENT_BYTES)));
    tokio::select! {
        biased;
        secured = Box::pin(securing) => Ok(Box::new(Counted { stream: secured?, charge })),
        () = is_in_the_way => bail!("it is slow, and memory is short"),
    }
}

/// In a lasting shortage a client is still let in, to be served or told 503. It may overdraw a full budget by a little,
/// since otherwise it could not even be told.
async fn wait_for_memory(budget: &Budget) {
    loop {
        budget.wait_for_room().await;
        if budget.used() < budget.limit().saturating_add(4 * HANDSHAKE_BYTES) {
            return;
        }
        warn!("TLS handshakes are waiting for memory; raise --memory-budget");
        sleep(RETRY_WHEN_FULL).await;
    }
}

/// A stream that keeps its charge up to date with what rustls holds.
struct Counted {
    stream: TlsStream<Socket>,
    charge: Charge,
}

impl Counted {
    fn counting<T>(&mut self, operation: impl FnOnce(Pin<&mut TlsStream<Socket>>) -> T) -> T {
        let result = operation(Pin::new(&mut self.stream));
        let connection = self.stream.get_ref().1;
        let unsent = if connection.wants_write() { MAX_UNSENT_BYTES } else { 0 };
        self.charge.set(CONNECTION_BYTES + unsent + if connection.wants_read() { 0 } else { USUAL_READ });
        result
    }
}

impl AsyncRead for Counted {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.counting(|stream| stream.poll_read(cx, buf))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.counting(|stream| stream.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.counting(|stream| stream.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.counting(|stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.counting(|stream| stream.poll_shutdown(cx))
    }
}
