//! `anteroom deploy`, `rollback` and `stop`.

use std::{io::IsTerminal, path::PathBuf, process::ExitCode};

use anyhow::{Context, bail};
use http::{Method, StatusCode};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::UnixStream,
};

use super::{
    Target, print,
    remote::{self, MAX_BYTES},
};
use crate::{
    admin::{
        documents::{Command, DeployEvent, Outcome},
        instances,
    },
    client::Lines,
    process::SpecChanges,
    telemetry::logs,
};

const NEEDS_SOCKET: &str = "that takes the control socket, so run it on anteroom's machine, as the user who started it";

/// Where the events of a deploy come from.
enum Events {
    Socket(tokio::io::Lines<BufReader<UnixStream>>),
    AdminPort(Lines),
}

impl Events {
    async fn next(&mut self) -> anyhow::Result<Option<DeployEvent>> {
        let line = match self {
            Self::Socket(lines) => lines.next_line().await?.map(String::into_bytes),
            Self::AdminPort(lines) => lines.next().await?,
        };
        line.map(|line| serde_json::from_slice(&line).context("the answer is not anteroom's")).transpose()
    }
}

async fn send(socket: Option<PathBuf>, command: &Command) -> anyhow::Result<UnixStream> {
    let socket = socket.context("this anteroom has no control socket")?;
    instances::send(&socket, command).await.with_context(|| format!("cannot use {}", socket.display()))
}

/// A deploy or a rollback. One with no arguments may also go by the admin port, as through an SSH tunnel.
pub async fn change(target: Target, command: Command) -> anyhow::Result<ExitCode> {
    let (verb, route) = match &command {
        Command::Deploy(changes) => ("deploy", (*changes == SpecChanges::default()).then_some("/deploy")),
        other => ("roll back", matches!(other, Command::Rollback(None)).then_some("/rollback")),
    };
    let remote = target.find().await?;
    let (status, _) = remote.status().await?;
    let has_revisions = status.revisions.iter().any(|revision| revision.pids.is_some());
    let socket = status.control_socket.map(PathBuf::from).filter(|_| has_revisions || route.is_none());
    let mut events = match (send(socket, &command).await, route) {
        (Ok(stream), _) => Events::Socket(BufReader::new(stream).lines()),
        (Err(error), None) => bail!("cannot {verb} with arguments: {NEEDS_SOCKET}: {error:#}"),
        (Err(_), Some(route)) => match remote.call(Method::POST, route).await? {
            response if response.status() == StatusCode::OK => {
                Events::AdminPort(Lines::new(response.into_body(), MAX_BYTES))
            }
            response => bail!("cannot {verb}: {:.200}", remote::read(response).await?.trim()),
        },
    };
    let mut at_line_start = true;
    while let Some(event) = events.next().await? {
        match event {
            DeployEvent::Started { revision, displaces } => {
                let gap = if displaces { "; the old version cannot be kept, so requests wait meanwhile" } else { "" };
                print(&format!("Starting revision {revision}{gap}\n"));
            }
            DeployEvent::Output(text) => {
                at_line_start = text.is_empty() && at_line_start || text.ends_with('\n');
                let is_terminal = std::io::stdout().is_terminal();
                print(&if is_terminal { text } else { anstream::adapter::strip_str(&text).to_string() });
            }
            DeployEvent::Outcome(outcome) => {
                print(if at_line_start { "" } else { "\n" });
                return Ok(conclude(verb, &outcome));
            }
        }
    }
    bail!("anteroom stopped before there was a verdict")
}

/// The output has been shown as it came, so the summary is enough.
fn conclude(verb: &str, Outcome { revision, routed, reason, summary, warning, .. }: &Outcome) -> ExitCode {
    match (routed, revision.as_str()) {
        (true, _) => print(&format!("Revision {revision} has the traffic\n")),
        (false, "") => logs::fatal(&format!("cannot {verb}: {summary}")),
        (false, _) => print(&format!("Revision {revision} gets no traffic: {reason}: {summary}\n")),
    }
    warning.iter().for_each(|warning| logs::early_warning(warning));
    if *routed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub async fn stop(target: Target) -> anyhow::Result<ExitCode> {
    let (status, _) = target.find().await?.status().await?;
    let socket = status.control_socket.map(PathBuf::from);
    let mut stream = send(socket, &Command::Stop).await.with_context(|| format!("cannot stop it: {NEEDS_SOCKET}"))?;
    stream.read_u8().await.context("anteroom did not take the command")?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
    print(&format!("Stopped {}\n", status.url.as_deref().unwrap_or("anteroom")));
    Ok(ExitCode::SUCCESS)
}
