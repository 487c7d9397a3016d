//! The recorded requests as Knative's instruments, with its names and attributes.

use std::collections::BTreeMap;

use super::{BYTES, Cell, Group, Histogram, RequestMetrics, SECONDS};
use crate::knative::{
    protocol_version,
    semantics::{HTTP, Hop, KNATIVE, Scope, split_host},
    text,
};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Text(String),
    Number(u16),
}

pub type Attributes = BTreeMap<&'static str, Value>;

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
}

impl Unit {
    pub fn bounds(self) -> &'static [f64] {
        match self {
            Self::Seconds => SECONDS,
            Self::Bytes => BYTES,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Invocation,
    Server,
    Client,
}

pub struct Instrument {
    pub name: &'static str,
    pub description: &'static str,
    pub unit: Unit,
    side: Side,
    read: fn(&Cell) -> &Histogram,
}

const fn instrument(
    name: &'static str,
    description: &'static str,
    unit: Unit,
    side: Side,
    read: fn(&Cell) -> &Histogram,
) -> Instrument {
    Instrument { name, description, unit, side, read }
}

#[rustfmt::skip]
const INSTRUMENTS: &[Instrument] = &[
    instrument("kn.serving.invocation.duration", "Time that a request spent at the app.", Unit::Seconds, Side::Invocation, |it| &it.invocation_duration),
    instrument("http.server.request.duration", "Time to serve a request.", Unit::Seconds, Side::Server, |it| &it.server_duration),
    instrument("http.server.request.body.size", "Body bytes from the client.", Unit::Bytes, Side::Server, |it| &it.request_size),
    instrument("http.server.response.body.size", "Body bytes to the client.", Unit::Bytes, Side::Server, |it| &it.response_size),
    instrument("http.client.request.duration", "Time until the app's response head.", Unit::Seconds, Side::Client, |it| &it.client_duration),
    instrument("http.client.request.body.size", "Body bytes to the app.", Unit::Bytes, Side::Client, |it| &it.request_size),
];

pub const QUEUE_DEPTH: (&str, &str) = ("kn.serving.queue.depth", "Requests that run or wait.");

impl Instrument {
    pub fn scope(&self) -> Scope {
        if self.side == Side::Invocation { KNATIVE } else { HTTP }
    }
}

impl RequestMetrics {
    /// The instruments that have been used.
    pub(super) fn histograms(&self) -> Vec<(&'static Instrument, BTreeMap<Attributes, Histogram>)> {
        let groups = self.groups.lock().clone();
        let cells = || groups.iter().flat_map(|group| group.cells.iter().map(move |cell| (group, cell)));
        let series = |instrument: &Instrument| {
            let mut series = BTreeMap::<_, Histogram>::new();
            for (group, cell) in cells().filter(|(_, cell)| instrument.side == Side::Server || cell.hop != Hop::NotMade)
            {
                series.entry(self.attributes(instrument.side, group, cell)).or_default().merge((instrument.read)(cell));
            }
            series
        };
        INSTRUMENTS
            .iter()
            .map(|instrument| (instrument, series(instrument)))
            .filter(|(_, series)| !series.is_empty())
            .collect()
    }

    /// `None` without a breaker.
    pub(super) fn queue_depth(&self) -> Option<usize> {
        self.concurrency.map(|_| self.router.waiting() + self.router.running())
    }

    fn attributes(&self, side: Side, group: &Group, cell: &Cell) -> Attributes {
        let word = |text: &str| Value::Text(text.into());
        let mut attributes = Attributes::from([match (side, cell.hop) {
            (Side::Client, Hop::Failed(error)) => ("error.type", word(error)),
            _ => ("http.response.status_code", Value::Number(cell.status)),
        }]);
        let host = text(&group.host);
        let (scheme, (address, port)) = match side {
            Side::Invocation => return attributes,
            Side::Server => (if group.is_tls { "https" } else { "http" }, split_host(&host)),
            Side::Client => ("http", ("127.0.0.1", Some(self.app_port))),
        };
        attributes.extend([
            ("http.request.method", word(group.method)),
            ("kn.route.tag", Value::Text(text(&group.tag))),
            ("network.protocol.name", word("http")),
            ("network.protocol.version", word(protocol_version(group.version))),
            ("server.address", word(address)),
            ("url.scheme", word(scheme)),
        ]);
        let is_default = |port: &u16| matches!((scheme, port), ("http", 80) | ("https", 443));
        attributes.extend(port.filter(|port| !is_default(port)).map(|port| ("server.port", Value::Number(port))));
        attributes
    }
}
