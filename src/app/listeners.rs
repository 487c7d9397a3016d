//! Opening ports: those that systemd hands over, those that the user chose, or else free ones.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow};
use listenfd::ListenFd;
use tokio::{net::TcpListener, time::sleep};
use tracing::{debug, info};

use super::last_ports::{self, Ports, Purpose};
use crate::{
    admin::{documents::Instance, instances},
    config::Port,
    discovery::ports,
    net, unblock,
};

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

/// `setting` is what the user would change. Without an address it listens on every interface.
pub fn bind(setting: &str, ip: Option<IpAddr>, port: u16) -> anyhow::Result<TcpListener> {
    ip.map_or_else(|| net::listen_everywhere(port), |ip| net::listen((ip, port).into()))
        .map_err(|error| cannot_listen(setting, ip, port, &error))
}

fn cannot_listen(setting: &str, ip: Option<IpAddr>, port: u16, error: &io::Error) -> anyhow::Error {
    let place = ip.map_or_else(|| format!("port {port}"), |ip| SocketAddr::new(ip, port).to_string());
    match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!("cannot listen on {place} ({setting}): the address is already in use"),
        _ => anyhow!("cannot listen on {place} ({setting}): {error}"),
    }
}

/// Gives a folder the ports that it had last time, where the user has chosen none.
#[derive(Default)]
pub struct PortFinder {
    folder: Option<PathBuf>,
    /// The folder's, last time and now. A default port has no entry.
    last: Ports,
    opened: Ports,
    /// The ports that other folders will want again.
    claimed: Vec<u16>,
    /// Another instance for the same folder has its usual port, which it should get again.
    is_second: bool,
}

impl PortFinder {
    pub async fn for_folder(folder: Option<PathBuf>) -> Self {
        let entries = unblock(last_ports::read).await;
        let (own, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|it| Some(&it.folder) == folder.as_ref());
        let last: Ports = own.into_iter().flat_map(|entry| entry.ports).collect();
        let claimed = others.into_iter().flat_map(|entry| entry.ports.into_values()).collect();
        Self { folder, opened: last.clone(), last, claimed, is_second: false }
    }

    pub async fn open(&mut self, purpose: Purpose, port: Port) -> anyhow::Result<TcpListener> {
        let flag = match purpose {
            Purpose::Serving => "--listen",
            Purpose::Admin => "--admin",
        };
        let (Port::Chosen(address) | Port::Default(address)) = port;
        let refusal = |port, error: io::Error| cannot_listen(flag, Some(address.ip()), port, &error);
        if matches!(port, Port::Chosen(_)) {
            return net::listen(address).map_err(|error| refusal(address.port(), error));
        }
        if let Some(last) = self.opened.remove(&purpose) {
            if let Some(listener) = listen_if_free(address, last) {
                info!("this folder had port {last} last time, so {flag} is that again");
                self.opened.insert(purpose, last);
                return Ok(listener);
            }
            self.note_holder(holder(last).await.as_ref());
        }
        let error = match net::listen(address) {
            Ok(listener) => return Ok(listener),
            Err(error) => error,
        };
        let holder = if error.kind() == io::ErrorKind::AddrInUse { holder(address.port()).await } else { None };
        self.note_holder(Some(&holder.ok_or_else(|| refusal(address.port(), error))?));
        let mut neighbours: Vec<u16> = (1..=NEIGHBOURS).map(|step| address.port() + step).collect();
        neighbours.sort_by_key(|port| self.claimed.contains(port));
        let listener = match neighbours.into_iter().find_map(|port| listen_if_free(address, port)) {
            Some(listener) => listener,
            None => net::listen(SocketAddr::new(address.ip(), 0)).map_err(|error| refusal(0, error))?,
        };
        let number = listener.local_addr()?.port();
        info!("another anteroom has port {}, so {flag} is {number}", address.port());
        self.opened.insert(purpose, number);
        Ok(listener)
    }

    fn note_holder(&mut self, holder: Option<&Instance>) {
        let folder = holder.map(|it| Path::new(it.app_folder.as_ref().unwrap_or(&it.folder)));
        let resolved = |folder: Option<&Path>| folder?.canonicalize().ok();
        self.is_second |= folder.is_some() && resolved(folder) == resolved(self.folder.as_deref());
    }

    pub async fn remember(self) {
        let Some(folder) = self.folder.filter(|_| self.opened != self.last && !self.is_second) else { return };
        if let Err(error) = unblock(move || last_ports::write(&folder, self.opened)).await {
            debug!("cannot remember this folder's ports: {error}");
        }
    }
}

/// A server on the other loopback address would get the browsers that go by the name localhost.
fn listen_if_free(address: SocketAddr, port: u16) -> Option<TcpListener> {
    let is_free = ports::is_free(port).unwrap_or(false);
    is_free.then(|| net::listen(SocketAddr::new(address.ip(), port)).ok())?
}

/// The instance of this user's that has the port.
async fn holder(port: u16) -> Option<Instance> {
    for _ in 0..OWNER_ATTEMPTS {
        let mut instances = instances::list().await.into_iter().map(|description| description.instance);
        if let Some(found) = instances.find(|it| [it.listen.port(), it.admin.port()].contains(&port)) {
            return Some(found);
        }
        sleep(OWNER_PAUSE).await;
    }
    None
}
