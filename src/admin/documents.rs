//! The JSON that describes an instance, which the command line reads back.

use std::{collections::BTreeMap, ffi::OsString, net::SocketAddr, path::Path, time::SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::access::Viewer;
use crate::{
    health::{self, Conditions, Message, Reason, Verdict},
    revision::{RevisionView, Snapshot},
    telemetry::{
        answers::Recent,
        metrics::Load,
        overload::{self, Refusals},
        revisions::RevisionUsage,
    },
    upstream::RevisionId,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_save: Option<FailedSave>,
    pub conditions: Vec<Condition>,
    pub restart_count: u32,
    pub last_exit: Option<LastExit>,
    pub revisions: Vec<Revision>,
    pub requests: Option<Requests>,
    /// What an app that runs, but is not ready, has printed lately. A reloader shows its errors nowhere else.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub output: String,
    /// Where a browser reaches the app. A sidecar has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The path is no secret: only the socket's owner can use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_socket: Option<String>,
    /// systemd or a container runtime started it, so commands reach it from any folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub service: bool,
    /// Where it was started, and then the app's folders. Only for those who may see the output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub folders: Vec<String>,
    /// Why the state file is behind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_error: Option<String>,
}

/// Under `--watch`: the last save did not start, and an older revision serves.
#[derive(Clone, Serialize, Deserialize)]
pub struct FailedSave {
    /// `None` if no revision could be made of it, as with a broken env file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    pub reason: String,
    pub message: String,
}

impl FailedSave {
    fn find(snapshot: &Snapshot, viewer: Viewer) -> Option<Self> {
        let save = snapshot.failed_save()?;
        Some(Self {
            revision: save.attempt.map(|attempt| attempt.view.name.clone()),
            reason: save.verdict.reason?.to_string(),
            message: shown(&save.verdict.message, viewer),
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Requests {
    pub buffering: usize,
    pub queued: usize,
    pub in_flight: usize,
    /// By a limit, since anteroom started.
    pub refused: u64,
    pub last_refusal: Option<LastRefusal>,
}

#[derive(Serialize, Deserialize)]
pub struct LastRefusal {
    pub time: String,
    pub cause: String,
}

impl Requests {
    fn new(Load { buffering, waiting, running, .. }: Load, refusals: Refusals) -> Self {
        let last_refusal =
            refusals.last.map(|(time, limit)| LastRefusal { time: timestamp(time), cause: limit.cause().into() });
        Self { buffering, queued: waiting, in_flight: running, refused: refusals.total, last_refusal }
    }
}

/// One `anteroom run`, as its control socket describes it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub url: String,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub pid: u32,
    /// Where it was started.
    pub folder: OsString,
    /// The first revision's, with its symlinks.
    pub app_folder: Option<OsString>,
    pub is_service: bool,
    pub control_socket: Option<String>,
}

impl Instance {
    /// Where it was started, and then the first revision's folder and `current_folders`, each once.
    pub fn folders<'a>(&'a self, current_folders: &'a [OsString]) -> Vec<&'a Path> {
        let mut folders = Vec::new();
        for folder in self.app_folder.iter().chain(current_folders).map(Path::new) {
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
        folders.insert(0, Path::new(&self.folder));
        folders
    }
}

/// The current revision's folder as it was named, and as it runs. A symlink may have moved on since.
fn current_folders(snapshot: &Snapshot) -> Vec<OsString> {
    snapshot.current.spec.iter().flat_map(|spec| [(&spec.named_folder).into(), (&spec.folder).into()]).collect()
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub instance: Instance,
    /// `Ready`, or the reason why not.
    pub state: String,
    pub failed_save: Option<FailedSave>,
    pub current_folders: Vec<OsString>,
}

impl Description {
    pub fn new(instance: &Instance, snapshot: &Snapshot) -> Self {
        let state =
            snapshot.current.conditions.ready.verdict.reason.map_or("Ready".into(), |reason| reason.to_string());
        Self {
            instance: instance.clone(),
            state,
            failed_save: FailedSave::find(snapshot, Viewer::Owner),
            current_folders: current_folders(snapshot),
        }
    }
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
    pub created_at: Option<String>,
    /// The revision has no process, and the next request for it starts one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub scaled_to_zero: bool,
    /// The main process of each replica, if anteroom starts them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<Vec<i32>>,
    /// A command can hold secrets, so these two are only for those who may see the output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// Where it can be reached whatever its share, after `deploy --no-traffic`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// How much longer the guard watches it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard_seconds: Option<f64>,
    #[serde(flatten)]
    pub usage: Option<Usage>,
}

/// The first three are of the last 30 to 60 seconds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub requests_per_second: f64,
    /// The share of 5xx among its answers.
    pub error_percent: f64,
    pub p95_ms: Option<f64>,
    pub queued: usize,
    pub in_flight: usize,
    pub memory_bytes: u64,
}

impl Usage {
    fn new(&RevisionUsage { queued, in_flight, memory_bytes, ref answers, .. }: &RevisionUsage) -> Self {
        let Recent { per_second, count, p95 } = answers.recent(Instant::now());
        let round = |number: f64| (number * 100.0).round() / 100.0;
        Self {
            requests_per_second: round(per_second),
            error_percent: round(count.error_rate() * 100.0),
            p95_ms: p95.map(|time| round(time.as_secs_f64() * 1000.0)),
            queued,
            in_flight,
            memory_bytes,
        }
    }
}

pub(super) fn guard_seconds(view: &RevisionView) -> Option<f64> {
    view.guard_time_left().map(|time| time.as_secs_f64().ceil())
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn shown(message: &Message, viewer: Viewer) -> String {
    if viewer == Viewer::Owner { message.full() } else { message.public() }.into()
}

fn conditions(conditions: &Conditions, viewer: Viewer) -> Vec<Condition> {
    let convert = |(name, condition): (&str, &health::Condition)| {
        let Verdict { status, reason, message } = &condition.verdict;
        Condition {
            name: name.into(),
            status: *status,
            reason: reason.map(|reason| reason.to_string()).unwrap_or_default(),
            message: shown(message, viewer),
            last_transition_time: timestamp(condition.last_transition),
        }
    };
    conditions.named().map(convert).into()
}

impl Status {
    pub fn new(
        snapshot: &Snapshot,
        load: Load,
        usage: &BTreeMap<RevisionId, RevisionUsage>,
        instance: Option<&Instance>,
        viewer: Viewer,
    ) -> Self {
        let revision = |view: &RevisionView| {
            let spec = view.spec.as_ref().filter(|_| viewer == Viewer::Owner);
            Revision {
                name: view.name.clone(),
                percent: view.percent.get(),
                ready_replicas: view.ready_replicas,
                conditions: conditions(&view.conditions, viewer),
                created_at: Some(timestamp(view.created)),
                scaled_to_zero: view.is_at_zero,
                pids: view.spec.as_ref().map(|_| view.pids.iter().map(|pid| pid.as_raw_pid()).collect()),
                command: spec.map(|spec| spec.words()),
                folder: spec.map(|spec| spec.folder.display().to_string()),
                url: view.url(),
                guard_seconds: guard_seconds(view),
                usage: usage.get(&view.id).map(Usage::new),
            }
        };
        Self {
            failed_save: FailedSave::find(snapshot, viewer),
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
            requests: Some(Requests::new(load, overload::refusals())),
            output: match snapshot.current.conditions.ready.verdict.reason {
                Some(Reason::Deploying | Reason::ProbeFailed) if viewer == Viewer::Owner => snapshot.output(),
                _ => String::new(),
            },
            url: instance.map(|instance| instance.url.clone()),
            control_socket: instance.and_then(|instance| instance.control_socket.clone()),
            service: instance.is_some_and(|instance| instance.is_service),
            folders: match instance {
                Some(instance) if viewer == Viewer::Owner => instance
                    .folders(&current_folders(snapshot))
                    .iter()
                    .map(|folder| folder.display().to_string())
                    .collect(),
                _ => Vec::new(),
            },
            state_error: snapshot.store_error.clone().filter(|_| viewer == Viewer::Owner),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.conditions.iter().any(|condition| condition.name == "Ready" && condition.status == health::Status::True)
    }
}
