//! Choosing `$PORT`, and finding out where an app listens that ignores it.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::time::Instant;

use crate::{
    net::loopbacks,
    platform::{self, Listener, Process},
};

/// Below the kernel's ephemeral range, so that no outgoing connection takes the port before the app binds it.
const HANDED_OUT: Range<u16> = 20_000..32_768;
const EPHEMERAL_FROM: u16 = 32_768;
/// Node, Chrome, debugpy, JDWP, Delve, and Ruby's two.
const DEBUGGERS: &[u16] = &[9229, 9222, 5678, 5005, 2345, 40_000, 1234, 12_345];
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
            if is_free(port)? && RESERVED.lock().insert(port) {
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

/// Whether the app could listen there, and so whether an answer from there would be the app's.
pub fn is_free(port: u16) -> io::Result<bool> {
    for address in loopbacks(port) {
        let bound = Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(|socket| {
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())
        });
        match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(false),
            Err(error) if address.is_ipv4() && error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(true)
}

/// What the app's processes listen on at one moment.
#[derive(Default)]
pub struct Survey {
    listeners: Vec<Listener>,
    debuggers: Vec<u16>,
}

impl Survey {
    pub fn take(processes: &[Process]) -> Self {
        let listeners = platform::listeners(processes);
        let options =
            |process: &Process| [process.arguments(), process.variable("NODE_OPTIONS").into_iter().collect()].concat();
        let words = processes.iter().filter(|_| !listeners.is_empty()).flat_map(options).collect::<Vec<_>>().join(" ");
        Self { listeners, debuggers: debugger_ports(&words) }
    }
}

fn debugger_ports(command_line: &str) -> Vec<u16> {
    let flags = command_line.split_whitespace().filter(|word| DEBUGGER_FLAGS.iter().any(|flag| word.starts_with(flag)));
    flags.flat_map(|flag| flag.split(['=', ':', ',']).filter_map(|part| part.parse().ok())).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Nothing,
    /// The addresses to dial, all with one port.
    Found(Vec<SocketAddr>),
    Ambiguous(Vec<u16>),
}

/// Turns a series of surveys into a choice. No I/O.
pub struct Search {
    expected: u16,
    chosen: Option<u16>,
    first_seen: HashMap<u64, Instant>,
}

impl Search {
    pub fn new(expected: u16) -> Self {
        Self { expected, chosen: None, first_seen: HashMap::new() }
    }

    pub fn judge(&mut self, survey: &Survey, now: Instant) -> Finding {
        let seen = |listener: &Listener| (listener.inode, self.first_seen.get(&listener.inode).copied().unwrap_or(now));
        self.first_seen = survey.listeners.iter().map(seen).collect();
        let ports_open_for = |time: Duration| -> BTreeSet<u16> {
            let steady = survey.listeners.iter().filter(|listener| now - self.first_seen[&listener.inode] >= time);
            steady.map(|listener| listener.address.port()).collect()
        };
        let open = ports_open_for(Duration::ZERO);
        // A debugger that was told port 0 has one of the kernel's choosing.
        let is_debugger = |&port: &u16| {
            port == DEBUGGERS[0]
                || survey.debuggers.iter().any(|&told| told == port || (told == 0 && port >= EPHEMERAL_FROM))
        };
        // Parcel serves on 1234, so the other debuggers' usual ports only rank lower.
        let is_likely = |port: &u16| *port < EPHEMERAL_FROM && !DEBUGGERS.contains(port) && !is_debugger(port);
        let candidates: Vec<u16> =
            match [Some(self.expected), self.chosen].into_iter().flatten().find(|port| open.contains(port)) {
                Some(port) if port == self.expected || is_likely(&port) || !open.iter().any(is_likely) => vec![port],
                _ if open.iter().any(is_likely) => ports_open_for(MOMENT).into_iter().filter(is_likely).collect(),
                _ => ports_open_for(MOMENT_IF_UNLIKELY).into_iter().filter(|port| !is_debugger(port)).collect(),
            };
        match candidates[..] {
            [] => Finding::Nothing,
            [port] => {
                self.chosen = Some(port);
                let addresses =
                    survey.listeners.iter().map(|listener| listener.address).filter(|address| address.port() == port);
                Finding::Found(addresses.flat_map(dialable).collect())
            }
            _ => Finding::Ambiguous(candidates),
        }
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

    /// Judges each set of listeners in turn, a second apart, and returns the last finding.
    fn after(surveys: &[&[&str]]) -> Finding {
        let (mut search, start) = (Search::new(21_000), Instant::now());
        let mut finding = Finding::Nothing;
        for (second, addresses) in (0..).zip(surveys) {
            let listener = |text: &&str| {
                text.parse().map(|address: SocketAddr| Listener { address, inode: address.port().into() })
            };
            let listeners = addresses.iter().map(listener).map(Result::unwrap).collect();
            let survey =
                Survey { listeners, debuggers: debugger_ports("node --inspect=0.0.0.0:7001 app.js --port=3000") };
            finding = search.judge(&survey, start + Duration::from_secs(second));
        }
        finding
    }

    fn found(address: &str) -> Finding {
        Finding::Found(vec![address.parse().unwrap()])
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
        let listeners = vec![Listener { address: "127.0.0.1:39005".parse().unwrap(), inode: 1 }];
        let (survey, mut search) =
            (Survey { listeners, debuggers: debugger_ports("node --inspect=0 app.js") }, Search::new(21_000));
        for seconds in [0, 60] {
            assert_eq!(search.judge(&survey, Instant::now() + Duration::from_secs(seconds)), Finding::Nothing);
        }
    }

    #[test]
    fn two_equal_ports_are_ambiguous_unless_one_came_first() {
        let both: &[&str] = &["0.0.0.0:3000", "0.0.0.0:4000"];
        assert_eq!(after(&[both; 2]), Finding::Ambiguous(vec![3000, 4000]));
        assert_eq!(after(&[&both[1..], &both[1..], both, both]), found("127.0.0.1:4000"));
    }
}
