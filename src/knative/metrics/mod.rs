//! Knative's request metrics since 1.19. Requests are recorded in one table, which is turned into series only when it
//! is read.

mod export;
mod families;
mod opencensus;
mod series;

use std::{num::NonZeroUsize, time::SystemTime};

use http::Version;
use parking_lot::Mutex;

pub use self::opencensus::RevisionMetrics;
use super::{
    headers::RouteTag,
    observability::Resource,
    semantics::{self, Hop, OTHER},
};
use crate::{
    proxy::{Observer, ProxyRequest, Record, Stage, Step},
    upstream::Router,
};

/// Clients choose hosts and tags. Past this many combinations, both are recorded as `_OTHER`.
const MAX_GROUPS: usize = 64;
const MAX_LABEL_BYTES: usize = 260;
/// Past this many in one group, a status is rounded down to its hundred.
const MAX_STATUSES: usize = 16;

const SECONDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1., 2.5, 5., 7.5, 10.];
const BYTES: &[f64] = &[0., 5., 10., 25., 50., 75., 100., 250., 500., 750., 1000., 2500., 5000., 7500., 10000.];

/// Not prometheus's: under the table's lock it needs no atomics, and OTLP reads it too.
#[derive(Clone, Copy, Default)]
struct Histogram {
    /// Not cumulative. The one after the last bound holds the rest.
    counts: [u64; 16],
    sum: f64,
}

impl Histogram {
    fn observe(&mut self, bounds: &[f64], value: f64) {
        self.counts[bounds.iter().position(|&bound| value <= bound).unwrap_or(bounds.len())] += 1;
        self.sum += value;
    }

    fn merge(&mut self, other: &Self) {
        for (count, more) in self.counts.iter_mut().zip(other.counts) {
            *count += more;
        }
        self.sum += other.sum;
    }
}

/// The labels that are known when a request arrives.
#[derive(Clone)]
struct Group {
    method: &'static str,
    version: Version,
    is_tls: bool,
    host: Box<[u8]>,
    tag: Box<[u8]>,
    cells: Vec<Cell>,
}

/// The requests of one group that ended alike.
#[derive(Clone)]
struct Cell {
    status: u16,
    hop: Hop,
    server_duration: Histogram,
    invocation_duration: Histogram,
    client_duration: Histogram,
    request_size: Histogram,
    response_size: Histogram,
}

pub struct RequestMetrics {
    groups: Mutex<Vec<Group>>,
    resource: Resource,
    started: SystemTime,
    app_port: u16,
    router: &'static Router,
    concurrency: Option<NonZeroUsize>,
}

impl RequestMetrics {
    pub fn new(
        resource: Resource,
        app_port: u16,
        router: &'static Router,
        concurrency: Option<NonZeroUsize>,
    ) -> &'static Self {
        crate::forever(Self {
            groups: Mutex::default(),
            resource,
            started: SystemTime::now(),
            app_port,
            router,
            concurrency,
        })
    }

    fn group(&self, call: &ProxyRequest) -> usize {
        let request = &call.request.head;
        let method = semantics::method(&request.method);
        let version = request.version;
        let is_tls = call.exchange.peer().is_tls;
        let mut groups = self.groups.lock();
        let find = |groups: &[Group], (host, tag): (&[u8], &[u8])| {
            groups.iter().position(|it| {
                (it.version, it.is_tls, it.method, &*it.host, &*it.tag) == (version, is_tls, method, host, tag)
            })
        };
        let own = (request.host().unwrap_or_default(), RouteTag::of(call).attribute());
        if let Some(index) = find(&groups, own) {
            return index;
        }
        let fits = groups.len() < MAX_GROUPS && own.0.len().max(own.1.len()) <= MAX_LABEL_BYTES;
        let (host, tag) = if fits { own } else { (OTHER.as_bytes(), OTHER.as_bytes()) };
        find(&groups, (host, tag)).unwrap_or_else(|| {
            groups.push(Group { method, version, is_tls, host: host.into(), tag: tag.into(), cells: Vec::new() });
            groups.len() - 1
        })
    }
}

impl Stage for RequestMetrics {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let group = self.group(&call);
        call.exchange.observe(Measured { metrics: self, group });
        Step::Next(call)
    }
}

struct Measured {
    metrics: &'static RequestMetrics,
    group: usize,
}

impl Observer for Measured {
    fn finished(self: Box<Self>, record: &Record) {
        let mut groups = self.metrics.groups.lock();
        let cell = groups[self.group].cell(record.status_code(), Hop::of(record));
        cell.server_duration.observe(SECONDS, record.duration().as_secs_f64());
        cell.request_size.observe(BYTES, record.request_bytes as f64);
        cell.response_size.observe(BYTES, record.response_bytes as f64);
        if let Some(admitted) = record.admitted {
            cell.invocation_duration.observe(SECONDS, (record.ended - admitted).as_secs_f64());
            cell.client_duration.observe(SECONDS, (record.responded.unwrap_or(record.ended) - admitted).as_secs_f64());
        }
    }
}

impl Group {
    fn cell(&mut self, status: u16, hop: Hop) -> &mut Cell {
        let find = |status| self.cells.iter().position(|cell| (cell.status, cell.hop) == (status, hop));
        let rounded = if self.cells.len() < MAX_STATUSES { status } else { status / 100 * 100 };
        let index = find(status).or_else(|| find(rounded)).unwrap_or_else(|| {
            let none = Histogram::default();
            self.cells.push(Cell {
                status: rounded,
                hop,
                server_duration: none,
                invocation_duration: none,
                client_duration: none,
                request_size: none,
                response_size: none,
            });
            self.cells.len() - 1
        });
        &mut self.cells[index]
    }
}
