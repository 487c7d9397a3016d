//! A port on loopback that leads to one revision, whatever its share.

use std::{io, net::Ipv4Addr};

use tokio::{net::TcpListener, sync::mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::net;

/// For the server, which accepts from it until `closed` is cancelled.
pub struct PrivateListener {
    pub listener: TcpListener,
    pub closed: CancellationToken,
}

/// The port closes when this is dropped.
pub struct PrivatePort {
    pub number: u16,
    _open: DropGuard,
}

impl PrivatePort {
    /// On the port that it had before, if that is free.
    pub fn open(earlier: Option<u16>, server: &mpsc::Sender<PrivateListener>) -> io::Result<Self> {
        let listen = |port| net::listen((Ipv4Addr::LOCALHOST, port).into());
        let listener = listen(earlier.unwrap_or(0)).or_else(|_| listen(0))?;
        let closed = CancellationToken::new();
        let port = Self { number: listener.local_addr()?.port(), _open: closed.clone().drop_guard() };
        server.try_send(PrivateListener { listener, closed }).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(port)
    }
}

pub fn url(port: u16) -> String {
    format!("http://localhost:{port}")
}
