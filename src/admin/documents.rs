//! The JSON of the admin port, which the command line reads back.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::access::Viewer;
use crate::{
    health::{self, Conditions, Reason, Verdict},
    revision::{RevisionView, Snapshot},
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub conditions: Vec<Condition>,
    pub restart_count: u32,
    pub last_exit: Option<LastExit>,
    pub revisions: Vec<Revision>,
    /// What an app that runs, but is not ready, has printed lately. A reloader shows its errors nowhere else.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub output: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub name: String,
    pub status: health::Status,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    pub last_transition_time: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastExit {
    pub code: i32,
    pub signal: Option<i32>,
    pub oom_killed: bool,
    pub finished_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub name: String,
    pub percent: u8,
    pub ready_replicas: usize,
    pub conditions: Vec<Condition>,
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn conditions(conditions: &Conditions, viewer: Viewer) -> Vec<Condition> {
    let convert = |(name, condition): (&str, &health::Condition)| {
        let Verdict { status, reason, message } = &condition.verdict;
        Condition {
            name: name.into(),
            status: *status,
            reason: reason.map(|reason| reason.to_string()).unwrap_or_default(),
            message: if viewer == Viewer::Local { message.full() } else { message.public() }.into(),
            last_transition_time: timestamp(condition.last_transition),
        }
    };
    conditions.named().map(convert).into()
}

impl Status {
    pub fn new(snapshot: &Snapshot, viewer: Viewer) -> Self {
        let revision = |view: &RevisionView| Revision {
            name: view.name.clone(),
            percent: if view.is_routed { 100 } else { 0 },
            ready_replicas: view.ready_replicas,
            conditions: conditions(&view.conditions, viewer),
        };
        Self {
            conditions: conditions(&snapshot.current.conditions, viewer),
            restart_count: snapshot.current.restarts,
            last_exit: snapshot.current.last_exit.as_ref().map(|exit| LastExit {
                code: exit.code,
                signal: exit.signal,
                oom_killed: exit.oom_killed,
                finished_at: timestamp(exit.finished_at),
                container: exit.container.clone(),
            }),
            revisions: snapshot.revisions.iter().map(revision).collect(),
            output: match snapshot.current.conditions.ready.verdict.reason {
                Some(Reason::Deploying | Reason::ProbeFailed) if viewer == Viewer::Local => snapshot.output(),
                _ => String::new(),
            },
        }
    }

    pub fn is_ready(&self) -> bool {
        self.conditions.iter().any(|condition| condition.name == "Ready" && condition.status == health::Status::True)
    }
}

/// How a deploy or a rollback ended.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub revision: String,
    pub routed: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The message without the app's output.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub summary: String,
}

impl Outcome {
    /// There is no verdict when anteroom stopped first.
    pub fn new(revision: String, verdict: Option<Verdict>) -> Self {
        let Verdict { reason, message, .. } =
            verdict.unwrap_or_else(|| Verdict::fails(Reason::Draining, "anteroom is shutting down"));
        let (routed, reason) = (reason.is_none(), reason.map(|reason| reason.to_string()).unwrap_or_default());
        Self { revision, routed, reason, message: message.full().into(), summary: message.summary().into() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeployEvent {
    Started { revision: String, displaces: bool },
    Output(String),
    Outcome(Outcome),
}
