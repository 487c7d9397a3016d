//! What `--watch` and the flags around it ask for.

use std::{path::PathBuf, time::Duration};

pub struct WatchSettings {
    pub paths: Vec<PathBuf>,
    pub env_file: Option<PathBuf>,
    pub detection: Detection,
    /// How long a browser waits for the verdict on an edit.
    pub hold_timeout: Duration,
    pub has_live_reload: bool,
}

/// How anteroom learns that a file has been touched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detection {
    Events,
    Polling,
}
