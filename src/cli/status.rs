//! `anteroom status` and `list`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use bytesize::ByteSize;

use super::{
    output::print,
    remote::{Remote, Target},
};
use crate::{
    admin::{
        documents::{Condition, Description, FailedSave, LastRefusal, Requests, Revision, Status, Usage},
        instances,
    },
    health::{self, Reason},
    telemetry::logs,
};

const POLL: Duration = Duration::from_millis(20);

pub async fn status(target: Target, as_json: bool, wait: Option<Duration>) -> anyhow::Result<ExitCode> {
    let deadline = Instant::now() + wait.unwrap_or_default();
    let mut starting = None::<Remote>;
    // A proxy that is not there yet is waited for too, since a script may have only just started it.
    let (status, json) = loop {
        let remote = if let Some(remote) = starting.clone() { remote } else { target.find().await? };
        match remote.status().await {
            Ok((status, json)) if status.is_ready() || has_given_up(&status) => break (status, json),
            Err(_) if starting.is_some() => {
                logs::fatal("anteroom exited before the app was ready");
                return Ok(ExitCode::FAILURE);
            }
            last if Instant::now() >= deadline => break last?,
            // An instance that drains may be about to be replaced by the one that is waited for.
            last => starting = last.is_ok_and(|(status, _)| !has_reason(&status, Reason::Draining)).then_some(remote),
        }
        tokio::time::sleep(POLL).await;
    };
    print(&if as_json { json } else { render(&status) });
    Ok(if status.is_ready() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn has_reason(status: &Status, reason: Reason) -> bool {
    status.conditions.iter().any(|condition| condition.reason == reason.to_string())
}

/// Whether it has failed in a way that another start will not mend.
fn has_given_up(status: &Status) -> bool {
    let has_failed = status.conditions.iter().all(|condition| condition.status == health::Status::False);
    has_reason(status, Reason::RevisionFailed)
        || has_reason(status, Reason::ProgressDeadlineExceeded)
        || has_failed && has_reason(status, Reason::Draining)
}

pub async fn list(as_json: bool) -> anyhow::Result<ExitCode> {
    let mut found = instances::list().await;
    found.sort_by_key(|description| description.failed_save.is_none());
    let rows = found.iter().map(|Description { instance: it, state, failed_save, .. }| {
        let state = failed_save.as_ref().map_or_else(|| state.clone(), |save| format!("SaveFailed:{}", save.reason));
        [it.url.clone(), it.admin.to_string(), it.pid.to_string(), state, it.folder.display().to_string()]
    });
    let objects = found.iter().map(|Description { instance: it, state, failed_save, .. }| {
        let folder = it.folder.display().to_string();
        let mut object =
            serde_json::json!({"url": it.url, "admin": it.admin, "pid": it.pid, "state": state, "folder": folder});
        if let Some(save) = failed_save {
            object["failedSave"] = serde_json::json!(save);
        }
        object
    });
    print(&match found.len() {
        _ if as_json => serde_json::to_string_pretty(&objects.collect::<Vec<_>>())? + "\n",
        0 => "No instance is running\n".into(),
        _ => table(["URL", "ADMIN", "PID", "STATE", "FOLDER"], rows) + "\n",
    });
    Ok(ExitCode::SUCCESS)
}

/// Cells quote folders and commands, which must not steer the terminal.
fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = rows.map(|row| row.map(|cell| cell.replace(char::is_control, " ")));
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; N]| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}  ", width(column).min(200)));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn revision_row(revision: &Revision) -> [String; 13] {
    let created = revision.created_at.as_ref().and_then(|time| humantime::parse_rfc3339(time).ok());
    let age = created.map(|time| Duration::from_secs(time.elapsed().unwrap_or_default().as_secs()));
    let age = age.map(|age| humantime::format_duration(age).to_string()).unwrap_or_default();
    let quoted = |word: &String| if word.contains(char::is_whitespace) { format!("{word:?}") } else { word.clone() };
    let has_processes = revision.pids.as_ref().is_some_and(|pids| !pids.is_empty());
    let usage = revision.usage.as_ref().filter(|usage| has_processes || usage.p95_ms.is_some() || usage.queued > 0);
    let figure = |show: fn(&Usage) -> Option<String>| usage.and_then(show).unwrap_or_default();
    let cells = [
        revision.name.clone(),
        format!("{}%", revision.percent),
        revision.ready_replicas.to_string(),
        match trouble(&revision.conditions) {
            Some(condition) => condition.reason.clone(),
            None if revision.scaled_to_zero => "ScaledToZero".into(),
            None => String::new(),
        },
        age.split(' ').next().unwrap_or_default().into(),
        figure(|usage| Some(format!("{:.1}", usage.requests_per_second))),
        figure(|usage| usage.p95_ms.map(|_| format!("{:.1}%", usage.error_percent))),
        figure(|usage| usage.p95_ms.map(|time| format!("{time}ms"))),
        figure(|usage| Some(usage.queued.to_string())),
        figure(|usage| (usage.memory_bytes > 0).then(|| ByteSize(usage.memory_bytes).to_string().replace(' ', ""))),
        revision.pids.iter().flatten().map(i32::to_string).collect::<Vec<_>>().join(","),
        revision.folder.clone().unwrap_or_default(),
        revision.command.iter().flatten().map(quoted).collect::<Vec<_>>().join(" "),
    ];
    cells.map(|cell| if cell.is_empty() { "-".into() } else { cell })
}

fn render(status: &Status) -> String {
    let mut lines = Vec::new();
    if let Some(FailedSave { revision, reason, message }) = &status.failed_save {
        let revision = revision.as_ref().map(|name| format!("revision {name}, ")).unwrap_or_default();
        lines.push(format!("The last save failed ({revision}{reason}), so older code is serving."));
        lines.push(for_terminal(status, message));
        lines.push(String::new());
    }
    for Condition { name, status, reason, last_transition_time, .. } in &status.conditions {
        lines.push(format!("{name:<17} {:<8} since {last_transition_time}  {reason}", format!("{status:?}")));
    }
    lines.extend(status.url.iter().map(|url| format!("{:<17} {url}", "URL")));
    lines.push(format!("{:<17} {}", "Restarts", status.restart_count));
    lines.extend(
        status.last_exit.iter().map(|exit| format!("{:<17} code {} at {}", "Last exit", exit.code, exit.finished_at)),
    );
    if let Some(Requests { buffering, queued, in_flight, refused, last_refusal }) = &status.requests {
        lines.push(format!("{:<17} {in_flight} in flight, {queued} queued, {buffering} buffering", "Requests"));
        if let Some(LastRefusal { time, cause }) = last_refusal {
            lines.push(format!("{:<17} {refused}, the last at {time}, since {cause}", "Refused"));
        }
    }
    lines.extend(status.state_error.iter().map(|error| format!("{:<17} {error}", "State")));
    lines.extend(explanation(status, &status.conditions));
    lines.extend((!status.output.is_empty()).then(|| format!("\nRecent output:\n{}", status.output)));

    if let Some(newest) = status.revisions.last().filter(|it| status.revisions.len() > 1 || it.pids.is_some()) {
        let titles = [
            "REVISION", "TRAFFIC", "READY", "REASON", "AGE", "REQ/S", "5XX", "P95", "QUEUE", "MEMORY", "PIDS",
            "FOLDER", "COMMAND",
        ];
        lines.push(format!("\n{}", table(titles, status.revisions.iter().map(revision_row))));
        for Revision { name, url, guard_seconds, .. } in &status.revisions {
            lines.extend(url.iter().map(|url| format!("Revision {name} is at {url}")));
            lines.extend(
                guard_seconds.map(|seconds| format!("The guard is watching revision {name} for {seconds}s more")),
            );
        }
        let is_passed_over = newest.percent == 0 && status.revisions.iter().any(|revision| revision.percent > 0);
        let is_untold = is_passed_over && status.failed_save.is_none();
        if let Some(explanation) = explanation(status, &newest.conditions).filter(|_| is_untold) {
            lines.push(format!("\nRevision {}:{explanation}", newest.name));
        }
    }
    lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn trouble(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| condition.status != health::Status::True)
}

fn explanation(status: &Status, conditions: &[Condition]) -> Option<String> {
    trouble(conditions).map(|condition| format!("\n{}", for_terminal(status, &condition.message)))
}

fn for_terminal(status: &Status, message: &str) -> String {
    // Inside a pod the message is a container's raw output, which must not steer the terminal.
    let message = anstream::adapter::strip_str(message).to_string();
    // Only a sidecar has no URL, and only there is the app a container of its own.
    match message.strip_prefix(health::CONTAINER_FAILED).filter(|_| status.url.is_some()) {
        Some(cause) => format!("The app failed with: {cause}"),
        None => message,
    }
}
