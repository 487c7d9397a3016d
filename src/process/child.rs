//! One start of the command, with everything that it starts in turn.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::fd::OwnedFd,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitStatus, kill_process, kill_process_group},
    stdio::{stderr, stdin, stdout},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::{Output, Terminal, output::Capture, reaper::Reaper, terminal::Pty};
use crate::{
    health::{Exit, StartError},
    net::Descriptors,
    platform::{self, Process},
    telemetry::Sink,
};

/// Marks the descendants of one start, even those that leave its session.
const MARK: &str = "ANTEROOM_PROCESS";
/// After SIGKILL, only a process stuck in the kernel takes longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Launcher {
    program: OsString,
    arguments: Vec<OsString>,
    reaper: &'static Reaper,
    terminal: Option<&'static Terminal>,
    starts: AtomicU64,
}

pub struct Child {
    tree: Tree,
    status: oneshot::Receiver<WaitStatus>,
    captures: Vec<Capture>,
    output: Arc<Output>,
    pty: Option<Arc<Pty>>,
    oom_kills_before: Option<u64>,
}

/// Finds the processes of one start.
#[derive(Clone)]
pub struct Tree {
    leader: Pid,
    mark: String,
    reaper: &'static Reaper,
}

/// Whether an error of `Launcher::spawn` may go away by itself.
pub fn classify_start_error(error: &io::Error) -> StartError {
    const PASSING: &[Errno] = &[
        Errno::TXTBSY,
        Errno::AGAIN,
        Errno::MFILE,
        Errno::NFILE,
        Errno::NOMEM,
        Errno::NOSPC,
        Errno::INTR,
        Errno::ADDRINUSE,
    ];
    if Errno::from_io_error(error).is_some_and(|errno| PASSING.contains(&errno)) {
        StartError::Passing
    } else {
        StartError::Permanent
    }
}

impl Launcher {
    pub fn new(program: OsString, arguments: Vec<OsString>, terminal: Option<&'static Terminal>) -> io::Result<Self> {
        Ok(Self { program, arguments, reaper: Reaper::start()?, terminal, starts: AtomicU64::new(0) })
    }

    pub fn program(&self) -> std::ffi::os_str::Display<'_> {
        self.program.display()
    }

    pub fn spawn(&self, port: u16, output: &Arc<Output>) -> io::Result<Child> {
        let mark = format!("{}.{}", std::process::id(), self.starts.fetch_add(1, Relaxed));
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env("PORT", port.to_string()).env(MARK, &mark);
        // Python holds its output back when that is a pipe.
        if std::env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        output.forget();
        let (pty, captures) = self.connect_streams(&mut command, output)?;
        let terminal = [stdin(), stdout()].into_iter().find(|stream| pty.is_some() && stream.is_terminal());
        platform::detach(&mut command, terminal, Descriptors::get().inherited_limit());
        let oom_kills_before = platform::oom_kills();
        let (leader, status) = self.reaper.spawn(&mut command)?;
        let tree = Tree { leader, mark, reaper: self.reaper };
        Ok(Child { tree, status, captures, output: Arc::clone(output), pty, oom_kills_before })
    }

    /// Each of the child's streams is a terminal where ours is one. Otherwise input is inherited and output piped.
    fn connect_streams(
        &self,
        command: &mut Command,
        output: &Arc<Output>,
    ) -> io::Result<(Option<Arc<Pty>>, Vec<Capture>)> {
        let mut captures = Vec::new();
        let (pty, terminal) = self.terminal.map(Terminal::open_pty).transpose()?.unzip();
        if let Some(pty) = &pty {
            let screen = if stdout().is_terminal() { Sink::stdout() } else { Sink::stderr() };
            captures.push(Capture::start(pty.reader()?, screen, output)?);
        }
        let mut connect = |is_terminal: bool, sink| match &terminal {
            Some(terminal) if is_terminal => terminal.try_clone(),
            _ => {
                let (reader, writer) = io::pipe()?;
                captures.push(Capture::start(reader.into(), sink, output)?);
                Ok(OwnedFd::from(writer))
            }
        };
        let out = connect(stdout().is_terminal(), Sink::stdout())?;
        let is_merged = std::ptr::eq(Sink::stdout(), Sink::stderr());
        let err = if is_merged { out.try_clone()? } else { connect(stderr().is_terminal(), Sink::stderr())? };
        command.stdout(out).stderr(err);
        if let Some(terminal) = terminal.filter(|_| stdin().is_terminal()) {
            command.stdin(terminal);
        }
        Ok((pty, captures))
    }

    pub fn forward(&self, signal: Signal) {
        for child in self.reaper.children() {
            let _ = kill_process(child, signal);
        }
    }

    /// Every process that the app has, in any revision.
    pub fn processes(&self) -> Vec<Process> {
        platform::descendants(|_| true)
    }

    /// The last thing anteroom does. It blocks, since it also runs when there is no time for anything else.
    pub fn kill_everything(&self) {
        let deadline = std::time::Instant::now() + KILL_TIMEOUT;
        loop {
            self.reaper.reap();
            let left = self.processes();
            if left.is_empty() || std::time::Instant::now() > deadline {
                return;
            }
            for process in left {
                let _ = kill_process(process.pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Tree {
    pub fn processes(&self) -> Vec<Process> {
        let others: Vec<Pid> = self.reaper.children().into_iter().filter(|&child| child != self.leader).collect();
        platform::descendants(|process| match process.session {
            session if session == self.leader.as_raw_pid() => true,
            session if others.iter().any(|other| other.as_raw_pid() == session) => false,
            // An orphan in a session of its own. If it has wiped its environment too, it is ours only for lack of others.
            _ => process.variable(MARK).map_or(others.is_empty(), |mark| mark == self.mark),
        })
    }

    /// Each process gets the signal once, since many take a second one as an order to quit at once.
    fn signal(&self, processes: &[Process], signal: Signal) {
        let _ = kill_process_group(self.leader, signal);
        for process in processes.iter().filter(|process| process.group != self.leader.as_raw_pid()) {
            let _ = kill_process(process.pid, signal);
        }
    }
}

impl Child {
    pub fn tree(&self) -> Tree {
        self.tree.clone()
    }

    /// Cancel safe, but must not be called again once it has returned.
    pub async fn exited(&mut self) -> Exit {
        let status = (&mut self.status).await.ok();
        self.captures.iter().for_each(Capture::catch_up);
        let killed_by = status.and_then(WaitStatus::terminating_signal);
        let code = killed_by.map(Exit::code_for_signal).or(status.and_then(WaitStatus::exit_status)).unwrap_or(1);
        let signal = killed_by.or(Exit::signal_in_code(code));
        let oom_killed = signal == Some(Signal::KILL.as_raw())
            && self.oom_kills_before.zip(platform::oom_kills()).is_some_and(|(before, after)| after > before);
        Exit { code, signal, oom_killed, finished_at: SystemTime::now(), container: None, output: self.output.text() }
    }

    /// Whether the exit was the developer quitting the app with its own keys.
    pub fn was_quit(&self, exit: &Exit) -> bool {
        (exit.code == 0 || exit.signal == Some(Signal::INT.as_raw()))
            && self.pty.as_ref().is_some_and(|pty| pty.was_just_typed_at())
    }

    /// SIGTERM, then after `grace` SIGKILL. Resolves when every process has been reaped.
    pub async fn stop(self, grace: Duration) {
        let began = Instant::now();
        let mut processes = self.tree.processes();
        if !processes.is_empty() {
            self.tree.signal(&processes, Signal::TERM);
            self.tree.signal(&processes, Signal::CONT);
        }
        while !processes.is_empty() && began.elapsed() < grace.saturating_add(KILL_TIMEOUT) {
            sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(25))).await;
            // A process that changes parents between two reads of `/proc` is in neither, so an empty result is checked.
            processes =
                Some(self.tree.processes()).filter(|found| !found.is_empty()).unwrap_or_else(|| self.tree.processes());
            if !processes.is_empty() && began.elapsed() >= grace {
                self.tree.signal(&processes, Signal::KILL);
            }
        }
        self.captures.iter().for_each(Capture::catch_up);
    }
}
