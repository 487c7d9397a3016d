//! `anteroom status`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Context;
use http::Method;

use super::{print, remote::Remote};
use crate::{
    admin::documents::{Condition, Status},
    health,
};

const POLL: Duration = Duration::from_millis(20);

pub async fn status(remote: Remote, as_json: bool, wait: Option<Duration>) -> anyhow::Result<ExitCode> {
    let deadline = Instant::now() + wait.unwrap_or_default();
    // A proxy that is not there yet is waited for too, since a script may have only just started it.
    let (status, json) = loop {
        match fetch(remote).await {
            Ok((status, json)) if status.is_ready() => break (status, json),
            last if Instant::now() >= deadline => break last?,
            _ => tokio::time::sleep(POLL).await,
        }
    };
    print(&if as_json { json } else { render(&status) });
    Ok(if status.is_ready() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn fetch(remote: Remote) -> anyhow::Result<(Status, String)> {
    let (_, json) = remote.fetch(Method::GET, "/status").await?;
    Ok((serde_json::from_str(&json).ok().with_context(|| remote.absent())?, json))
}

fn render(status: &Status) -> String {
    let mut lines = Vec::new();
    for Condition { name, status, reason, last_transition_time, .. } in &status.conditions {
        lines.push(format!("{name:<17} {:<8} since {last_transition_time}  {reason}", format!("{status:?}")));
    }
    lines.push(format!("{:<17} {}", "Restarts", status.restart_count));
    lines.extend(
        status.last_exit.iter().map(|exit| format!("{:<17} code {} at {}", "Last exit", exit.code, exit.finished_at)),
    );
    lines.extend(explanation(&status.conditions));
    lines.extend((!status.output.is_empty()).then(|| format!("\nRecent output:\n{}", status.output)));

    if let [_, .., newest] = &status.revisions[..] {
        lines.push("\nREVISION  TRAFFIC  READY  REASON".into());
        for revision in &status.revisions {
            let reason = trouble(&revision.conditions).map_or("", |condition| &condition.reason);
            lines.push(format!(
                "{:<9} {:>6}%  {:>5}  {reason}",
                revision.name, revision.percent, revision.ready_replicas
            ));
        }
        let is_passed_over = newest.percent == 0 && status.revisions.iter().any(|revision| revision.percent > 0);
        if let Some(explanation) = explanation(&newest.conditions).filter(|_| is_passed_over) {
            lines.push(format!("\nRevision {}:{explanation}", newest.name));
        }
    }
    lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn trouble(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| condition.status != health::Status::True)
}

/// Inside a pod the message is a container's raw output, which must not steer the terminal.
fn explanation(conditions: &[Condition]) -> Option<String> {
    trouble(conditions).map(|condition| format!("\n{}", anstream::adapter::strip_str(&condition.message)))
}
