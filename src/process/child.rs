//! One start of the command, from its spawn to its exit.

use std::{
    io::PipeWriter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustix::process::{Signal, WaitStatus};
use tokio::sync::oneshot;

use super::{
    Output, Tree,
    oom::{Evidence, OtherKills},
    output::Capture,
    terminal::Pty,
};
use crate::{health::Exit, platform::Process, unblock};

pub struct Child {
    tree: Tree,
    status: Status,
    streams: Streams,
    other_kills: OtherKills,
}

enum Status {
    Running(oneshot::Receiver<WaitStatus>),
    Ended(Option<WaitStatus>),
}

/// Our ends of the child's standard streams.
#[derive(Default)]
pub(super) struct Streams {
    pub pty: Option<Arc<Pty>>,
    /// Nothing is written to it.
    pub _input: Option<PipeWriter>,
    pub captures: Vec<Capture>,
    pub output: Option<Arc<Output>>,
}

impl Child {
    pub(super) fn new(
        tree: Tree,
        status: oneshot::Receiver<WaitStatus>,
        streams: Streams,
        other_kills: OtherKills,
    ) -> Self {
        Self { tree, status: Status::Running(status), streams, other_kills }
    }

    pub fn tree(&self) -> Tree {
        self.tree.clone()
    }

    /// Resolves when the main process has ended. Cancel safe.
    pub async fn ended(&mut self) {
        if let Status::Running(status) = &mut self.status {
            let status = tokio::select! {
                biased;
                status = status => status,
                never = self.other_kills.follow(&self.tree) => match never {},
            };
            self.status = Status::Ended(status.ok());
        }
    }

    /// How the main process ended, once it has.
    pub async fn exit(&mut self) -> Exit {
        self.ended().await;
        self.catch_up();
        let status = if let Status::Ended(status) = self.status { status } else { None };
        let killed_by = status.and_then(WaitStatus::terminating_signal);
        let code = killed_by.map(Exit::code_for_signal).or(status.and_then(WaitStatus::exit_status)).unwrap_or(1);
        let signal = killed_by.or(Exit::signal_in_code(code));
        let oom_killed = signal == Some(Signal::KILL.as_raw()) && self.other_kills.are_exceeded(&self.tree);
        let tree = self.tree();
        let daemonised = code == 0 && !unblock(move || tree.processes()).await.is_empty();
        let output = self.streams.output.as_ref().map(|output| output.text()).unwrap_or_default();
        Exit { code, signal, oom_killed, daemonised, finished_at: SystemTime::now(), container: None, output }
    }

    fn catch_up(&self) {
        for capture in &self.streams.captures {
            capture.catch_up();
        }
    }

    /// Whether the exit was the developer quitting the app with its own keys.
    pub fn was_quit(&self, exit: &Exit) -> bool {
        (exit.code == 0 || exit.signal == Some(Signal::INT.as_raw()))
            && self.streams.pty.as_ref().is_some_and(|pty| pty.was_just_typed_at())
    }

    /// SIGTERM, and after `grace` SIGKILL. Resolves when every process has been reaped.
    pub async fn stop(&mut self, grace: Duration) {
        self.tree().stop(grace).await;
        self.catch_up();
    }
}

impl Evidence for Tree {
    fn kills(&self) -> Option<u64> {
        self.sessions.oom_kills()
    }

    async fn is_exiting(&self) -> bool {
        let tree = self.clone();
        unblock(move || tree.processes().iter().any(Process::is_exiting)).await
    }
}
