//! Opening the ports of `run`: those that systemd hands over, those that the user chose, or else free ones.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::Context;
use listenfd::ListenFd;
use tokio::{net::TcpListener, time::sleep};
use tracing::info;

use super::cannot_listen;
use crate::{admin::instances, config::Port, net};

/// The default ports are ten apart, so that 8013 goes with 8023, and so on. After those the kernel chooses.
const NEIGHBOURS: u16 = 9;
/// An instance that started a moment before us has its ports, and perhaps no control socket yet.
const OWNER_ATTEMPTS: u32 = 5;
const OWNER_PAUSE: Duration = Duration::from_millis(50);

/// The sockets of socket activation. Call it before there is a second thread, since it removes their variables.
pub fn inherited() -> anyhow::Result<Vec<std::net::TcpListener>> {
    let mut passed = ListenFd::from_env();
    let listeners = (0..passed.len()).filter_map(|index| passed.take_tcp_listener(index).transpose());
    listeners
        .collect::<io::Result<_>>()
        .context("a socket that systemd passed is not a TCP listener; use ListenStream=PORT")
}

/// `flag` is what the user would change.
pub async fn open(flag: &str, port: Port) -> anyhow::Result<TcpListener> {
    let (Port::Chosen(address) | Port::Default(address)) = port;
    let error = match net::listen(address) {
        Ok(listener) => return Ok(listener),
        Err(error) => error,
    };
    let may_move = matches!(port, Port::Default(_)) && error.kind() == io::ErrorKind::AddrInUse;
    if !(may_move && belongs_to_an_instance(address.port()).await) {
        return Err(cannot_listen(flag, Some(address.ip()), address.port(), &error));
    }
    let on = |port| net::listen(SocketAddr::new(address.ip(), port));
    // A server on the other loopback address would get the browsers that go by the name localhost.
    let is_free = |&port: &u16| crate::discovery::ports::is_free(port).unwrap_or(false);
    let neighbour = (1..=NEIGHBOURS).map(|step| address.port() + step).filter(is_free).find_map(|port| on(port).ok());
    let listener =
        neighbour.map_or_else(|| on(0), Ok).map_err(|error| cannot_listen(flag, Some(address.ip()), 0, &error))?;
    info!("another anteroom has port {}, so {flag} is {}", address.port(), listener.local_addr()?.port());
    Ok(listener)
}

async fn belongs_to_an_instance(port: u16) -> bool {
    for _ in 0..OWNER_ATTEMPTS {
        let instances = instances::list().await;
        if instances.iter().any(|it| [it.instance.listen.port(), it.instance.admin.port()].contains(&port)) {
            return true;
        }
        sleep(OWNER_PAUSE).await;
    }
    false
}
