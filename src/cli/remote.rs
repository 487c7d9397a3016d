//! Finding the anteroom that a command means, and calling its admin port or its control socket.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{
    Method, Request, Response, Version,
    header::{ACCEPT, HOST},
};
use hyper::body::Incoming;

use crate::{
    admin::{
        EVENT_STREAM,
        documents::{Description, Status},
        instances,
    },
    client::{self, Client},
    config::ADMIN_PORT,
    net::{ListenAddress, tls},
};

const TIMEOUT: Duration = Duration::from_secs(10);
pub const MAX_BYTES: usize = 16 * 1024 * 1024;

#[derive(clap::Args)]
pub struct Target {
    /// The proxy's admin address [default: that of the one started in this folder or above it, else a service at 8022]
    #[arg(long, value_name = "ADDR")]
    admin: Option<ListenAddress>,
}

#[derive(Clone)]
pub enum Remote {
    Port {
        address: SocketAddr,
        /// Nothing chose it but its default port, so it may be another project's.
        is_guess: bool,
    },
    Socket(PathBuf),
}

pub fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

impl Target {
    /// `--admin`, or else the instance that was started for this folder or the nearest above it, or else the default port.
    pub async fn find(&self) -> anyhow::Result<Remote> {
        if let Some(admin) = self.admin {
            return Ok(Remote::at(admin, false));
        }
        let rate = |it: Description| Some((nearness(&it.instance.folders(&it.current_folders))?, it.instance));
        let rated: Vec<_> = instances::list().await.into_iter().filter_map(rate).collect();
        let nearest = rated.iter().map(|(nearness, _)| *nearness).max();
        let above: Vec<_> = rated.into_iter().filter(|(it, _)| Some(*it) == nearest).map(|(_, it)| it).collect();
        let admins: Vec<_> = above.iter().map(|instance| instance.admin).collect();
        let default = admins.iter().find(|admin| admin.port() == ADMIN_PORT);
        match (&admins[..], default) {
            ([], _) => Ok(Remote::at(ListenAddress::default(), true)),
            ([admin], _) | (_, Some(admin)) => {
                Ok(Remote::at(ListenAddress { ip: Some(admin.ip()), port: Some(admin.port()) }, false))
            }
            _ => {
                let choices: Vec<_> = above.iter().map(|it| format!("--admin {} for {}", it.admin, it.url)).collect();
                bail!("several instances were started in this folder; give {}", choices.join(", or "))
            }
        }
    }
}

/// The depth of the deepest of an instance's folders that is the current one, or above it. The first is where it was
/// started. Other projects may lie below that one, so it counts only as itself, unless the app has no folder.
fn nearness(folders: &[impl AsRef<Path>]) -> Option<usize> {
    let here = std::env::current_dir().ok()?;
    // A release's symlink is followed as it points now.
    let resolved = folders.iter().map(AsRef::as_ref).map(|it| it.canonicalize().unwrap_or_else(|_| it.into()));
    let above = resolved.enumerate().filter(|(index, folder)| match index {
        0 if folders.len() > 1 => here == *folder,
        _ => folder.is_absolute() && here.starts_with(folder),
    });
    above.map(|(_, folder)| folder.components().count()).max()
}

impl Remote {
    fn at(mut admin: ListenAddress, is_guess: bool) -> Self {
        // The same variable may have told the proxy to listen everywhere.
        admin.ip = admin.ip.filter(|ip| !ip.is_unspecified());
        Self::Port { address: admin.or_loopback(ADMIN_PORT), is_guess }
    }

    /// The control socket that this status names, if this user can use it.
    pub async fn socket_in(status: &Status) -> anyhow::Result<Self> {
        let path = PathBuf::from(status.control_socket.as_ref().context("this anteroom has no control socket")?);
        instances::connect(&path).await.with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self::Socket(path))
    }

    fn absent(&self) -> String {
        match self {
            Self::Port { address, .. } => {
                format!(
                    "no anteroom answers at {address}; start one, or give its --admin address (see `anteroom list`)"
                )
            }
            Self::Socket(path) => format!("no answer at {}; restart anteroom if it has been upgraded", path.display()),
        }
    }

    pub async fn call(&self, method: Method, path: &str, body: Bytes) -> anyhow::Result<Response<Incoming>> {
        let request = Request::builder().method(method).header(ACCEPT, EVENT_STREAM);
        let response = match self {
            Self::Port { address, .. } => {
                let request = request.uri(format!("http://{address}{path}")).body(body)?;
                let client = Client::new(tls::trusting(None, Version::HTTP_11)?, Version::HTTP_11);
                tokio::time::timeout(TIMEOUT, client.send(request)).await.unwrap_or_else(|late| Err(late.into()))
            }
            // A command is answered once it is on disk, however long that takes.
            Self::Socket(socket) => {
                let request = request.uri(path).header(HOST, "localhost").body(body)?;
                client::send_over(instances::connect(socket).await?, request).await
            }
        };
        response.ok().with_context(|| self.absent())
    }

    /// With the JSON as it came. Every command asks for it first, so this is where another project's instance is refused.
    pub async fn status(&self) -> anyhow::Result<(Status, String)> {
        let json = read(self.call(Method::GET, "/status", Bytes::new()).await?).await?;
        let status: Status = serde_json::from_str(&json).ok().with_context(|| self.absent())?;
        if matches!(self, Self::Port { is_guess: true, .. }) && !status.service && nearness(&status.folders).is_none() {
            let url = status.url.as_deref().unwrap_or("another app");
            let (whose, way) = match Self::started_in(&status).await {
                Some(folder) => (format!("was started in {folder}"), "run the command there, or give"),
                None => ("does not say where it was started".into(), "give"),
            };
            bail!(
                "no anteroom runs for this folder. The one for {url} {whose}; to reach it, {way} --admin {ADMIN_PORT}"
            );
        }
        Ok((status, json))
    }

    /// An admin port that is not on loopback tells nobody. Its control socket tells the owner.
    async fn started_in(status: &Status) -> Option<String> {
        if let Some(folder) = status.folders.first() {
            return Some(folder.clone());
        }
        let mut own = instances::list().await.into_iter().map(|description| description.instance);
        let same = own.find(|it| it.admin.port() == ADMIN_PORT && status.url.as_ref() == Some(&it.url))?;
        Some(same.folder.display().to_string())
    }
}

pub async fn read(mut response: Response<Incoming>) -> anyhow::Result<String> {
    let body = tokio::time::timeout(TIMEOUT, client::collect(response.body_mut(), MAX_BYTES)).await??.to_bytes();
    Ok(String::from_utf8_lossy(&body).into())
}
