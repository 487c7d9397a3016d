//! Flags, variables and annotations, read once into the settings of each module.

pub mod annotations;
pub mod flags;
mod launch;
mod run;
mod sidecar;

use std::{num::NonZeroUsize, time::Duration};

use anyhow::Context;
pub use run::{App, Port, Run, ShowOutput, Supervised, is_units_own_process};
use rustix::process::{Resource, getrlimit};
pub use sidecar::Sidecar;

use self::flags::{LogFormat, Probing, Tuning};
use crate::{
    budget::Budget,
    message::HeaderCase,
    platform,
    probe::{Handler, Probe, ProbeHeader, Probes, kubernetes},
    proxy::{
        BufferMode, BufferSettings, Buffers, BypassPath, DEFAULT_STALL_TIMEOUT, DEFAULT_STOP_TIMEOUT, StallTimeouts,
        Timeouts,
    },
    server,
    spool::Disk,
    telemetry::logs,
    upstream::{self, HoldClock, Limits},
};

pub const ADMIN_PORT: u16 = 8022;
const BUFFER_LIMIT: u64 = 1 << 30;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(300);
/// In `run`. A request waits this long for the app's backlog in a sidecar too, whose own default is for an outage.
const HOLD_TIMEOUT: Duration = Duration::from_secs(60);
/// Even with no hold at all, an app may be far away or a packet lost.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// What both modes need to serve traffic.
pub struct Traffic {
    pub limits: Limits,
    pub bypass: Vec<BypassPath>,
    pub server: server::ServerSettings,
    pub upstream: upstream::UpstreamSettings,
    pub buffers: &'static Buffers,
    pub drain_quiet_period: Duration,
    pub drain_timeout: Duration,
    pub stop_timeout: Duration,
}

/// What a mode uses for each tuning flag that is not given.
struct Defaults {
    concurrency: usize,
    hold_timeout: Duration,
    hold_clock: HoldClock,
    /// From the concurrency and the queue depth.
    hold_limit: fn(usize, usize) -> usize,
    timeouts: Timeouts,
    buffer: BufferMode,
    drain_quiet_period: Duration,
    drain_timeout: Duration,
    header_case: HeaderCase,
}

impl Tuning {
    fn traffic(&self, defaults: &Defaults) -> Traffic {
        let concurrency = self.concurrency.unwrap_or(defaults.concurrency);
        let queue_depth = self.queue_depth.unwrap_or(concurrency.saturating_mul(10));
        let timeout =
            |given: Option<Duration>, default: Option<Duration>| given.or(default).filter(|timeout| !timeout.is_zero());
        let timeouts = Timeouts {
            total: timeout(self.timeout, defaults.timeouts.total),
            response_start: timeout(self.response_start_timeout, defaults.timeouts.response_start),
            idle: timeout(self.idle_timeout, defaults.timeouts.idle),
        };
        let head_timeout = timeout(self.head_timeout, None).unwrap_or(server::DEFAULT_HEAD_TIMEOUT);
        let budget = Budget::new(self.memory_budget.unwrap_or_else(default_memory_budget));
        let stop_timeout = self.stop_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT);
        Traffic {
            limits: Limits {
                concurrency: NonZeroUsize::new(concurrency),
                queue_depth,
                hold_limit: self.hold_limit.unwrap_or((defaults.hold_limit)(concurrency, queue_depth)),
                hold_timeout: self.hold_timeout.unwrap_or(defaults.hold_timeout),
                hold_clock: defaults.hold_clock,
            },
            bypass: self.bypass.clone(),
            server: server::ServerSettings {
                timeouts,
                stall_timeouts: StallTimeouts::new(
                    timeout(self.stall_timeout, Some(DEFAULT_STALL_TIMEOUT)),
                    stop_timeout,
                ),
                head_timeout,
                header_case: defaults.header_case,
                on_disconnect: self.on_disconnect.unwrap_or_default(),
                budget,
            },
            upstream: upstream::UpstreamSettings {
                protocol: self.upstream_protocol.unwrap_or_default(),
                header_case: defaults.header_case,
                connect_timeout: self.hold_timeout.unwrap_or(HOLD_TIMEOUT).max(MIN_CONNECT_TIMEOUT),
                budget,
            },
            buffers: self.buffers(defaults.buffer, budget),
            drain_quiet_period: self.drain_quiet_period.unwrap_or(defaults.drain_quiet_period),
            drain_timeout: self.drain_timeout.unwrap_or(defaults.drain_timeout),
            stop_timeout,
        }
    }

    fn buffers(&self, default: BufferMode, budget: &'static Budget) -> &'static Buffers {
        let mode = self.buffer.unwrap_or(default);
        let disk = || Disk::new(std::env::temp_dir(), self.buffer_limit.unwrap_or(BUFFER_LIMIT), budget);
        Buffers::new(BufferSettings {
            mode,
            streamed: self.stream.clone(),
            max_body: self.max_body.filter(|&max| max > 0),
            budget,
            disk: (mode == BufferMode::All).then(disk),
        })
    }

    fn logs(&self, defaults: logs::LogSettings) -> logs::LogSettings {
        let format = match (self.log_format, defaults.format) {
            (Some(LogFormat::Text), _) => logs::Format::Text,
            (Some(LogFormat::Json), logs::Format::Text) => logs::Format::Json(logs::Layout::default()),
            (_, format) => format,
        };
        logs::LogSettings { level: self.log_level.map_or(defaults.level, Into::into), format, sink: defaults.sink }
    }

    /// One thread serves tens of thousands of requests a second, at the least cost for each.
    fn threads(&self) -> NonZeroUsize {
        const MAX_AUTOMATIC: NonZeroUsize = NonZeroUsize::new(4).unwrap();
        // This call respects both the affinity mask and the cgroup's CPU limit.
        let available = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        match self.threads {
            None => NonZeroUsize::MIN,
            Some(flags::Threads::Auto) => available().min(MAX_AUTOMATIC),
            Some(flags::Threads::Count(count)) => available().min(count),
        }
    }
}

/// The other half of a limit is for the code, the kernel's socket buffers and the allocator's slack.
fn default_memory_budget() -> usize {
    const WITHOUT_LIMIT: usize = 1 << 30;
    // These two limits also count stacks and what the allocator has mapped but does not use.
    const UNUSED_ADDRESSES: u64 = 64 << 20;
    let of_addresses = |limit: u64| limit.saturating_sub(UNUSED_ADDRESSES).clamp(limit / 8, limit / 2);
    let process_limits = [Resource::Data, Resource::As].map(|resource| getrlimit(resource).current.map(of_addresses));
    let budget = process_limits.into_iter().chain([platform::memory_limit().map(|limit| limit / 2)]).flatten().min();
    budget.map_or(WITHOUT_LIMIT, |budget| usize::try_from(budget).unwrap_or(usize::MAX))
}

impl Probing {
    fn probes(&self) -> anyhow::Result<Probes> {
        let from_file = self
            .probe_file
            .as_ref()
            .map(|path| kubernetes::read_file(path).with_context(|| format!("--probe-file {}", path.display())));
        let mut probes = from_file.transpose()?.unwrap_or_default();
        if let Some(handler) = self.probe.clone() {
            let earlier = probes.readiness.replace(Probe::from(handler));
            anyhow::ensure!(earlier.is_none(), "--probe cannot go with a --probe-file that has a readiness probe too");
        }
        Ok(probes)
    }

    fn set_headers<'a>(&self, handlers: impl Iterator<Item = &'a mut Handler>) -> anyhow::Result<()> {
        let has_http = ProbeHeader::set_all(&self.probe_header, handlers);
        anyhow::ensure!(
            has_http || self.probe_header.is_empty(),
            "--probe-header needs an HTTP probe, such as --probe http:/healthz"
        );
        Ok(())
    }
}
