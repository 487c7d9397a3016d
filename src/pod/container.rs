//! A container's status as kubelet reports it, and what it means.
//!
//! The controller compiles this file too, through a link, so that neither crate depends on the other. It may therefore use
//! nothing else of this crate.

use std::{fmt, time::SystemTime};

use serde::{Deserialize, Deserializer};

/// Go writes `null` for an empty list or map.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    #[serde(deserialize_with = "or_empty")]
    pub state: State,
    #[serde(deserialize_with = "or_empty")]
    pub last_state: State,
    pub restart_count: u32,
    #[allow(dead_code, reason = "only the controller reads it")]
    pub ready: bool,
    /// Whether it has passed its startup probe.
    #[allow(dead_code, reason = "only the controller reads it")]
    pub started: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub running: Option<serde::de::IgnoredAny>,
    pub waiting: Option<Waiting>,
    pub terminated: Option<Terminated>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Waiting {
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub reason: String,
    /// The termination message, which may be the end of the container's output.
    pub message: String,
    pub started_at: Option<String>,
    pub finished_at: Option<String>,
    #[serde(rename = "containerID")]
    pub container_id: String,
}

/// How a run of a container ended. It displays as a condition's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(i32),
    OomKilled,
    /// The runtime gives an exit code, usually 128, though nothing ran.
    NeverStarted(i32),
    /// kubelet has lost track of the container, as after a reboot. Its exit code 137 is made up.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitCause {
    /// Nothing is wrong.
    Starting,
    /// The pause after an exit, which `lastState` describes.
    BackOff,
    /// Something that may pass, such as an image that cannot be pulled yet.
    PassingError,
    PermanentError,
}

impl ContainerStatus {
    /// The runs that the status still shows as ended, oldest first.
    pub fn ended_runs(&self) -> impl DoubleEndedIterator<Item = &Terminated> {
        self.last_state.terminated.iter().chain(&self.state.terminated)
    }
}

impl Terminated {
    pub fn ending(&self) -> Ending {
        match self.reason.as_str() {
            "OOMKilled" => Ending::OomKilled,
            "StartError" | "ContainerCannotRun" => Ending::NeverStarted(self.exit_code),
            "ContainerStatusUnknown" => Ending::Lost,
            _ => Ending::Exited(self.exit_code),
        }
    }

    /// The same for as long as the run shows, in `state` and later in `lastState`.
    pub fn id(&self) -> String {
        format!("{} {:?}", self.container_id, self.finished_at)
    }

    pub fn finished(&self) -> Option<SystemTime> {
        parse_time(self.finished_at.as_deref())
    }
}

impl Waiting {
    pub fn cause(&self) -> WaitCause {
        match self.reason.as_str() {
            "" | "ContainerCreating" | "PodInitializing" => WaitCause::Starting,
            "CrashLoopBackOff" => WaitCause::BackOff,
            "InvalidImageName" | "ErrImageNeverPull" | "RunContainerError" => WaitCause::PermanentError,
            _ => WaitCause::PassingError,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) | Self::NeverStarted(code) => write!(f, "ExitCode{code}"),
            Self::OomKilled => f.write_str("OOMKilled"),
            Self::Lost => f.write_str("ContainerStatusUnknown"),
        }
    }
}

pub fn parse_time(text: Option<&str>) -> Option<SystemTime> {
    humantime::parse_rfc3339_weak(text?).ok()
}
