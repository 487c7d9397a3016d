//! The JSON of a command and of its progress.

use serde::{Deserialize, Serialize};

use super::documents::guard_seconds;
use crate::{
    health::{Reason, Verdict},
    revision::{Deployment, Percent, Refused, Release, Share, Snapshot, Until},
};

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct DeployRequest {
    pub release: Release,
    pub until: Until,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct TrafficRequest {
    pub shares: Vec<Share>,
    pub until: Until,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeployEvent {
    Started {
        revision: String,
        displaces: bool,
        folder: String,
    },
    Output(String),
    /// Why it is not ready yet.
    Waiting(String),
    Watched {
        revision: String,
        percent: Percent,
        seconds: f64,
    },
    /// What the guard says, to follow the revision's name.
    Passed {
        revision: String,
        verdict: String,
    },
    Outcome(Outcome),
}

/// How a deploy, a rollback or a change of shares ended.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Outcome {
    /// Empty when the command was refused, and so changed nothing.
    pub revision: String,
    /// Whether it did what was asked.
    pub routed: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The message without the app's output.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub summary: String,
    /// The warnings, one to a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// The revision's share, and the whole table.
    pub percent: Percent,
    pub traffic: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard_seconds: Option<f64>,
    /// There is no state folder.
    pub is_temporary: bool,
}

impl Outcome {
    pub fn new(deployment: &Deployment, verdict: &Verdict, snapshot: &Snapshot) -> Self {
        let view = snapshot.revision(deployment.id);
        let unstored = snapshot.store_error.as_ref().map(|error| format!("a restart would undo this: {error}"));
        let warnings: Vec<_> =
            deployment.warnings.iter().cloned().chain(unstored.filter(|_| verdict.reason.is_none())).collect();
        Self {
            revision: deployment.id.to_string(),
            warning: (!warnings.is_empty()).then(|| warnings.join("\n")),
            percent: snapshot.table.percent(deployment.id),
            traffic: snapshot.table.to_string(),
            url: view.and_then(|view| view.url()),
            guard_seconds: view.and_then(guard_seconds),
            is_temporary: !snapshot.has_state,
            ..Self::saying(verdict)
        }
    }

    pub fn refused(refused: &Refused) -> Self {
        Self::saying(&Verdict::fails(Reason::RevisionFailed, refused.to_string()))
    }

    fn saying(Verdict { reason, message, .. }: &Verdict) -> Self {
        Self {
            routed: reason.is_none(),
            reason: reason.map(|reason| reason.to_string()).unwrap_or_default(),
            message: message.full().into(),
            summary: message.summary().into(),
            ..Self::default()
        }
    }
}
