//! The settings of `anteroom run`.

use std::{ffi::OsString, net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use rustix::process::{getpid, getppid};
use tracing::level_filters::LevelFilter;

use super::{
    ADMIN_PORT, DRAIN_TIMEOUT, Defaults, HOLD_TIMEOUT, Traffic,
    flags::{AccessLogFormat, Launch, RunFlags, Supervision},
    launch::working_folder,
};
use crate::{
    message::HeaderCase,
    net::{Dialer, ListenAddress, tls},
    probe::{self, Handler, Probes, ServingPort},
    process::{Spec, SpecChanges},
    proxy::{BufferMode, Timeouts, TrustedProxies, access_log},
    revision::{GuardSettings, RevisionSettings, Scale, StateSettings, Strategy},
    supervisor::SupervisorSettings,
    telemetry::{Sink, logs},
    upstream::{HoldClock, Protocol},
    watch::{Detection, WatchSettings},
};

const SERVING_PORT: u16 = 8012;
const GUARD: Duration = Duration::from_secs(60);
/// The developer is waiting, and a request that takes longer may well stand at a breakpoint.
const DISPLACE_AFTER_SAVE: Duration = Duration::from_secs(1);

pub struct Run {
    pub listen: Port,
    pub admin: Port,
    /// The app's as it was named, or else the current one.
    pub folder: Option<PathBuf>,
    pub tls: Option<tls::Identity>,
    pub traffic: Traffic,
    pub app: App,
    pub show_output: ShowOutput,
    pub is_sticky: bool,
    pub has_live_reload: bool,
    pub access_log: Option<access_log::Format>,
    pub trusted_proxies: TrustedProxies,
    /// A shell command to run once the app is ready, after which anteroom exits.
    pub then: Option<OsString>,
    pub progress_deadline: Duration,
    pub logs: logs::LogSettings,
    /// To log once the log runs.
    pub warnings: Vec<String>,
    pub threads: NonZeroUsize,
}

#[derive(Clone, Copy)]
pub enum Port {
    Chosen(SocketAddr),
    /// A default port gives way to another anteroom.
    Default(SocketAddr),
}

impl Port {
    fn new(given: Option<ListenAddress>, default: u16) -> Self {
        let given = given.unwrap_or_default();
        if given.port.is_some() {
            Self::Chosen(given.or_loopback(default))
        } else {
            Self::Default(given.or_loopback(default))
        }
    }
}

#[derive(Clone, Copy)]
pub enum ShowOutput {
    OnThisMachine,
    ToEveryone,
}

pub enum App {
    External { dialer: Dialer, probing: probe::ProbeSettings },
    Command(Box<Supervised>),
}

pub struct Supervised {
    /// An error only with a state folder, which may hold something else to run.
    pub launch: anyhow::Result<SpecChanges>,
    pub state: Option<StateSettings>,
    pub revisions: RevisionSettings,
    pub supervisors: SupervisorSettings,
    pub watch: Option<WatchSettings>,
    pub termination_log: PathBuf,
}

impl Run {
    pub fn new(mut flags: RunFlags) -> anyhow::Result<Self> {
        let tuning = &flags.tuning;
        let mut warnings = Vec::new();
        let mut traffic = tuning.traffic(&Defaults {
            concurrency: 0,
            hold_timeout: HOLD_TIMEOUT,
            hold_clock: HoldClock::PerRequest,
            hold_limit: |_, _| 10_000,
            timeouts: Timeouts::default(),
            buffer: BufferMode::All,
            drain_quiet_period: Duration::ZERO,
            drain_timeout: DRAIN_TIMEOUT,
            header_case: HeaderCase::AsReceived,
        });
        let tls = match (flags.tls_cert.take(), flags.tls_key.take()) {
            (Some(certificate), Some(key)) => Some(tls::Identity { certificate, key }),
            (None, None) => None,
            _ => bail!("--tls-cert and --tls-key go together; give both"),
        };
        if traffic.upstream.protocol == Protocol::Auto {
            traffic.upstream.protocol = if tls.is_some() { Protocol::H2cForGrpc } else { Protocol::H2cIfSpoken };
        }
        let logs = tuning.logs(logs::LogSettings {
            level: LevelFilter::INFO,
            format: logs::Format::Text,
            sink: Sink::stderr(),
        });
        let access_log = match (flags.access_log, &logs.format) {
            (None | Some(AccessLogFormat::Off), _) => None,
            (Some(AccessLogFormat::Text), _) | (Some(AccessLogFormat::Auto), logs::Format::Text) => {
                Some(access_log::Format::Text)
            }
            (Some(AccessLogFormat::Json | AccessLogFormat::Auto), _) => Some(access_log::Format::Json),
        };
        // Where anteroom ends TLS, whatever stands in front can only pass bytes on, and with them a client's claims.
        let trusted_proxies = if flags.trusted_proxy.is_empty() && tls.is_none() {
            TrustedProxies::loopback()
        } else {
            flags.trusted_proxy.iter().copied().collect()
        };
        Ok(Self {
            trusted_proxies,
            listen: Port::new(flags.listen, SERVING_PORT),
            admin: Port::new(flags.admin, ADMIN_PORT),
            folder: std::path::absolute(flags.launch.dir.as_deref().unwrap_or(".".as_ref())).ok(),
            tls,
            logs,
            access_log,
            threads: tuning.threads(),
            show_output: if flags.show_output { ShowOutput::ToEveryone } else { ShowOutput::OnThisMachine },
            then: flags.then.clone(),
            is_sticky: flags.supervision.sticky,
            has_live_reload: flags.supervision.live_reload,
            progress_deadline: flags.supervision.progress_deadline,
            app: App::new(flags, &traffic, &mut warnings)?,
            warnings,
            traffic,
        })
    }
}

impl App {
    fn new(flags: RunFlags, traffic: &Traffic, warnings: &mut Vec<String>) -> anyhow::Result<Self> {
        let state = state(&flags);
        let RunFlags { launch, upstream, port, probing, liveness_probe, tuning, supervision, .. } = flags;
        let port = port.map(u16::from);
        let scale = scale(&supervision, traffic)?;
        let Probes { mut readiness, mut liveness, mut startup } = probing.probes()?;
        if let Some(handler) = liveness_probe {
            let earlier = liveness.replace(handler.into());
            ensure!(earlier.is_none(), "--liveness-probe cannot go with a --probe-file that has a livenessProbe too");
        }
        let restarting = liveness.iter_mut().chain(&mut startup).map(|probe| &mut probe.handler);
        probing.set_headers(readiness.iter_mut().map(|probe| &mut probe.handler).chain(restarting))?;
        ensure!(!supervision.poll || !supervision.watch.is_empty(), "--poll needs --watch, such as --watch .");
        let probing = |default: Handler, serving_port| probe::ProbeSettings {
            probes: vec![readiness.unwrap_or(default.into())],
            settle: tuning.settle.unwrap_or_default(),
            serving_port,
        };
        match (launch.command.is_empty(), upstream) {
            (true, None) => bail!("nothing to proxy to: give a command after --, or --upstream ADDR"),
            (false, Some(_)) => {
                bail!("give either a command or --upstream, not both; for a command's fixed port use --port")
            }
            (true, Some(upstream)) => {
                let misplaced = [
                    ("--watch", !supervision.watch.is_empty()),
                    ("--live-reload", supervision.live_reload),
                    ("--min-scale", scale.min != 1),
                    ("--max-scale", scale.max.get() != 1),
                    ("--port", port.is_some()),
                    ("a liveness or startup probe", liveness.is_some() || startup.is_some()),
                    ("--dir, --env or --env-file", launch != Launch::default()),
                    ("--state", supervision.state.is_some()),
                    ("--sticky", supervision.sticky),
                ];
                if let Some((flag, _)) = misplaced.into_iter().find(|(_, is_given)| *is_given) {
                    bail!("{flag} needs a command to start, and cannot go with --upstream");
                }
                let dialer = Dialer::resolving(upstream).context("--upstream")?;
                Ok(Self::External { dialer, probing: probing(Handler::Accept, ServingPort::App) })
            }
            (false, None) => {
                ensure!(
                    port.is_none() || scale.max.get() == 1,
                    "{} above 1 cannot go with --port: two processes cannot share one port",
                    scale.flag_above_one()
                );
                ensure!(
                    port.is_none() || supervision.strategy != Strategy::Overlap,
                    "--strategy overlap cannot go with --port: two revisions cannot share one port"
                );
                let mut launch = first_launch(launch, warnings);
                if state.is_none() {
                    let changes = launch?;
                    Spec::default().with(changes.clone(), &mut Vec::new())?;
                    launch = Ok(changes);
                }
                let serving_port = if port.is_some() { ServingPort::App } else { ServingPort::AppsChoice };
                let displace_timeout = if supervision.watch.is_empty() {
                    // The new revision needs the other half to start in.
                    (traffic.limits.hold_timeout / 2).max(traffic.stop_timeout)
                } else {
                    tuning.stop_timeout.unwrap_or(DISPLACE_AFTER_SAVE)
                };
                let supervisors = SupervisorSettings {
                    probing: probing(Handler::AcceptOnce, serving_port),
                    liveness,
                    startup,
                    port,
                    restart: supervision.restart,
                    stop_timeout: traffic.stop_timeout,
                    progress_deadline: supervision.progress_deadline,
                    scales_out: !scale.is_fixed() && scale.max.get() > 1,
                };
                let Supervision { keep_warm, strategy, max_errors, .. } = supervision;
                // After a save, the developer wants to see the errors of the new code.
                let period =
                    supervision.guard.unwrap_or(if supervision.watch.is_empty() { GUARD } else { Duration::ZERO });
                let revisions = RevisionSettings {
                    displace_timeout,
                    drain_timeout: traffic.drain_timeout,
                    upstream: traffic.upstream,
                    scale,
                    keep_warm,
                    strategy,
                    guard: GuardSettings { period, max_errors },
                };
                let Supervision { watch: paths, poll, live_reload, termination_log, .. } = supervision;
                let env_file = launch.as_ref().ok().and_then(|changes| changes.env_file.as_ref());
                let watch = (!paths.is_empty()).then(|| WatchSettings {
                    paths,
                    env_file: env_file.filter(|file| !file.is_stream).map(|file| file.path.clone().into()),
                    detection: if poll { Detection::Polling } else { Detection::Events },
                    hold_timeout: traffic.limits.hold_timeout,
                    has_live_reload: live_reload,
                });
                Ok(Self::Command(Box::new(Supervised {
                    launch,
                    state,
                    revisions,
                    supervisors,
                    watch,
                    termination_log,
                })))
            }
        }
    }
}

fn first_launch(launch: Launch, warnings: &mut Vec<String>) -> anyhow::Result<SpecChanges> {
    let (mut changes, found) = launch.changes()?;
    warnings.extend(found);
    if changes.folder.is_none() {
        changes.folder = Some(working_folder()?.into());
    }
    Ok(changes)
}

/// Everything below a unit inherits its `$STATE_DIRECTORY`, such as a CI runner's jobs. So it counts only for a service.
fn state(RunFlags { supervision, then, .. }: &RunFlags) -> Option<StateSettings> {
    let is_service = then.is_none() && supervision.watch.is_empty() && is_units_own_process() != Some(false);
    let of_unit = std::env::var_os("STATE_DIRECTORY").filter(|folders| is_service && !folders.is_empty());
    let folder = supervision.state.clone().or_else(|| std::env::split_paths(&of_unit?).next())?;
    Some(StateSettings { folder, is_fresh: supervision.fresh })
}

/// Whether anteroom is a systemd unit's main process, or its child, since that process may be a script. systemd says
/// which that is since version 248.
pub fn is_units_own_process() -> Option<bool> {
    let main: i32 = std::env::var("SYSTEMD_EXEC_PID").ok()?.parse().ok()?;
    Some([Some(getpid()), getppid()].into_iter().flatten().any(|pid| pid.as_raw_pid() == main))
}

fn scale(flags: &Supervision, traffic: &Traffic) -> anyhow::Result<Scale> {
    let min = flags.min_scale;
    let max = flags.max_scale.unwrap_or(flags.min_scale);
    ensure!(min <= max, "--max-scale {max} is below --min-scale {min}");
    let max = NonZeroUsize::new(max).unwrap_or(NonZeroUsize::MIN);
    Ok(Scale { min, max, down_delay: flags.scale_down_delay, concurrency: traffic.limits.concurrency })
}
