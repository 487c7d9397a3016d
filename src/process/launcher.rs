//! Starting processes, and killing what is left of them at the end.

use std::{
    ffi::OsStr,
    io::{self, IsTerminal},
    os::fd::{BorrowedFd, OwnedFd},
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    io::Errno,
    process::{Pid, Signal},
    stdio::{stderr, stdin, stdout},
};

use super::{
    Child, KILL_TIMEOUT, MARK, Output, Spec, Terminal, Tree, child::Streams, oom::OtherKills, output::Capture,
    reaper::Reaper, send_signal, sessions::Sessions, stream::Stream,
};
use crate::{
    health::StartError,
    net::Descriptors,
    platform::{self, Process},
    telemetry::Sink,
};

/// What systemd tells anteroom alone. An app that saw them would report for the whole service.
const SYSTEMD_VARIABLES: &[&str] = &["NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "LISTEN_FDNAMES"];

/// What the app's standard input is.
#[derive(Clone, Copy)]
pub enum Console {
    Terminal(&'static Terminal),
    Inherited,
    /// The keyboard belongs to another command. The input stays open all the same, since some servers exit at its end.
    Silent,
}

pub struct Launcher {
    reaper: &'static Reaper,
    sessions: &'static Sessions,
    console: Console,
    /// Held throughout a start, so that no child inherits descriptors that are being made for another.
    starts: Mutex<u64>,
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

/// Every method blocks on the kernel.
impl Launcher {
    pub fn start(console: Console) -> io::Result<&'static Self> {
        let (sessions, reaper) = Sessions::start()?;
        Ok(crate::forever(Self { reaper, sessions, console, starts: Mutex::default() }))
    }

    pub fn spawn(
        &'static self,
        spec: &Spec,
        port: u16,
        variables: &[(&str, String)],
        output: &Arc<Output>,
    ) -> io::Result<Child> {
        let mut starts = self.starts.lock();
        let mut command = spec.command(port);
        command.envs(variables.iter().cloned());
        output.forget();
        let streams = self.connect_streams(&mut command, output)?;
        let terminal = [stdin(), stdout()].into_iter().find(|stream| streams.pty.is_some() && stream.is_terminal());
        self.launch(command, terminal, streams, &mut starts)
    }

    /// Runs a shell command of the user's on anteroom's own standard streams.
    pub fn spawn_script(&'static self, script: &OsStr, variable: (&str, &str)) -> io::Result<Child> {
        let mut command = Command::new("sh");
        command.arg("-c").arg(script).envs([variable]);
        self.launch(command, None, Streams::default(), &mut self.starts.lock())
    }

    fn launch(
        &'static self,
        mut command: Command,
        terminal: Option<BorrowedFd<'static>>,
        streams: Streams,
        starts: &mut u64,
    ) -> io::Result<Child> {
        *starts += 1;
        let mark = format!("{}{starts}", self.sessions.prefix);
        command.env(MARK, &mark);
        for name in SYSTEMD_VARIABLES {
            command.env_remove(name);
        }
        platform::detach(&mut command, terminal, Descriptors::get().inherited_limit());
        let other_kills = OtherKills(self.sessions.oom_kills());
        // Held until the new session is listed, or a search for another start's orphans could take it for one.
        let mut sessions = self.sessions.leaders.lock();
        let (leader, status) = self.reaper.spawn(&mut command)?;
        sessions.push(leader);
        self.sessions.watchdog.watch(leader);
        Ok(Child::new(Tree { leader, mark, sessions: self.sessions }, status, streams, other_kills))
    }

    /// Each of the child's streams is a terminal where ours is one. Otherwise output is piped.
    fn connect_streams(&self, command: &mut Command, output: &Arc<Output>) -> io::Result<Streams> {
        let (pty, terminal) = match self.console {
            Console::Terminal(terminal) => Some(terminal.open_pty()?).unzip(),
            Console::Inherited | Console::Silent => (None, None),
        };
        let mut captures = Vec::new();
        if let Some(pty) = &pty {
            let screen = if stdout().is_terminal() { Stream::Stdout } else { Stream::Stderr };
            captures.push(Capture::start(pty.reader()?, screen, output)?);
        }
        let mut connect = |is_terminal: bool, stream| match &terminal {
            Some(terminal) if is_terminal => terminal.try_clone(),
            _ => {
                let (reader, writer) = io::pipe()?;
                captures.push(Capture::start(reader.into(), stream, output)?);
                Ok(OwnedFd::from(writer))
            }
        };
        let out = connect(stdout().is_terminal(), Stream::Stdout)?;
        let is_merged = std::ptr::eq(Sink::stdout(), Sink::stderr());
        let err = if is_merged { out.try_clone()? } else { connect(stderr().is_terminal(), Stream::Stderr)? };
        command.stdout(out).stderr(err);
        let mut input = None;
        match (terminal, self.console) {
            (Some(terminal), _) if stdin().is_terminal() => drop(command.stdin(terminal)),
            (_, Console::Silent) => {
                let (reader, writer) = io::pipe()?;
                command.stdin(reader);
                input = Some(writer);
            }
            _ => {}
        }
        Ok(Streams { pty, _input: input, captures, output: Some(Arc::clone(output)) })
    }

    /// To the main process of each start.
    pub fn forward(&self, signal: Signal) {
        let sessions = self.sessions.leaders.lock().clone();
        for pid in sessions.into_iter().filter(|&pid| self.reaper.is_running(pid)) {
            send_signal(pid, signal);
        }
    }

    /// Every process that the app has, in any revision.
    pub fn processes(&self) -> Vec<Process> {
        platform::descendants(|process| self.sessions.owns(process, None))
    }

    /// The processes of the starts with these main processes, and any that has left its session, as a debugger's
    /// adapter does.
    pub fn processes_of(&self, leaders: &[Pid]) -> Vec<Process> {
        let mut others = self.sessions.leaders.lock().clone();
        others.retain(|session| !leaders.contains(session));
        platform::descendants(|it| {
            self.sessions.owns(it, None) && !it.session.is_some_and(|session| others.contains(&session))
        })
    }

    /// The last thing that anteroom does. No process starts after it.
    pub fn kill_everything(&self) {
        std::mem::forget(self.starts.lock());
        let deadline = Instant::now() + KILL_TIMEOUT;
        let mut left = self.processes();
        while !left.is_empty() && Instant::now() < deadline {
            for process in &left {
                send_signal(process.pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(1));
            // A dying process no longer shows its mark, so those that were found once are followed to their end.
            left = platform::descendants(|it| {
                left.iter().any(|known| known.pid == it.pid) || self.sessions.owns(it, None)
            });
            self.reaper.reap();
        }
        self.sessions.watchdog.dismiss(deadline);
    }
}
