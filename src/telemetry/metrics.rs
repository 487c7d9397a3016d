//! The `anteroom_*` metrics. Every label value comes from a closed set, and every series exists from the start.

use std::{sync::LazyLock, time::Duration};

use http::StatusCode;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
    core::Collector, proto::MetricFamily,
};

use crate::{
    budget::Budget,
    health::{Conditions, Exit, Status},
};

pub(super) const CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];
pub(super) const SECONDS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60.];

macro_rules! label {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            const VALUES: &[&str] = &[$($text),*];
        }
    };
}

label! {
    /// How a request ended.
    Outcome {
        /// The app's whole response was passed on, whatever its status.
        Proxied = "proxied",
        QueueFull = "queue_full",
        NotReady = "not_ready",
        Overloaded = "overloaded",
        BadRequest = "bad_request",
        BadGateway = "bad_gateway",
        Timeout = "timeout",
        ClientLeft = "client_left",
        ClientStalled = "client_stalled",
    }
}

label! {
    Dropped {
        LogLine = "log_line",
        AppOutput = "app_output",
        RequestLog = "request_log",
        Span = "span",
        MetricExport = "metric_export",
        Event = "event",
    }
}

label! {
    ProbeResult {
        Success = "success",
        Failure = "failure",
    }
}

label! {
    ExitCause {
        Success = "success",
        Error = "error",
        Signal = "signal",
        OomKilled = "oom_killed",
    }
}

/// The requests that are open now.
#[derive(Clone, Copy)]
pub struct Load {
    pub buffering: usize,
    pub waiting: usize,
    pub running: usize,
    /// Of their bodies' temporary files.
    pub file_bytes: u64,
}

pub struct Metrics {
    registry: Registry,
    requests: Vec<IntCounter>,
    responses: Vec<IntCounter>,
    duration: Histogram,
    wait: Histogram,
    buffering: IntGauge,
    file_bytes: IntGauge,
    queue_length: IntGauge,
    in_flight: IntGauge,
    tasks: IntGauge,
    memory_reserved: IntGauge,
    memory_budget: IntGauge,
    probes: Vec<IntCounter>,
    restarts: IntCounter,
    exits: Vec<IntCounter>,
    dropped: Vec<IntCounter>,
    conditions: IntGaugeVec,
}

pub fn metrics() -> &'static Metrics {
    static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics::new().expect("metric names are valid and distinct"));
    &METRICS
}

fn register<T: Collector + Clone + 'static>(registry: &Registry, metric: T) -> prometheus::Result<T> {
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("anteroom".into()), None)?;
        let counters = |name: &str, help: &str, label: &str, values: &[&str]| -> prometheus::Result<Vec<IntCounter>> {
            let family = register(&registry, IntCounterVec::new(Opts::new(name, help), &[label])?)?;
            Ok(values.iter().map(|value| family.with_label_values(&[value])).collect())
        };
        let histogram = |name: &str, help: &str| {
            register(&registry, Histogram::with_opts(HistogramOpts::new(name, help).buckets(SECONDS.into()))?)
        };
        let gauge = |name: &str, help: &str| register(&registry, IntGauge::new(name, help)?);
        let condition = Opts::new("condition", "1 for the status that each condition has now.");
        Ok(Self {
            requests: counters("requests_total", "Requests proxied or refused.", "outcome", Outcome::VALUES)?,
            responses: counters("responses_total", "Responses sent, by class of status.", "class", &CLASSES)?,
            duration: histogram(
                "request_duration_seconds",
                "From a request's head to the end of its response, without refusals.",
            )?,
            wait: histogram("request_wait_seconds", "Time that a request waited for readiness and for a slot.")?,
            buffering: gauge("requests_buffering", "Requests whose bodies are being buffered.")?,
            file_bytes: gauge("buffer_file_bytes", "What buffered bodies take in temporary files.")?,
            queue_length: gauge("queue_length", "Requests waiting for readiness or for a slot.")?,
            in_flight: gauge("requests_in_flight", "Requests that hold a slot.")?,
            tasks: gauge("tasks", "Tasks alive in the runtime, which shows a leak.")?,
            memory_reserved: gauge("memory_reserved_bytes", "What requests and connections have of the budget.")?,
            memory_budget: gauge("memory_budget_bytes", "The budget for all buffered bytes.")?,
            probes: counters("probes_total", "Probe attempts.", "result", ProbeResult::VALUES)?,
            restarts: register(&registry, IntCounter::new("restarts_total", "Restarts of the app.")?)?,
            exits: counters("exits_total", "Exits that anteroom did not ask for.", "cause", ExitCause::VALUES)?,
            dropped: counters(
                "dropped_total",
                "Output dropped because its reader fell behind.",
                "kind",
                Dropped::VALUES,
            )?,
            conditions: register(&registry, IntGaugeVec::new(condition, &["type", "status"])?)?,
            registry,
        })
    }

    pub fn outcome(&self, outcome: Outcome) {
        self.requests[outcome as usize].inc();
    }

    pub fn response(&self, status: StatusCode) {
        if let Some(class) = self.responses.get(usize::from(status.as_u16() / 100 - 1)) {
            class.inc();
        }
    }

    pub fn waited(&self, time: Duration) {
        self.wait.observe(time.as_secs_f64());
    }

    pub fn took(&self, time: Duration) {
        self.duration.observe(time.as_secs_f64());
    }

    pub fn probe(&self, result: ProbeResult) {
        self.probes[result as usize].inc();
    }

    pub fn dropped(&self, kind: Dropped, count: usize) {
        self.dropped[kind as usize].inc_by(count as u64);
    }

    pub fn restarted(&self, times: u32) {
        self.restarts.inc_by(times.into());
    }

    pub fn exited(&self, exit: &Exit) {
        let cause = match exit {
            Exit { oom_killed: true, .. } => ExitCause::OomKilled,
            Exit { signal: Some(_), .. } => ExitCause::Signal,
            Exit { code: 0, .. } => ExitCause::Success,
            _ => ExitCause::Error,
        };
        self.exits[cause as usize].inc();
    }

    /// Gauges are read from their owners at each scrape, so they cannot drift and cost requests nothing.
    pub fn gather(&self, load: Load, budget: &Budget, conditions: &Conditions) -> Vec<MetricFamily> {
        self.buffering.set(load.buffering as i64);
        self.queue_length.set(load.waiting as i64);
        self.in_flight.set(load.running as i64);
        self.file_bytes.set(load.file_bytes as i64);
        self.memory_reserved.set(budget.used() as i64);
        self.memory_budget.set(budget.limit() as i64);
        self.tasks.set(tokio::runtime::Handle::current().metrics().num_alive_tasks() as i64);
        for (name, condition) in conditions.named() {
            for (status, label) in [(Status::True, "True"), (Status::False, "False"), (Status::Unknown, "Unknown")] {
                self.conditions.with_label_values(&[name, label]).set((condition.verdict.status == status).into());
            }
        }
        self.registry.gather()
    }
}

pub const TEXT_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn encode(families: &[MetricFamily]) -> String {
    TextEncoder::new().encode_to_string(families).unwrap_or_default()
}
