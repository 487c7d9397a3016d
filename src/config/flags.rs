//! The command line. `with_variables` makes every flag an `ANTEROOM_*` variable too.

use std::{
    ffi::OsStr,
    ffi::OsString,
    num::{NonZeroU16, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use clap::{Args, Command, ValueEnum, builder::RangedU64ValueParser};
use tracing::level_filters::LevelFilter;

use crate::{
    net::{AppAddress, ListenAddress},
    pod,
    probe::{Handler, ProbeHeader},
    proxy::{BufferMode, BypassPath, OnDisconnect, StreamPrefix, TrustedProxy},
    revision::{Percent, Strategy},
    supervisor::Restart,
    upstream::Protocol,
};

#[derive(Args)]
pub struct RunFlags {
    /// Proxy to an app that something else runs: 3000, host:3000 or http://host:3000
    #[arg(long, value_name = "ADDR")]
    pub upstream: Option<AppAddress>,
    /// Where to serve [default: 127.0.0.1:8012]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<ListenAddress>,
    /// Where to serve status, metrics and commands. Never publish it [default: 127.0.0.1:8022]
    #[arg(long, value_name = "ADDR")]
    pub admin: Option<ListenAddress>,
    /// The app's own fixed port [default: hand it $PORT, else find the port that it opens]
    #[arg(long)]
    pub port: Option<NonZeroU16>,
    /// Put the app's output in error responses, for everyone who can reach the serving port
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub show_output: bool,
    /// Once the app is ready, run this shell command with $ANTEROOM_URL set, then stop and exit with its code
    #[arg(long, value_name = "SCRIPT")]
    pub then: Option<OsString>,
    /// Serve HTTPS with this PEM certificate chain. A renewed file is picked up within 5 s
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// A proxy whose forwarding headers are believed: an address, a range such as 10.0.0.0/8, or none. May be repeated
    /// [default: loopback; none with --tls-cert]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub trusted_proxy: Vec<TrustedProxy>,
    /// Write a line for each request to standard output, as text or json [default: off; with no FORMAT, as --log-format]
    #[arg(long, value_name = "FORMAT", value_enum, ignore_case = true, hide_possible_values = true)]
    #[arg(num_args = 0..=1, default_missing_value = "auto")]
    pub access_log: Option<AccessLogFormat>,
    #[command(flatten)]
    pub launch: Launch,
    #[command(flatten)]
    pub probing: Probing,
    /// Restart the app when this fails three times in a row, checked each second once it is ready. Written as --probe is
    #[arg(long, value_name = "PROBE", help_heading = "Probes")]
    pub liveness_probe: Option<Handler>,
    #[command(flatten)]
    pub tuning: Tuning,
    #[command(flatten)]
    pub supervision: Supervision,
}

#[derive(Args, Default, PartialEq)]
pub struct Launch {
    /// The app to start
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    pub command: Vec<OsString>,
    /// The folder to start it in. A symlink is followed anew at each deploy
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// A variable for the app; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    pub env: Vec<String>,
    /// A file of NAME=VALUE lines. --env wins over it
    #[arg(long, value_name = "FILE")]
    pub env_file: Option<PathBuf>,
}

/// The aliases are for `ANTEROOM_ACCESS_LOG`.
#[derive(Clone, Copy, ValueEnum)]
pub enum AccessLogFormat {
    #[value(aliases = ["true", "1", "on", "yes"])]
    Auto,
    Text,
    Json,
    #[value(aliases = ["false", "0", "no"])]
    Off,
}

#[derive(Args)]
#[command(next_help_heading = "Supervision")]
pub struct Supervision {
    /// Whether to start the app again after it exits
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub restart: Restart,
    /// The fewest processes of the app. With 0 it is stopped when idle, and the next request starts it
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(0..=1000), default_value_t = 1)]
    pub min_scale: usize,
    /// The most processes. One is added when requests wait for a --concurrency slot [default: --min-scale, at least 1]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1000))]
    pub max_scale: Option<usize>,
    /// How long a process must have been spare before it is stopped
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "5m")]
    pub scale_down_delay: Duration,
    /// How long a replaced revision stays ready to take the traffic back
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10s")]
    pub keep_warm: Duration,
    /// How long a start may take before it counts as failed
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10m")]
    pub progress_deadline: Duration,
    /// How a new revision replaces the old one
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub strategy: Strategy,
    /// How long a revision that gains traffic is judged by its answers; 0 is off [default: 1m; off with --watch]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub guard: Option<Duration>,
    /// The share of 5xx above which the guard takes the traffic back
    #[arg(long, value_name = "PERCENT", default_value = "50%")]
    pub max_errors: Percent,
    /// Keep each browser on one revision and one replica, with a cookie
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub sticky: bool,
    /// A folder in which the revisions and their shares outlast a restart [default: systemd's $STATE_DIRECTORY]
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// Forget what the state folder holds, and start from this command line
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub fresh: bool,
    /// Deploy when a file below PATH changes; may be repeated
    #[arg(long, value_name = "PATH")]
    pub watch: Vec<PathBuf>,
    /// Look for changes twice a second, where --watch gets no file events: Docker Desktop, WSL, NFS
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub poll: bool,
    /// Reload open pages when a new revision has the traffic, by adding a script to them
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    pub live_reload: bool,
    /// Where to write why the app failed under --restart never, if that file exists
    #[arg(long, value_name = "FILE", default_value = "/dev/termination-log")]
    pub termination_log: PathBuf,
}

#[derive(Args)]
pub struct SidecarFlags {
    /// An IP address for all of Knative's ports, a serving port, or both [default: every interface; QUEUE_SERVING_PORT]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<ListenAddress>,
    /// Where to serve status and metrics [default: 127.0.0.1:8023]
    #[arg(long, value_name = "ADDR")]
    pub admin: Option<ListenAddress>,
    /// The app's port [default: USER_PORT]
    #[arg(long)]
    pub port: Option<NonZeroU16>,
    /// Where Knative mounts the pod's annotations
    #[arg(long, value_name = "FILE", default_value = "/etc/podinfo/annotations")]
    pub annotations_file: PathBuf,
    /// Where Knative mounts tls.crt and tls.key
    #[arg(long, value_name = "DIR", default_value = "/var/lib/knative/certs")]
    pub tls_dir: PathBuf,
    /// Where Kubernetes mounts the service account's token and ca.crt
    #[arg(long, value_name = "DIR", default_value = "/var/run/secrets/kubernetes.io/serviceaccount")]
    pub service_account_dir: PathBuf,
    #[command(flatten)]
    pub probing: Probing,
    #[command(flatten)]
    pub tuning: SidecarTuning,
}

/// All that a pod annotation may set.
#[derive(Args)]
pub struct SidecarTuning {
    #[command(flatten)]
    pub shared: Tuning,
    /// When to watch the Pod for the reasons of exits [default: auto]
    #[arg(long, value_enum, ignore_case = true)]
    pub pod_watch: Option<pod::Mode>,
}

#[derive(Args)]
#[command(next_help_heading = "Probes")]
pub struct Probing {
    /// How to tell that the app is ready: accept, tcp, http:/path, https:/path or grpc[:service]
    #[arg(long)]
    pub probe: Option<Handler>,
    /// A header for HTTP probes, such as 'Host: shop.example'; may be repeated
    #[arg(long, value_name = "NAME: VALUE")]
    pub probe_header: Vec<ProbeHeader>,
    /// Probes as a Kubernetes manifest has them, in YAML or JSON
    #[arg(long, value_name = "FILE")]
    pub probe_file: Option<PathBuf>,
}

// The defaults that differ between the modes are added to the help in `cli/help.rs`.
#[derive(Args)]
#[command(next_help_heading = "Tuning")]
pub struct Tuning {
    /// How long the app must keep passing its probe before it first counts as ready [default: 0]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub settle: Option<Duration>,
    /// Requests that each replica sees at once; 0 is unlimited
    #[arg(long, value_name = "N")]
    pub concurrency: Option<usize>,
    /// A path, such as /healthz, whose requests skip the concurrency limit and wake no app; may be repeated
    #[arg(long, value_name = "PATH")]
    pub bypass: Vec<BypassPath>,
    /// Requests that may wait for a slot [default: 10 x concurrency]
    #[arg(long, value_name = "N")]
    pub queue_depth: Option<usize>,
    /// How long requests wait for readiness
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub hold_timeout: Option<Duration>,
    /// Requests that may wait for readiness
    #[arg(long, value_name = "N")]
    pub hold_limit: Option<usize>,
    /// Limit on a whole request; 0 is off
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Limit on the wait for a response to begin
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub response_start_timeout: Option<Duration>,
    /// Limit on a silence in a response or a tunnel
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub idle_timeout: Option<Duration>,
    /// Limit on sending a request head, from its first byte [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub head_timeout: Option<Duration>,
    /// Limit on a client that owes bytes, or has bytes waiting, and moves none; 0 is off [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub stall_timeout: Option<Duration>,
    /// Which bodies are buffered, so that a slow client holds no slot
    #[arg(long, value_name = "MODE", value_enum, ignore_case = true)]
    pub buffer: Option<BufferMode>,
    /// The start of the paths, such as /chat/, whose bodies are never buffered; may be repeated
    #[arg(long, value_name = "PREFIX", value_delimiter = ',')]
    pub stream: Vec<StreamPrefix>,
    /// Space in $TMPDIR for all buffered bodies; 0 is none, and off no limit [default: 1Gi]
    #[arg(long, value_name = "SIZE", value_parser = size_or_no_limit)]
    pub buffer_limit: Option<u64>,
    /// The largest request body, such as 10Mi. A larger one gets 413 [default: off]
    #[arg(long, value_name = "SIZE", value_parser = size_or_no_limit)]
    pub max_body: Option<u64>,
    /// What becomes of a request whose client leaves [default: cancel]
    #[arg(long, value_enum, ignore_case = true)]
    pub on_disconnect: Option<OnDisconnect>,
    /// The protocol towards the app [default: auto]
    #[arg(long, value_enum, ignore_case = true)]
    pub upstream_protocol: Option<Protocol>,
    /// Memory for all requests' buffers, such as 64Mi [default: half of the memory limit, or 1Gi]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory_budget: Option<usize>,
    /// How long no request must arrive before a shutdown goes ahead
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub drain_quiet_period: Option<Duration>,
    /// How long a shutdown or a deploy waits for requests that still make progress; 0 is no wait, and off no limit
    #[arg(long, value_name = "TIME", value_parser = duration_or_no_limit)]
    pub drain_timeout: Option<Duration>,
    /// How long they wait for a stalled client or a silent stream, and in run from SIGTERM to SIGKILL [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub stop_timeout: Option<Duration>,
    /// Worker threads, or auto for up to 4; never more than the CPU limit [default: 1]
    #[arg(long, value_name = "N", value_parser = threads)]
    pub threads: Option<Threads>,
    /// The format of anteroom's own log
    #[arg(long, value_enum, ignore_case = true)]
    pub log_format: Option<LogFormat>,
    /// The least that is logged
    #[arg(long, value_enum, ignore_case = true)]
    pub log_level: Option<LogLevel>,
}

#[derive(Clone, Copy)]
pub enum Threads {
    Auto,
    Count(NonZeroUsize),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
}

impl From<LogLevel> for LevelFilter {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Debug => Self::DEBUG,
            LogLevel::Info => Self::INFO,
            LogLevel::Warn => Self::WARN,
            LogLevel::Error => Self::ERROR,
        }
    }
}

fn threads(text: &str) -> Result<Threads, &'static str> {
    match text.trim() {
        "auto" => Ok(Threads::Auto),
        count => count.parse().map(Threads::Count).map_err(|_| "expected auto or a number from 1 up"),
    }
}

/// Adding anything longer to a point in time could overflow.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// For a wait, where 0 means not to wait at all.
fn duration_or_no_limit(text: &str) -> Result<Duration, &'static str> {
    if text.trim() == "off" { Ok(LONGEST) } else { duration(text) }
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    match humantime::parse_duration(text.trim()) {
        _ if text.trim() == "off" => Ok(Duration::ZERO),
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err("it is longer than a year"),
        Err(_) => Err("expected a number with a unit, such as 250ms, 30s or 5m"),
    }
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().map(|ByteSize(bytes)| bytes).map_err(|_| "expected a number with a unit, such as 64Mi or 1Gi")
}

fn size_or_no_limit(text: &str) -> Result<u64, &'static str> {
    if text.trim().eq_ignore_ascii_case("off") { Ok(u64::MAX) } else { bytes(text) }
}

fn size(text: &str) -> Result<usize, &'static str> {
    let size = usize::try_from(bytes(text)?).unwrap_or(usize::MAX);
    if size < 1_000_000 { Err("it must be at least 1Mi; is the unit missing?") } else { Ok(size) }
}

pub fn variable_for(flag: &str) -> String {
    format!("ANTEROOM_{}", flag.replace('-', "_").to_ascii_uppercase())
}

/// Kubernetes gives every pod such a variable for each Service: `ANTEROOM_PORT=tcp://10.0.0.1:80` for one named anteroom.
fn is_service_link(name: &str, value: &OsStr) -> bool {
    let schemes = ["tcp://", "udp://", "sctp://"];
    name.ends_with("_PORT") && schemes.iter().any(|scheme| value.as_encoded_bytes().starts_with(scheme.as_bytes()))
}

/// An empty variable counts as not set, as it does in a manifest or an env file.
pub fn with_variables(command: Command) -> Command {
    command.mut_subcommands(|subcommand| {
        subcommand.mut_args(|argument| match argument.get_long().map(variable_for) {
            Some(name)
                if std::env::var_os(&name).is_none_or(|value| !value.is_empty() && !is_service_link(&name, &value)) =>
            {
                argument.env(name).hide_env(true)
            }
            _ => argument,
        })
    })
}

/// clap's error as one line, without its usage text.
pub fn one_line(error: &clap::Error) -> String {
    let rendered = error.render().to_string();
    let lines =
        rendered.lines().map(str::trim).take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"));
    lines.collect::<Vec<_>>().join(" ").trim_start_matches("error: ").replace(" tip: ", "; ")
}
