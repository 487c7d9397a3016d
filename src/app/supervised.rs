//! What `run` sets up around an app that it starts itself.

use std::{
    fs::OpenOptions,
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, bail, ensure};
use rustix::process::Signal;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tracing::warn;

use crate::{
    config,
    discovery::ports,
    process::{Console, Launcher, Terminal},
    proxy::AwaitEdit,
    revision::{Control, Dependencies, InitialState, PrivateListener, Reconciler, StatusStore},
    supervisor::{Audience, Ending},
    unblock,
    upstream::Router,
    watch::Watch,
};

/// kubelet reads no more of a termination log.
const TERMINATION_LOG_BYTES: usize = 4096;

/// Owns every process that anteroom starts. Dropping it kills them, which happens on every way out, a panic included.
pub struct Processes {
    pub launcher: &'static Launcher,
    pub terminal: Option<&'static Terminal>,
}

impl Processes {
    /// The app gets anteroom's terminal or standard input.
    pub fn with_keyboard() -> anyhow::Result<Self> {
        let terminal = Terminal::take().context("cannot take the terminal")?;
        Ok(Self { launcher: Launcher::start(terminal.map_or(Console::Inherited, Console::Terminal))?, terminal })
    }

    pub fn without_keyboard() -> anyhow::Result<Self> {
        Ok(Self { launcher: Launcher::start(Console::Silent)?, terminal: None })
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.launcher.kill_everything();
        if let Some(terminal) = self.terminal {
            terminal.restore();
        }
    }
}

pub struct Supervised {
    pub reconciler: Reconciler,
    pub control: Control,
    pub edits: Option<&'static dyn AwaitEdit>,
    /// As the `run` line names it.
    pub app_folder: PathBuf,
    termination_log: PathBuf,
}

impl Supervised {
    /// Whatever can fail does so before the app is started.
    pub fn start(
        settings: config::Supervised,
        processes: &Processes,
        url: String,
        (router, store): (&'static Router, &'static StatusStore),
        private_listeners: mpsc::Sender<PrivateListener>,
    ) -> anyhow::Result<Self> {
        let config::Supervised { launch, state, revisions, supervisors, watch, termination_log } = settings;
        let initial = InitialState::new(state, launch)?;
        let app_folder = initial.app_folder().into();
        if let Some(port) = supervisors.port {
            ensure!(ports::is_free(port)?, "port {port} (--port) is already in use, so the app could not listen on it");
        }
        let scale = revisions.scale;
        if scale.concurrency.is_none() && scale.max.get() > scale.min.max(1) {
            warn!("--max-scale adds no replica without --concurrency, since no request ever waits for a slot");
        }
        let watch = watch.map(|settings| Watch::new(settings, initial.state_folder(), store)).transpose()?;
        forward_signals(processes.launcher)?;
        let audience =
            if processes.terminal.is_some() && watch.is_none() { Audience::Terminal } else { Audience::Nobody };
        let dependencies =
            Dependencies { audience, url, launcher: processes.launcher, router, store, private_listeners };
        let (reconciler, control) = Reconciler::new((revisions, supervisors), initial, dependencies);
        let edits = watch.as_ref().map(Watch::edits);
        if let Some(watch) = watch {
            tokio::spawn(watch.run(control.clone()));
        }
        Ok(Self { reconciler, control, edits, app_folder, termination_log })
    }

    pub fn conclude(&self, ending: Ending) -> anyhow::Result<ExitCode> {
        match ending {
            Ending::Quit => Ok(ExitCode::SUCCESS),
            Ending::AppFailed { code, verdict } => {
                write_termination_log(&self.termination_log, verdict.message.full());
                Ok(exit_code(code))
            }
            Ending::CannotScale(flag) => {
                bail!("{flag} above 1 needs an app that listens on $PORT, and this one has a port of its own")
            }
        }
    }
}

/// Without a command there is nothing that could end anteroom.
pub async fn supervise(supervised: &mut Option<Supervised>) -> Ending {
    match supervised {
        Some(supervised) => supervised.reconciler.run().await,
        None => std::future::pending().await,
    }
}

pub fn exit_code(code: i32) -> ExitCode {
    u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// As an entrypoint, anteroom gets the signals that an operator means for the app.
fn forward_signals(launcher: &'static Launcher) -> anyhow::Result<()> {
    for forwarded in [Signal::USR1, Signal::USR2] {
        let mut received = signal(SignalKind::from_raw(forwarded.as_raw()))?;
        tokio::spawn(async move {
            while received.recv().await.is_some() {
                unblock(move || launcher.forward(forwarded)).await;
            }
        });
    }
    Ok(())
}

/// Keeps the first line, which has the cause, and as much of the end as fits. Outside a container there is no such file.
fn write_termination_log(path: &Path, message: &str) {
    let (first, rest) =
        message.split_at(message.floor_char_boundary(message.find('\n').map_or(0, |end| end + 1).min(256)));
    let rest = &rest[rest.ceil_char_boundary(rest.len().saturating_sub(TERMINATION_LOG_BYTES - first.len()))..];
    let written =
        OpenOptions::new().write(true).truncate(true).open(path).and_then(|mut file| write!(file, "{first}{rest}"));
    if let Err(error) = written
        && error.kind() != std::io::ErrorKind::NotFound
    {
        warn!("cannot write {}: {error}", path.display());
    }
}
