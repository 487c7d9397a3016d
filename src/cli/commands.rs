//! The commands that change a running instance: `deploy`, `rollback`, `traffic`, `retire` and `stop`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    logs::AppOutput,
    output::{print, print_to},
    remote::{self, MAX_BYTES, Remote, Target},
};
use crate::{
    admin::{
        Command, STOP_PATH,
        messages::{DeployEvent, DeployRequest, Outcome, TrafficRequest},
    },
    client::Lines,
    revision::Percent,
    telemetry::logs,
    upstream::RevisionId,
};

const NEEDS_SOCKET: &str = "that takes the control socket, so run it on anteroom's machine, as the user who started it";
/// As a shell reports Ctrl-C.
const INTERRUPTED: u8 = 130;

fn verb(command: Command) -> &'static str {
    match command {
        Command::Deploy => "deploy",
        Command::Rollback => "roll back",
        Command::Traffic => "move the traffic",
        Command::Retire => "retire it",
        Command::Cancel => "cancel it",
    }
}

pub async fn deploy(target: Target, request: DeployRequest) -> anyhow::Result<ExitCode> {
    change(target, Command::Deploy, request).await
}

pub async fn rollback(target: Target, revision: Option<RevisionId>) -> anyhow::Result<ExitCode> {
    change(target, Command::Rollback, revision).await
}

/// Without shares it prints the table.
pub async fn traffic(target: Target, request: TrafficRequest) -> anyhow::Result<ExitCode> {
    if !request.shares.is_empty() {
        return change(target, Command::Traffic, request).await;
    }
    let (status, _) = target.find().await?.status().await?;
    let shares = status.revisions.iter().filter(|revision| revision.percent > 0);
    let shares: Vec<_> = shares.map(|revision| format!("{} {}%", revision.name, revision.percent)).collect();
    print(&if shares.is_empty() { "No revision has traffic\n".into() } else { shares.join(", ") + "\n" });
    Ok(ExitCode::SUCCESS)
}

/// A command with no arguments may also go by the admin port, as through an SSH tunnel.
async fn change<T: Serialize + Default + PartialEq>(
    target: Target,
    command: Command,
    arguments: T,
) -> anyhow::Result<ExitCode> {
    let port = target.find().await?;
    let verb = verb(command);
    let remote = match Remote::socket_in(&port.status().await?.0).await {
        Ok(socket) => socket,
        Err(_) if arguments == T::default() => port,
        Err(error) => bail!("cannot {verb} with arguments: {NEEDS_SOCKET}: {error:#}"),
    };
    let body = if matches!(remote, Remote::Socket(_)) { serde_json::to_vec(&arguments)? } else { Vec::new() };
    let mut events = match remote.call(Method::POST, command.path(), body.into()).await? {
        response if response.status() == StatusCode::OK => Lines::new(response.into_body(), MAX_BYTES),
        response => bail!("cannot {verb}: {:.200}", remote::read(response).await?.trim()),
    };
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut output = AppOutput::default();
    let mut started = None::<String>;
    let mut is_interrupted = false;
    loop {
        let line = tokio::select! {
            _ = interrupts.recv() => {
                output.end_line();
                let is_first = !std::mem::replace(&mut is_interrupted, true);
                match started.as_deref().filter(|_| is_first) {
                    Some(revision) if cancel(&remote, revision).await? => continue,
                    _ => return Ok(ExitCode::from(INTERRUPTED)),
                }
            }
            line = events.next() => line.ok().flatten().context("anteroom went away before there was a verdict; see `anteroom status`")?,
        };
        let event = serde_json::from_slice(&line).context("the answer is not anteroom's")?;
        if !matches!(event, DeployEvent::Output(_)) {
            output.end_line();
        }
        match event {
            DeployEvent::Started { revision, displaces, folder } => {
                let gap = if displaces { "; the old version cannot be kept, so requests wait meanwhile" } else { "" };
                print(&format!(
                    "Starting revision {revision}{gap}\nFolder: {}\n",
                    folder.replace(char::is_control, " ")
                ));
                started = Some(revision);
            }
            DeployEvent::Output(text) => output.print(text.as_bytes()),
            DeployEvent::Waiting(cause) => print(&format!("Waiting: {}\n", cause.replace(char::is_control, " "))),
            DeployEvent::Watched { revision, percent, seconds } => {
                print(&format!(
                    "Revision {revision} has {percent} of the traffic, and is watched for {}\n",
                    time(seconds)
                ));
                started = Some(revision);
            }
            DeployEvent::Passed { revision, verdict } => print(&format!("Revision {revision} {verdict}\n")),
            DeployEvent::Outcome(outcome) => {
                conclude(command, &outcome);
                return Ok(ExitCode::from(if outcome.routed {
                    0
                } else if is_interrupted {
                    INTERRUPTED
                } else {
                    1
                }));
            }
        }
    }
}

/// Returns false if the deploy goes on.
async fn cancel(remote: &Remote, revision: &str) -> anyhow::Result<bool> {
    let response = remote.call(Method::POST, &format!("{}?{revision}", Command::Cancel.path()), "".into()).await?;
    let is_cancelled = response.status() == StatusCode::OK;
    if !is_cancelled {
        logs::early_warning(&format!("the deploy goes on: {:.200}", remote::read(response).await?.trim()));
    }
    Ok(is_cancelled)
}

fn time(seconds: f64) -> impl std::fmt::Display {
    humantime::format_duration(Duration::from_secs(seconds.ceil() as u64))
}

/// The output has been shown as it came, so the summary is enough.
fn conclude(command: Command, outcome: &Outcome) {
    let Outcome { revision, reason, summary, percent, traffic, .. } = outcome;
    match (outcome.routed, &outcome.url) {
        (false, _) if revision.is_empty() => logs::fatal(&format!("cannot {}: {summary}", verb(command))),
        (false, _) if *percent == Percent::NONE => {
            print(&format!("Revision {revision} gets no traffic: {reason}: {summary}\n"))
        }
        (false, _) => print(&format!("Revision {revision} has {percent} of the traffic: {reason}: {summary}\n")),
        (true, _) if command == Command::Traffic => print(&format!("{traffic}\n")),
        (true, Some(url)) if *percent == Percent::NONE => {
            print(&format!("Revision {revision} is ready, with no traffic, at {url}\n"));
        }
        (true, _) if *percent > Percent::NONE && *percent < Percent::ALL => print(&format!("{traffic}\n")),
        (true, _) => print(&format!("Revision {revision} has the traffic\n")),
    }
    let guard = outcome.guard_seconds.map(|seconds| {
        format!(
            "The guard is watching revision {revision} for {}, and takes its traffic back if it fails\n",
            time(seconds)
        )
    });
    let lasts = outcome
        .is_temporary
        .then(|| "This lasts until anteroom exits; `anteroom run --state DIR` would keep it\n".into());
    for note in guard.into_iter().chain(lasts).filter(|_| outcome.routed) {
        // A script reads the table from standard output.
        if command == Command::Traffic { print_to(std::io::stderr(), &note) } else { print(&note) }
    }
    for warning in outcome.warning.iter().flat_map(|warnings| warnings.lines()) {
        logs::early_warning(warning);
    }
}

async fn socket_of(target: Target, verb: &str) -> anyhow::Result<(Remote, Option<String>)> {
    let port = target.find().await?;
    let (status, _) = port.status().await?;
    Ok((Remote::socket_in(&status).await.with_context(|| format!("cannot {verb}: {NEEDS_SOCKET}"))?, status.url))
}

pub async fn retire(target: Target, revision: RevisionId) -> anyhow::Result<ExitCode> {
    let (remote, _) = socket_of(target, verb(Command::Retire)).await?;
    let response = remote.call(Method::POST, &format!("{}?{revision}", Command::Retire.path()), "".into()).await?;
    if response.status() != StatusCode::OK {
        logs::fatal(&format!("cannot {}: {:.200}", verb(Command::Retire), remote::read(response).await?.trim()));
        return Ok(ExitCode::FAILURE);
    }
    print(&format!("Revision {revision} is retired\n"));
    Ok(ExitCode::SUCCESS)
}

pub async fn stop(target: Target) -> anyhow::Result<ExitCode> {
    let (remote, url) = socket_of(target, "stop it").await?;
    match remote.call(Method::POST, STOP_PATH, "".into()).await {
        // The body never ends, and breaks off when anteroom has exited.
        Ok(response) if response.status() == StatusCode::OK => drop(response.into_body().collect().await),
        Ok(response) => bail!("cannot stop it: {:.200}", remote::read(response).await?.trim()),
        Err(error) => return Err(error.context("anteroom did not take the command")),
    }
    print(&format!("Stopped {}\n", url.as_deref().unwrap_or("anteroom")));
    Ok(ExitCode::SUCCESS)
}
