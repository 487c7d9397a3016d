//! The `revision_*` metrics of Knative 1.14 to 1.18, which those releases record with OpenCensus.

use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

use parking_lot::Mutex;
use prometheus::proto::{LabelPair, MetricFamily, MetricType};

use super::{
    MAX_GROUPS, MAX_LABEL_BYTES, MAX_STATUSES,
    families::{counter, family, gauge, histogram, label},
};
use crate::{
    knative::{Identity, headers::RouteTag, semantics::OTHER, text},
    proxy::{Observer, ProxyRequest, Record, Stage, Step},
    upstream::Router,
};

const MILLISECONDS: [f64; 26] = [
    5., 10., 20., 40., 60., 80., 100., 150., 200., 250., 300., 350., 400., 450., 500., 600., 700., 800., 900., 1000.,
    2000., 5000., 10_000., 20_000., 50_000., 100_000.,
];

pub struct RevisionMetrics {
    table: Mutex<Table>,
    /// The labels that every series has.
    labels: Vec<LabelPair>,
    router: &'static Router,
    concurrency: Option<NonZeroUsize>,
}

#[derive(Clone, Default)]
struct Table {
    /// For each route tag.
    requests: Vec<(Box<[u8]>, ByStatus)>,
    at_app: ByStatus,
}

#[derive(Clone, Default)]
struct ByStatus(BTreeMap<u16, Latencies>);

#[derive(Clone, Default)]
struct Latencies {
    counts: [u64; MILLISECONDS.len() + 1],
    sum: f64,
}

impl ByStatus {
    fn observe(&mut self, status: u16, latency: Duration) {
        let fits = self.0.len() < MAX_STATUSES || self.0.contains_key(&status);
        let latencies = self.0.entry(if fits { status } else { status / 100 * 100 }).or_default();
        let milliseconds = latency.as_secs_f64() * 1000.;
        latencies.counts[MILLISECONDS.partition_point(|&bound| bound < milliseconds)] += 1;
        latencies.sum += milliseconds;
    }
}

impl RevisionMetrics {
    pub fn new(identity: &Identity, router: &'static Router, concurrency: Option<NonZeroUsize>) -> &'static Self {
        let labels = [
            ("configuration_name", identity.configuration.as_str()),
            ("container_name", "queue-proxy"),
            ("namespace_name", &identity.namespace),
            ("pod_name", &identity.pod),
            ("revision_name", &identity.revision),
            ("service_name", if identity.service.is_empty() { "unknown" } else { &identity.service }),
        ];
        let labels = labels.map(|(name, value)| label(name, value.into())).into();
        crate::forever(Self { table: Mutex::default(), labels, router, concurrency })
    }

    /// A series appears with its first request.
    pub fn prometheus(&self) -> Vec<MetricFamily> {
        let table = self.table.lock().clone();
        let tagged = table.requests.iter().flat_map(|(tag, statuses)| self.series(statuses, Some(tag)));
        let sides = [
            ("revision_request", "the sidecar", tagged.collect()),
            ("revision_app_request", "the app", self.series(&table.at_app, None)),
        ];
        let mut families = Vec::new();
        for (prefix, place, series) in sides.into_iter().filter(|(.., series)| !Vec::is_empty(series)) {
            let counts = series.iter().map(|(labels, it)| counter(labels.clone(), it.counts.iter().sum())).collect();
            let help = format!("Requests that reached {place}.");
            families.push(family(&format!("{prefix}_count"), &help, MetricType::COUNTER, counts));
            let times = series.into_iter().map(|(labels, it)| histogram(labels, &MILLISECONDS, &it.counts, it.sum));
            let help = format!("Milliseconds that a request spent at {place}.");
            families.push(family(&format!("{prefix}_latencies"), &help, MetricType::HISTOGRAM, times.collect()));
        }
        if self.concurrency.is_some() {
            let depth = gauge(self.labels.clone(), (self.router.waiting() + self.router.running()) as f64);
            families.push(family("revision_queue_depth", "Requests that run or wait.", MetricType::GAUGE, vec![depth]));
        }
        families
    }

    fn series<'a>(&self, statuses: &'a ByStatus, tag: Option<&[u8]>) -> Vec<(Vec<LabelPair>, &'a Latencies)> {
        let labels = |status: u16| {
            let mut labels = self.labels.clone();
            labels.push(label("response_code", status.to_string()));
            labels.push(label("response_code_class", format!("{}xx", status / 100)));
            labels.extend(tag.map(|tag| label("route_tag", text(tag))));
            labels.sort_by(|a, b| a.name().cmp(b.name()));
            labels
        };
        statuses.0.iter().map(|(&status, latencies)| (labels(status), latencies)).collect()
    }

    fn index_of(&self, tag: &[u8]) -> usize {
        let requests = &mut self.table.lock().requests;
        let find = |tag: &[u8]| requests.iter().position(|(known, _)| **known == *tag);
        // Tags that differ only in bytes which are not text would come out as one series twice.
        let fits = requests.len() < MAX_GROUPS && tag.len() <= MAX_LABEL_BYTES && tag.is_ascii();
        let new = if fits { tag } else { OTHER.as_bytes() };
        find(tag).or_else(|| find(new)).unwrap_or_else(|| {
            requests.push((new.into(), ByStatus::default()));
            requests.len() - 1
        })
    }
}

impl Stage for RevisionMetrics {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let tag = self.index_of(match RouteTag::of(&call) {
            RouteTag::Disabled => b"DISABLED",
            RouteTag::Default => b"DEFAULT",
            RouteTag::Undefined => b"UNDEFINED",
            RouteTag::Named(tag) => tag,
        });
        call.exchange.observe(Measured { metrics: self, tag });
        Step::Next(call)
    }
}

struct Measured {
    metrics: &'static RevisionMetrics,
    tag: usize,
}

impl Observer for Measured {
    fn finished(self: Box<Self>, record: &Record) {
        let mut table = self.metrics.table.lock();
        table.requests[self.tag].1.observe(record.status_code(), record.duration());
        if let Some(admitted) = record.admitted {
            table.at_app.observe(record.status_code(), record.ended - admitted);
        }
    }
}
