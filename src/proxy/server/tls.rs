//! The start of a connection on a TLS port, and the memory that such a connection takes.

use std::{pin::pin, time::Duration};

use anyhow::bail;
use http::StatusCode;
use tokio::{
    io::AsyncWriteExt,
    sync::{Mutex, Semaphore, SemaphorePermit},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::{
    Peer,
    linger::{self, Input},
    rewind::Rewind,
};
use crate::{
    net::{
        Socket, Stream,
        budget::{BUDGET, Charge, Priority},
    },
    proxy::ProxyError,
};

/// What rustls holds for a client that stalls: an unfinished handshake, or later the records that wait to be sent.
const CONNECTION_BYTES: usize = 64 * 1024;
/// A port's reserve is this fraction of the budget's size, beside it. That is more connections than the part of the
/// budget which uploads leave free has requests, so some are left for probes and for telling clients 503.
const RESERVE_DIVISOR: usize = 8;
/// How long a handshake may keep its memory while that is short. It is enough for a few lost packets on a slow link.
const HANDSHAKE_WHEN_SHORT: Duration = Duration::from_secs(3);
const WARN_AFTER: Duration = Duration::from_secs(1);
const PLAIN_HTTP: ProxyError = ProxyError::BadRequest(StatusCode::BAD_REQUEST, "this port takes HTTPS, not plain HTTP");

pub struct TlsPort {
    acceptor: TlsAcceptor,
    /// Only the first in line waits on the budget, so that a release does not wake a crowd.
    line: Mutex<()>,
    reserve: Semaphore,
}

/// Has to be kept for as long as the stream.
#[expect(dead_code, reason = "either is held only to be dropped")]
pub enum Memory {
    Budget(Charge),
    Reserve(SemaphorePermit<'static>),
}

impl TlsPort {
    pub fn new(acceptor: TlsAcceptor) -> Self {
        let connections = (BUDGET.limit() / RESERVE_DIVISOR / CONNECTION_BYTES).max(1);
        Self { acceptor, line: Mutex::default(), reserve: Semaphore::new(connections) }
    }

    pub async fn accept(&'static self, mut socket: Socket, peer: &Peer) -> anyhow::Result<(Stream, Memory)> {
        let mut first = [0];
        socket.stream().peek(&mut first).await?;
        // A client that has left out `https://` could not read a TLS alert. Its method tells it from a handshake, which
        // begins with a control character.
        if first[0].is_ascii_alphabetic() {
            socket.write_all(&PLAIN_HTTP.to_http1()).await?;
            linger::close(&mut Rewind::new(Box::new(socket)), None, peer, Input::Request).await;
            bail!(PLAIN_HTTP.text());
        }
        // No 503 can be sent before the handshake, so the client waits, and its bytes stay in the kernel.
        let memory = tokio::select! {
            biased;
            memory = self.memory() => memory,
            () = peer.hung_up() => bail!("the client left while it waited for memory"),
        };
        if let Memory::Reserve(_) = memory {
            peer.discourage_reuse();
        }
        let is_in_the_way = async {
            sleep(HANDSHAKE_WHEN_SHORT).await;
            BUDGET.shortage().await;
        };
        tokio::select! {
            biased;
            secured = Box::pin(self.acceptor.accept(socket)) => Ok((Box::new(secured?), memory)),
            () = is_in_the_way => bail!("it is slow, and memory is short"),
        }
    }

    async fn memory(&'static self) -> Memory {
        let mut waiting = pin!(async {
            let (_first, charge) = (self.line.lock().await, BUDGET.charge());
            tokio::select! {
                biased;
                () = charge.grow(CONNECTION_BYTES, Priority::Low) => Memory::Budget(charge),
                Ok(permit) = self.reserve.acquire() => Memory::Reserve(permit),
            }
        });
        if let Ok(memory) = timeout(WARN_AFTER, &mut waiting).await {
            return memory;
        }
        warn!("TLS handshakes are waiting for memory; raise --memory-budget");
        waiting.await
    }
}
