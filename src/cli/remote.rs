//! Finding the anteroom that a command means, and calling its admin port.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Method, Request, Response, Uri, Version, header::ACCEPT};
use hyper::body::Incoming;

use super::Target;
use crate::{
    admin::{EVENT_STREAM, documents::Status, instances},
    config::ADMIN_PORT,
    net::{
        ListenAddress,
        client::{self, Client},
        tls,
    },
};

const TIMEOUT: Duration = Duration::from_secs(10);
pub const MAX_BYTES: usize = 16 * 1024 * 1024;

#[derive(Clone, Copy)]
pub struct Remote(SocketAddr);

pub fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

impl Target {
    /// `--admin`, or else the instance that was started in this folder or nearest above it, or else the default port.
    pub async fn find(&self) -> anyhow::Result<Remote> {
        if let Some(admin) = self.admin {
            return Ok(Remote::at(admin));
        }
        let here = std::env::current_dir().unwrap_or_default();
        let mut above: Vec<_> = instances::list().await.into_iter().map(|description| description.instance).collect();
        above.retain(|instance| !instance.folder.is_empty() && here.starts_with(&instance.folder));
        let nearest = above.iter().map(|instance| instance.folder.len()).max();
        above.retain(|instance| Some(instance.folder.len()) == nearest);
        let admins: Vec<_> = above.iter().map(|instance| instance.admin).collect();
        let default = admins.iter().find(|admin| admin.port() == ADMIN_PORT);
        match (&admins[..], default) {
            ([], _) => Ok(Remote::at(ListenAddress::default())),
            ([admin], _) | (_, Some(admin)) => {
                Ok(Remote::at(ListenAddress { ip: Some(admin.ip()), port: Some(admin.port()) }))
            }
            _ => {
                let choices: Vec<_> = above.iter().map(|it| format!("--admin {} for {}", it.admin, it.url)).collect();
                bail!("several instances were started in this folder; give {}", choices.join(", or "))
            }
        }
    }
}

impl Remote {
    fn at(mut admin: ListenAddress) -> Self {
        // The same variable may have told the proxy to listen everywhere.
        admin.ip = admin.ip.filter(|ip| !ip.is_unspecified());
        Self(admin.or_loopback(ADMIN_PORT))
    }

    pub fn absent(self) -> String {
        format!("no anteroom answers at {}; start one, or give its --admin address (see `anteroom list`)", self.0)
    }

    pub async fn call(self, method: Method, path: &str) -> anyhow::Result<Response<Incoming>> {
        let url: Uri = format!("http://{}{path}", self.0).parse()?;
        let request = Request::builder().method(method).uri(&url).header(ACCEPT, EVENT_STREAM).body(Bytes::new())?;
        let client = Client::new(tls::trusting(None, Version::HTTP_11)?, Version::HTTP_11);
        let response = tokio::time::timeout(TIMEOUT, client.send(request)).await;
        response.ok().and_then(Result::ok).with_context(|| self.absent())
    }

    /// With the JSON as it came.
    pub async fn status(self) -> anyhow::Result<(Status, String)> {
        let json = read(self.call(Method::GET, "/status").await?).await?;
        Ok((serde_json::from_str(&json).ok().with_context(|| self.absent())?, json))
    }
}

pub async fn read(mut response: Response<Incoming>) -> anyhow::Result<String> {
    let body = tokio::time::timeout(TIMEOUT, client::collect(response.body_mut(), MAX_BYTES)).await??.to_bytes();
    Ok(String::from_utf8_lossy(&body).into())
}
