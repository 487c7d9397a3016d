//! Talking to a running anteroom: the client for its admin port, and the `deploy` and `rollback` commands.

use std::{io::IsTerminal, net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, Uri, Version, header::ACCEPT};
use hyper::body::Incoming;

use super::{Target, print};
use crate::{
    admin::{
        EVENT_STREAM,
        documents::{DeployEvent, Outcome},
    },
    config::ADMIN_PORT,
    net::{
        client::{self, Client, Lines},
        tls,
    },
    telemetry::logs,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BYTES: usize = 16 * 1024 * 1024;

#[derive(Clone, Copy)]
pub struct Remote(SocketAddr);

impl From<Target> for Remote {
    fn from(target: Target) -> Self {
        let mut admin = target.admin.unwrap_or_default();
        // The same variable may have told the proxy to listen everywhere.
        admin.ip = admin.ip.filter(|ip| !ip.is_unspecified());
        Self(admin.or_loopback(ADMIN_PORT))
    }
}

pub fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

impl Remote {
    pub fn absent(self) -> String {
        format!("no anteroom answers at {}; start one, or give its --admin address", self.0)
    }

    async fn call(self, method: Method, path: &str) -> anyhow::Result<Response<Incoming>> {
        let url: Uri = format!("http://{}{path}", self.0).parse()?;
        let request = Request::builder().method(method).uri(&url).header(ACCEPT, EVENT_STREAM).body(Bytes::new())?;
        let client = Client::new(tls::trusting(None, Version::HTTP_11)?, Version::HTTP_11);
        tokio::time::timeout(TIMEOUT, client.send(request))
            .await
            .ok()
            .and_then(Result::ok)
            .with_context(|| self.absent())
    }

    pub async fn fetch(self, method: Method, path: &str) -> anyhow::Result<(StatusCode, String)> {
        read(self.call(method, path).await?).await
    }
}

async fn read(mut response: Response<Incoming>) -> anyhow::Result<(StatusCode, String)> {
    let body = tokio::time::timeout(TIMEOUT, client::collect(response.body_mut(), MAX_BYTES)).await??.to_bytes();
    Ok((response.status(), String::from_utf8_lossy(&body).into()))
}

pub async fn deploy(remote: Remote) -> anyhow::Result<ExitCode> {
    let response = remote.call(Method::POST, "/deploy").await?;
    if response.status() != StatusCode::OK {
        bail!("cannot deploy: {:.200}", read(response).await?.1.trim());
    }
    let (mut lines, mut at_line_start) = (Lines::new(response.into_body(), MAX_BYTES), true);
    while let Some(line) = lines.next().await? {
        match serde_json::from_slice(&line).with_context(|| remote.absent())? {
            DeployEvent::Started { revision, displaces: false } => print(&format!("Starting revision {revision}\n")),
            DeployEvent::Started { revision, displaces: true } => {
                print(&format!(
                    "Starting revision {revision}; the old version cannot be kept, so requests wait meanwhile\n"
                ));
            }
            DeployEvent::Output(text) => {
                at_line_start = text.is_empty() && at_line_start || text.ends_with('\n');
                let is_terminal = std::io::stdout().is_terminal();
                print(&if is_terminal { text } else { anstream::adapter::strip_str(&text).to_string() });
            }
            DeployEvent::Outcome(outcome) => {
                print(if at_line_start { "" } else { "\n" });
                return Ok(conclude(&outcome));
            }
        }
    }
    bail!("anteroom stopped before the deploy had a verdict")
}

pub async fn rollback(remote: Remote) -> anyhow::Result<ExitCode> {
    match remote.fetch(Method::POST, "/rollback").await? {
        (StatusCode::OK, body) => Ok(conclude(&serde_json::from_str(&body).with_context(|| remote.absent())?)),
        (StatusCode::CONFLICT, why) => {
            logs::fatal(&format!("cannot roll back: {}", why.trim()));
            Ok(ExitCode::FAILURE)
        }
        (_, why) => bail!("cannot roll back: {:.200}", why.trim()),
    }
}

/// The output has been shown as it came, so the summary is enough.
fn conclude(Outcome { revision, routed, reason, summary, .. }: &Outcome) -> ExitCode {
    if *routed {
        print(&format!("Revision {revision} has the traffic\n"));
        return ExitCode::SUCCESS;
    }
    print(&format!("Revision {revision} gets no traffic: {reason}: {summary}\n"));
    ExitCode::FAILURE
}
