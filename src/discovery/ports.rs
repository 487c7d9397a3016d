//! Choosing `$PORT`, and finding out where an app listens that ignores it.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
    path::Path,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::time::Instant;

use crate::{
    net::{self, loopbacks},
    platform::{self, Listener, Process},
};

/// Below the kernel's ephemeral range, so that no outgoing connection takes the port before the app binds it.
const HANDED_OUT: Range<u16> = 20_000..32_768;
pub(super) const EPHEMERAL_FROM: u16 = 32_768;
/// Chrome, debugpy, JDWP, Delve, and Ruby's two.
pub(super) const DEBUGGERS: &[u16] = &[9222, 5678, 5005, 2345, 40_000, 1234, 12_345];
/// Node's debugger, and the hot-reload sockets of Vite and LiveReload. Nobody serves pages on these.
pub(super) const NEVER_THE_APP: &[u16] = &[9229, 24_678, 35_729];
/// Go's profiler, and the usual ones of Prometheus's clients and of OpenTelemetry's exporter.
const METRICS: &[u16] = &[6060, 2112, 9090, 9091, 9100, 9464];
const DEBUGGER_FLAGS: &[&str] = &["--inspect", "--debug-port", "--remote-debugging-port", "-agentlib:jdwp"];
/// Servers open a port for a moment to see whether it is free.
const MOMENT: Duration = Duration::from_millis(150);
/// A port that the kernel chose is more often an internal one, so the real one gets time to appear.
const MOMENT_IF_UNLIKELY: Duration = Duration::from_secs(2);

static RESERVED: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// A free port, kept from our other replicas until dropped.
pub struct Reservation(u16);

impl Reservation {
    pub fn new() -> io::Result<Self> {
        for port in std::iter::repeat_with(|| fastrand::u16(HANDED_OUT)).take(100) {
            if !NEVER_THE_APP.contains(&port) && is_free(port)? && RESERVED.lock().insert(port) {
                return Ok(Self(port));
            }
        }
        Err(Errno::ADDRINUSE.into())
    }

    pub fn port(&self) -> u16 {
        self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.lock().remove(&self.0);
    }
}

/// The ports that replicas have in `$PORT` now.
pub(super) fn reserved() -> BTreeSet<u16> {
    RESERVED.lock().clone()
}

/// Whether the app could listen there, and so whether an answer from there would be the app's.
pub fn is_free(port: u16) -> io::Result<bool> {
    for address in loopbacks(port) {
        match net::is_taken(address) {
            Ok(true) => return Ok(false),
            Err(error) if address.is_ipv4() && error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(true)
}

/// What the app's processes listen on at one moment.
pub struct Survey {
    listeners: Vec<Listener>,
    debuggers: Vec<u16>,
}

impl Survey {
    pub fn take(processes: &[Process]) -> Self {
        let mut processes = processes.to_vec();
        processes.retain(|process| !is_debugger(&process.arguments()));
        let listeners = platform::listeners(&processes);
        let options =
            |process: &Process| [process.arguments(), process.variable("NODE_OPTIONS").into_iter().collect()].concat();
        let words = processes.iter().filter(|_| !listeners.is_empty()).flat_map(options).collect::<Vec<_>>().join(" ");
        Self { listeners, debuggers: debugger_ports(&words) }
    }

    pub fn is_empty(&self) -> bool {
        self.listeners.is_empty()
    }

    pub fn ports(&self) -> BTreeSet<u16> {
        self.listeners.iter().map(|listener| listener.address.port()).collect()
    }

    pub fn pass_over(&mut self, ports: &BTreeSet<u16>) {
        self.listeners.retain(|listener| !ports.contains(&listener.address.port()));
    }

    /// Where to dial one of its ports.
    pub fn addresses(&self, port: u16) -> Vec<SocketAddr> {
        self.listeners
            .iter()
            .map(|listener| listener.address)
            .filter(|it| it.port() == port)
            .flat_map(dialable)
            .collect()
    }
}

/// Delve, and debugpy's adapter, are processes of their own. They listen long before the app does.
fn is_debugger(arguments: &[String]) -> bool {
    arguments
        .iter()
        .take(2)
        .any(|word| Path::new(word).ends_with("dlv") || Path::new(word).ends_with("debugpy/adapter"))
}

fn debugger_ports(command_line: &str) -> Vec<u16> {
    let flags = command_line.split_whitespace().filter(|word| DEBUGGER_FLAGS.iter().any(|flag| word.starts_with(flag)));
    flags.flat_map(|flag| flag.split(['=', ':', ',']).filter_map(|part| part.parse().ok())).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Nothing,
    Found {
        port: u16,
        addresses: Vec<SocketAddr>,
        /// Ports that came later, and are as likely to be the app's.
        others: Vec<u16>,
    },
    Ambiguous(Vec<u16>),
}

impl Finding {
    pub fn ports(&self) -> Vec<u16> {
        match self {
            Self::Nothing => Vec::new(),
            Self::Found { port, others, .. } => [&[*port], &others[..]].concat(),
            Self::Ambiguous(ports) => ports.clone(),
        }
    }
}

/// Turns a series of surveys into a choice. No I/O.
pub struct Search {
    expected: u16,
    chosen: u16,
    first_seen: HashMap<u64, Instant>,
    /// Of the open ports that have been asked.
    serves_pages: HashMap<u16, bool>,
}

impl Search {
    /// `chosen` is the port that is dialled so far.
    pub fn new(expected: u16, chosen: u16) -> Self {
        Self { expected, chosen, first_seen: HashMap::new(), serves_pages: HashMap::new() }
    }

    pub fn unasked(&self, mut ports: Vec<u16>) -> Vec<u16> {
        ports.retain(|port| !self.serves_pages.contains_key(port));
        ports
    }

    pub fn answered(&mut self, port: u16, serves_pages: bool) {
        self.serves_pages.insert(port, serves_pages);
    }

    pub fn judge(&mut self, survey: &Survey, now: Instant) -> Finding {
        let seen =
            |listener: &Listener| (listener.identity, self.first_seen.get(&listener.identity).copied().unwrap_or(now));
        self.first_seen = survey.listeners.iter().map(seen).collect();
        let ports_open_for = |time: Duration| -> BTreeSet<u16> {
            let steady = survey.listeners.iter().filter(|listener| now - self.first_seen[&listener.identity] >= time);
            steady.map(|listener| listener.address.port()).collect()
        };
        let open = ports_open_for(Duration::ZERO);
        self.serves_pages.retain(|port, _| open.contains(port));
        // A debugger that was told port 0 has one of the kernel's choosing.
        let is_possible = |&port: &u16| {
            !NEVER_THE_APP.contains(&port)
                && !survey.debuggers.iter().any(|&told| told == port || (told == 0 && port >= EPHEMERAL_FROM))
        };
        // Parcel serves on 1234, so the usual ports of debuggers and metrics only rank lower.
        let is_likely = |port: &u16| {
            let is_side_port =
                DEBUGGERS.contains(port) || METRICS.contains(port) || self.serves_pages.get(port) == Some(&false);
            is_possible(port) && *port < EPHEMERAL_FROM && !is_side_port
        };
        let (mut candidates, stays): (Vec<u16>, bool) = if open.contains(&self.expected) {
            (vec![self.expected], false)
        } else if open.iter().any(is_likely) {
            (ports_open_for(MOMENT).into_iter().filter(is_likely).collect(), is_likely(&self.chosen))
        } else {
            (ports_open_for(MOMENT_IF_UNLIKELY).into_iter().filter(is_possible).collect(), true)
        };
        match candidates[..] {
            _ if stays && open.contains(&self.chosen) => {}
            [] => return Finding::Nothing,
            [port] => self.chosen = port,
            _ => return Finding::Ambiguous(candidates),
        }
        candidates.retain(|&port| port != self.chosen);
        Finding::Found { port: self.chosen, addresses: survey.addresses(self.chosen), others: candidates }
    }
}

fn dialable(address: SocketAddr) -> Vec<SocketAddr> {
    match address {
        _ if !address.ip().is_unspecified() => vec![address],
        SocketAddr::V4(_) => vec![(Ipv4Addr::LOCALHOST, address.port()).into()],
        // ::1 first: the listener may be IPv6 only, and then 127.0.0.1 could be another program's.
        SocketAddr::V6(_) => loopbacks(address.port()).into_iter().rev().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It answers 426.
    const HOT_RELOAD: u16 = 3001;

    /// Judges each set of listeners in turn, a second apart, and returns the last finding.
    fn after(surveys: &[&[&str]]) -> Finding {
        let (mut search, start) = (Search::new(21_000, 21_000), Instant::now());
        let mut finding = Finding::Nothing;
        for (second, addresses) in (0..).zip(surveys) {
            let listener = |text: &&str| {
                text.parse().map(|address: SocketAddr| Listener { address, identity: address.port().into() })
            };
            let listeners = addresses.iter().map(listener).map(Result::unwrap).collect();
            let survey =
                Survey { listeners, debuggers: debugger_ports("node --inspect=0.0.0.0:7001 app.js --port=3000") };
            search.answered(HOT_RELOAD, false);
            finding = search.judge(&survey, start + Duration::from_secs(second));
        }
        finding
    }

    fn found(address: &str) -> Finding {
        let address: SocketAddr = address.parse().unwrap();
        Finding::Found { port: address.port(), addresses: vec![address], others: Vec::new() }
    }

    #[test]
    fn the_handed_port_wins_at_once_even_after_another_was_chosen() {
        assert_eq!(
            after(&[&["0.0.0.0:3000"], &["0.0.0.0:3000"], &["0.0.0.0:3000", "[::1]:21000"]]),
            found("[::1]:21000")
        );
    }

    #[test]
    fn debuggers_momentary_and_internal_ports_are_passed_over() {
        let debuggers: &[&str] = &["127.0.0.1:9229", "0.0.0.0:7001"];
        assert_eq!(after(&[debuggers; 5]), Finding::Nothing);
        assert_eq!(after(&[&["0.0.0.0:5173"], &["[::1]:5174"]]), Finding::Nothing);
        let all: &[&str] = &["127.0.0.1:9229", "127.0.0.1:5678", "127.0.0.1:45000", "0.0.0.0:3000"];
        assert_eq!(after(&[all; 2]), found("127.0.0.1:3000"));
        assert_eq!(after(&[&["127.0.0.1:45000"][..]; 3]), found("127.0.0.1:45000"));
    }

    #[test]
    fn a_debugger_on_any_free_port_is_never_chosen() {
        let listeners = vec![Listener { address: "127.0.0.1:39005".parse().unwrap(), identity: 1 }];
        let (survey, mut search) =
            (Survey { listeners, debuggers: debugger_ports("node --inspect=0 app.js") }, Search::new(21_000, 21_000));
        for seconds in [0, 60] {
            assert_eq!(search.judge(&survey, Instant::now() + Duration::from_secs(seconds)), Finding::Nothing);
        }
    }

    #[test]
    fn two_equal_ports_are_ambiguous_unless_one_came_first() {
        let both: &[&str] = &["0.0.0.0:3000", "0.0.0.0:4000"];
        assert_eq!(after(&[both; 2]), Finding::Ambiguous(vec![3000, 4000]));
        let second_came_late = after(&[&both[1..], &both[1..], both, both]);
        assert!(matches!(second_came_late, Finding::Found { port: 4000, others, .. } if others == [3000]));
    }

    #[test]
    fn a_hot_reload_port_gives_way_to_the_pages() {
        assert_eq!(after(&[&["0.0.0.0:24678"][..]; 9]), Finding::Nothing);
        let both: &[&str] = &["0.0.0.0:3001", "0.0.0.0:3000"];
        assert_eq!(after(&[&both[..1]; 3]), found("127.0.0.1:3001"));
        assert_eq!(after(&[&both[..1], &both[..1], &both[..1], both, both]), found("127.0.0.1:3000"));
    }
}
