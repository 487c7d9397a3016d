//! The control socket: a Unix socket that only its owner can use, and so may take commands that run code or
//! end anteroom.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    net::{Ipv4Addr, SocketAddr},
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, PermissionsExt},
    },
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use rustix::process::Uid;
use tokio::{
    io::Interest,
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::sleep,
};
use tracing::debug;

use super::{access::is_owner, instances};
use crate::{net::Peer, server::Server};

const MAX_CONNECTIONS: usize = 32;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

/// Dropping it removes the file.
pub struct ControlSocket {
    path: PathBuf,
    listener: Arc<UnixListener>,
}

impl ControlSocket {
    pub fn bind() -> anyhow::Result<Self> {
        let folder = instances::folder();
        match DirBuilder::new().mode(0o700).create(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made.with_context(|| format!("cannot make {}", folder.display()))?,
        }
        ensure!(instances::is_private(&folder), "{} is not a folder of this user's alone", folder.display());
        let path = folder.join(format!("{}-{:04x}.sock", std::process::id(), fastrand::u16(..)));
        // Under its own name it would look stale, and be removed, for the moment before it listens.
        let draft = path.with_extension("new");
        let listener = UnixListener::bind(&draft).with_context(|| format!("cannot listen on {}", path.display()))?;
        fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
        fs::rename(draft, &path)?;
        Ok(Self { path, listener: Arc::new(listener) })
    }

    pub fn path(&self) -> String {
        self.path.display().to_string()
    }

    pub fn serve(&self, server: &'static Server) {
        let listener = Arc::clone(&self.listener);
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        tokio::spawn(async move {
            while let Ok(place) = Arc::clone(&room).acquire_owned().await {
                let Ok((stream, _)) = listener.accept().await.inspect_err(|error| debug!("control socket: {error}"))
                else {
                    sleep(ACCEPT_RETRY).await;
                    continue;
                };
                tokio::spawn(async move {
                    if let Err(error) = serve_caller(stream, server).await {
                        debug!("control socket: {error:#}");
                    }
                    drop(place);
                });
            }
        });
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        fs::remove_file(&self.path).unwrap_or_else(|error| debug!("cannot remove the control socket: {error}"));
    }
}

async fn serve_caller(stream: UnixStream, server: &'static Server) -> anyhow::Result<()> {
    let peer = owner(&stream)?;
    let watched = UnixStream::from_std(stream.as_fd().try_clone_to_owned()?.into())?;
    // The server notices only a TCP client's leaving, and one that follows a quiet app would keep its place for ever.
    let has_left = async {
        while !watched.ready(Interest::WRITABLE).await?.is_write_closed() {
            // This tells tokio to wait for the next event.
            drop(watched.try_io(Interest::WRITABLE, || io::Result::<()>::Err(io::ErrorKind::WouldBlock.into())));
        }
        Ok(())
    };
    tokio::select! {
        biased;
        () = server.serve_stream(Box::new(stream), peer) => Ok(()),
        left = has_left => left,
    }
}

/// The routes know callers by their addresses, so this one passes for a client on loopback.
fn owner(stream: &UnixStream) -> anyhow::Result<Peer> {
    let user = Uid::from_raw(stream.peer_cred()?.uid());
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    ensure!(is_owner(user), "user {} is not its owner", user.as_raw());
    let mut peer = Peer::new(address, address, None);
    peer.user = user.into();
    Ok(peer)
}
