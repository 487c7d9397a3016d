//! The ports that an app would open again at its next start, such as one for metrics or for a debugger.
//!
//! The kernel does not tell whether it chose a socket's port. Below its range it cannot have. Within that range it is
//! taken to have, until something shows otherwise.

use std::collections::BTreeSet;

use super::ports::{self, DEBUGGERS, EPHEMERAL_FROM, NEVER_THE_APP};
use crate::{
    net,
    platform::{self, Process},
};

const GRPC: u16 = 50_051;
/// As Node, the C libraries, Go, Java and Django say it, in lower case.
const CLASH_WORDS: &[&str] = &["eaddrinuse", "address already in use", "address in use", "port is already in use"];

#[derive(Default)]
pub struct FixedPorts {
    /// By the app when it last ran. One that is scaled to zero may be woken while the next revision starts.
    held: BTreeSet<u16>,
}

impl FixedPorts {
    pub fn held(&self) -> impl Iterator<Item = u16> {
        self.held.iter().copied()
    }

    /// `settings` are the words and values that they were started with. `clash` is the output of a revision that
    /// has just found a port taken. It blocks on the kernel.
    pub fn survey(&mut self, processes: &[Process], settings: &str, clash: Option<&str>) {
        if processes.is_empty() {
            return;
        }
        // First, since a replica that is being stopped gives its port back once its listener has gone.
        let handed_out = ports::reserved();
        let listeners = platform::listeners(processes).into_iter().map(|listener| listener.address);
        let others = listeners.filter(|address| !handed_out.contains(&address.port()));
        let exclusive = others.filter(|&address| !net::is_shared(address)).map(|address| address.port()).collect();
        let arguments =
            processes.iter().flat_map(Process::arguments).chain([settings.into()]).collect::<Vec<_>>().join(" ");
        let evidence = Evidence { handed_out, arguments: &arguments, known: &self.held, clash };
        self.held = evidence.fixed_among(&exclusive);
    }
}

pub fn tells_of_clash(output: &str) -> bool {
    let output = output.to_lowercase();
    CLASH_WORDS.iter().any(|words| output.contains(words))
}

/// Whether the port stands in the text as a number of its own.
pub fn mentions(text: &str, port: u16) -> bool {
    text.split(|character: char| !character.is_ascii_digit()).any(|number| number.parse() == Ok(port))
}

struct Evidence<'a> {
    handed_out: BTreeSet<u16>,
    arguments: &'a str,
    known: &'a BTreeSet<u16>,
    /// The output of a start that found a port taken.
    clash: Option<&'a str>,
}

impl Evidence<'_> {
    /// `others` are the open ports that anteroom has not handed out.
    fn fixed_among(&self, others: &BTreeSet<u16>) -> BTreeSet<u16> {
        let fixed: BTreeSet<u16> = others.iter().copied().filter(|&port| self.is_fixed(port)).collect();
        // Python does not say which port it was.
        if fixed.is_empty() && self.clash.is_some() { others.clone() } else { fixed }
    }

    fn is_fixed(&self, port: u16) -> bool {
        let is_usual = port == GRPC || DEBUGGERS.contains(&port) || NEVER_THE_APP.contains(&port);
        let is_named = [self.arguments].into_iter().chain(self.clash).any(|text| mentions(text, port));
        is_usual || self.known.contains(&port) || (!self.follows_port(port) && (port < EPHEMERAL_FROM || is_named))
    }

    /// As `$PORT + 1` or `$PORT + 1000` does.
    fn follows_port(&self, port: u16) -> bool {
        let mut offsets = self.handed_out.iter().filter_map(|&handed| port.checked_sub(handed));
        offsets.any(|offset| offset <= 10 || [100, 1000, 10_000].contains(&offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_fixed_unless_the_kernel_or_anteroom_may_have_chosen_it() {
        for (open, arguments, known, clash, expected) in [
            (&[21_001, 22_000, 45_001][..], "", &[][..], None, &[][..]),
            (&[9100, 27_017, 50_051, 45_001], "", &[], None, &[9100, 27_017, 50_051]),
            (&[45_001, 45_003], "app --port=21000 --metrics=:45001 -n 450031", &[], None, &[45_001]),
            (&[45_001, 45_003], "", &[45_003], None, &[45_003]),
            (&[45_001, 45_003], "", &[], Some("EADDRINUSE :::45003"), &[45_003]),
            (&[45_001], "", &[], Some("Address already in use"), &[45_001]),
        ] {
            let known = &known.iter().copied().collect();
            let evidence = Evidence { handed_out: [21_000].into(), arguments, known, clash };
            assert_eq!(Vec::from_iter(evidence.fixed_among(&open.iter().copied().collect())), expected, "{open:?}");
        }
    }
}
