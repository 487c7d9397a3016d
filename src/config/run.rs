//! The settings of `anteroom run`.

use std::{ffi::OsString, net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use tracing::level_filters::LevelFilter;

use super::{ADMIN_PORT, Defaults, Traffic, flags::RunFlags};
use crate::{
    net::Dialer,
    probe::{self, Handler},
    proxy::Timeouts,
    revision::{self, Strategy},
    telemetry::{Sink, logs},
    upstream::{self, HeaderCase, HoldClock},
};

const SERVING_PORT: u16 = 8012;

pub struct Run {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub traffic: Traffic,
    pub app: App,
    pub show_output: ShowOutput,
    pub logs: logs::Settings,
    pub threads: NonZeroUsize,
}

#[derive(Clone, Copy)]
pub enum ShowOutput {
    OnThisMachine,
    ToEveryone,
}

pub enum App {
    External {
        dialer: Dialer,
        probing: probe::Settings,
    },
    Command {
        program: OsString,
        arguments: Vec<OsString>,
        revisions: revision::Settings,
        watch: Vec<PathBuf>,
        termination_log: PathBuf,
    },
}

impl Run {
    pub fn new(flags: RunFlags) -> anyhow::Result<Self> {
        let tuning = &flags.tuning;
        let defaults = Defaults {
            concurrency: 0,
            hold_timeout: Duration::from_secs(60),
            hold_clock: HoldClock::PerRequest,
            hold_limit: |_, _| 10_000,
            timeouts: Timeouts::default(),
            drain_quiet_period: Duration::ZERO,
            header_case: HeaderCase::AsReceived,
        };
        let traffic = tuning.traffic(&defaults);
        Ok(Self {
            listen: flags.listen.unwrap_or_default().or_loopback(SERVING_PORT),
            admin: flags.admin.unwrap_or_default().or_loopback(ADMIN_PORT),
            logs: tuning.logs(logs::Settings {
                level: LevelFilter::INFO,
                format: logs::Format::Text,
                sink: Sink::stderr(),
            }),
            threads: tuning.threads(),
            show_output: if flags.show_output { ShowOutput::ToEveryone } else { ShowOutput::OnThisMachine },
            app: App::new(flags, traffic.upstream)?,
            traffic,
        })
    }
}

impl App {
    fn new(flags: RunFlags, sending: upstream::Settings) -> anyhow::Result<Self> {
        let RunFlags { command, upstream, port, probing, tuning, supervision, .. } = flags;
        let port = port.map(u16::from);
        let mut probe = probing.probe()?.unwrap_or(Handler::Accept.into());
        // A pasted probe names the port that the app has in its container, and here the app is given another.
        if port.is_none() && upstream.is_none() {
            probe.port = None;
        }
        let probing = probe::Settings {
            probes: vec![probe],
            settle: tuning.settle.unwrap_or_default(),
            serving_port: probe::ServingPort::App,
        };
        let min_scale = NonZeroUsize::new(supervision.min_scale).unwrap_or(NonZeroUsize::MIN);
        let mut command = command.into_iter();
        match (command.next(), upstream) {
            (None, None) => bail!("nothing to proxy to: give a command after --, or --upstream ADDR"),
            (Some(_), Some(_)) => {
                bail!("give either a command or --upstream, not both; for a command's fixed port use --port")
            }
            (None, Some(upstream)) => {
                let misplaced = [
                    ("--watch", !supervision.watch.is_empty()),
                    ("--min-scale", min_scale.get() > 1),
                    ("--port", port.is_some()),
                ];
                if let Some((flag, _)) = misplaced.into_iter().find(|(_, is_given)| *is_given) {
                    bail!("{flag} needs a command to start, and cannot go with --upstream");
                }
                Ok(Self::External { dialer: Dialer::resolving(upstream).context("--upstream")?, probing })
            }
            (Some(program), None) => {
                ensure!(
                    port.is_none() || min_scale.get() == 1,
                    "--min-scale above 1 cannot go with --port: two processes cannot share one port"
                );
                ensure!(
                    port.is_none() || supervision.strategy != Strategy::Overlap,
                    "--strategy overlap cannot go with --port: two revisions cannot share one port"
                );
                let revisions = revision::Settings {
                    upstream: sending,
                    probing,
                    port,
                    restart: supervision.restart,
                    stop_timeout: supervision.stop_timeout,
                    min_scale,
                    keep_warm: supervision.keep_warm,
                    progress_deadline: supervision.progress_deadline,
                    strategy: supervision.strategy,
                };
                let (watch, termination_log) = (supervision.watch, supervision.termination_log);
                Ok(Self::Command { program, arguments: command.collect(), revisions, watch, termination_log })
            }
        }
    }
}
