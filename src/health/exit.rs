//! How a process or container ended, and how to say so.

use std::time::SystemTime;

use signal_hook::low_level::signal_name;

use super::{CONTAINER_FAILED, Message, Reason, Verdict};

const SIGNAL_BASE: i32 = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    /// As a shell reports it: 128 plus the number of a fatal signal.
    pub code: i32,
    pub signal: Option<i32>,
    pub oom_killed: bool,
    /// The process exited cleanly and left processes behind.
    pub daemonised: bool,
    pub finished_at: SystemTime,
    /// Known inside a pod only.
    pub container: Option<String>,
    pub output: String,
}

impl Exit {
    pub fn code_for_signal(signal: i32) -> i32 {
        SIGNAL_BASE + signal
    }

    /// Shells and container runtimes fold a fatal signal into the exit code.
    pub fn signal_in_code(code: i32) -> Option<i32> {
        code.checked_sub(SIGNAL_BASE).filter(|&signal| signal_name(signal).is_some())
    }

    pub fn reason(&self) -> Reason {
        if self.oom_killed { Reason::OomKilled } else { Reason::ExitCode(self.code) }
    }

    /// One line that holds none of the output.
    pub fn summary(&self) -> String {
        let who = self.container.as_ref().map_or_else(|| "the app".to_owned(), |name| format!("container {name}"));
        let code = self.code;
        match self.signal.map(|signal| signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)) {
            _ if self.oom_killed => format!("{who} ran out of memory and was killed (OOMKilled, exit code {code})"),
            Some(signal) => format!("{who} was killed by {signal} (exit code {code})"),
            None if self.daemonised => format!(
                "{who} went into the background as a daemon (its main process exited with code 0), where it cannot be \
                 supervised; run it in the foreground, without an option such as --daemon or a final &"
            ),
            None if code == 0 => format!("{who} exited with no error (code 0), but a server has to keep running"),
            None => format!("{who} exited with code {code}"),
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict_saying(self.signal.is_some() || self.oom_killed || self.daemonised)
    }

    /// For a container other than the app's, which the message has to name.
    pub fn helper_verdict(&self) -> Verdict {
        self.verdict_saying(true)
    }

    fn verdict_saying(&self, lead_with_summary: bool) -> Verdict {
        let summary = self.summary();
        let output = self.output.trim_end();
        let full = match output {
            "" => format!("{CONTAINER_FAILED}{summary}; it printed nothing"),
            _ if lead_with_summary => format!("{CONTAINER_FAILED}{summary}\n{output}"),
            _ => format!("{CONTAINER_FAILED}{output}"),
        };
        Verdict::fails(self.reason(), Message::new(format!("{CONTAINER_FAILED}{summary}"), full))
    }
}

#[cfg(test)]
impl Exit {
    pub fn sample(code: i32, output: &str) -> Self {
        let signal = Self::signal_in_code(code);
        let finished_at = SystemTime::UNIX_EPOCH;
        Self { code, signal, oom_killed: false, daemonised: false, finished_at, container: None, output: output.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_in_the_full_message_only() {
        let message = Exit::sample(1, "password=hunter2\n").verdict().message;
        assert_eq!(message.full(), "Container failed with: password=hunter2");
        assert_eq!(message.public(), "Container failed with: the app exited with code 1");
    }

    #[test]
    fn a_signal_is_named_beside_the_output() {
        let verdict = Exit::sample(139, "loading").verdict();
        assert_eq!(
            verdict.message.full(),
            "Container failed with: the app was killed by SIGSEGV (exit code 139)\nloading"
        );
    }

    #[test]
    fn code_137_alone_is_not_an_oom_kill() {
        assert_eq!(Exit::sample(137, "").reason().to_string(), "ExitCode137");
        assert_eq!(Exit { oom_killed: true, ..Exit::sample(137, "") }.reason().to_string(), "OOMKilled");
    }
}
