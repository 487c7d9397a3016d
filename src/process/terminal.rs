//! Lending the developer's terminal to the app.
//!
//! Each child gets a pseudo-terminal of its own, so that it is never stopped for reading the real one. Keys go to the
//! newest child, except Ctrl-C, which stays with anteroom so that requests can finish first.

use std::{
    io::{self, IsTerminal},
    os::fd::OwnedFd,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    fs::{Mode, OFlags},
    io::{FdFlags, fcntl_setfd},
    process::getpgrp,
    pty::{self, OpenptFlags},
    stdio::{stdin, stdout},
    termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios},
};
use tokio::signal::unix::{SignalKind, signal};
use tracing::debug;

use crate::telemetry::{Sink, metrics::Dropped};

/// An exit this soon after a key counts as the answer to it.
const QUIT_WINDOW: Duration = Duration::from_secs(3);

pub struct Terminal {
    /// Set while we read the keyboard.
    original: Mutex<Option<Termios>>,
    /// Oldest first.
    children: Mutex<Vec<Weak<Pty>>>,
}

pub struct Pty {
    master: OwnedFd,
    last_key: Mutex<Option<Instant>>,
}

impl Terminal {
    /// `None` when there is no terminal to lend.
    pub fn take() -> io::Result<Option<&'static Self>> {
        if !stdin().is_terminal() && !stdout().is_terminal() {
            return Ok(None);
        }
        let original = is_foreground().then(|| termios::tcgetattr(stdin())).transpose()?;
        let has_keyboard = original.is_some();
        let terminal = crate::forever(Self { original: Mutex::new(original), children: Mutex::default() });
        let mut resized = signal(SignalKind::window_change())?;
        let mut continued = signal(SignalKind::from_raw(libc::SIGCONT))?;
        if has_keyboard {
            std::thread::Builder::new().name("keyboard".into()).spawn(|| terminal.relay_keys())?;
            terminal.pass_keys_raw();
        }
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = resized.recv() => terminal.fit_children(),
                    // The shell puts its own modes back while we are suspended.
                    _ = continued.recv() => terminal.pass_keys_raw(),
                }
            }
        });
        Ok(Some(terminal))
    }

    fn fit_children(&self) {
        for pty in self.children.lock().iter().filter_map(Weak::upgrade) {
            pty.fit();
        }
    }

    /// Echo and line editing become the business of the child's terminal.
    fn pass_keys_raw(&self) {
        if let Some(mut modes) = self.original.lock().clone().filter(|_| is_foreground()) {
            modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::IEXTEN;
            modes.input_modes -= InputModes::ICRNL;
            modes.special_codes[SpecialCodeIndex::VMIN] = 1;
            modes.special_codes[SpecialCodeIndex::VTIME] = 0;
            set_modes(&modes);
        }
    }

    pub fn restore(&self) {
        if let Some(original) = self.original.lock().take().filter(|_| is_foreground()) {
            set_modes(&original);
        }
        if stdout().is_terminal() {
            // An app that was killed leaves its colours, mouse reports and other screen on, and the cursor hidden.
            Sink::stdout().write(b"\x1b[0m\x1b[?25h\x1b[?47;1000;1002;1003;1006;2004l", Dropped::LogLine);
        }
    }

    /// Returns the child's side too.
    pub(super) fn open_pty(&self) -> io::Result<(Arc<Pty>, OwnedFd)> {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
        fcntl_setfd(&master, FdFlags::CLOEXEC)?;
        pty::grantpt(&master)?;
        pty::unlockpt(&master)?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let childs_side = rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?;
        if let Some(original) = &*self.original.lock() {
            termios::tcsetattr(&childs_side, OptionalActions::Now, original)?;
        }
        let pty = Arc::new(Pty { master, last_key: Mutex::default() });
        // It is fitted under the lock, so that no resize falls between this and its joining the others.
        let mut children = self.children.lock();
        pty.fit();
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&pty));
        Ok((pty, childs_side))
    }

    fn relay_keys(&self) {
        let mut keys = [0; 1024];
        while let Ok(count @ 1..) = rustix::io::retry_on_intr(|| rustix::io::read(stdin(), &mut keys)) {
            if let Some(pty) = self.children.lock().iter().rev().find_map(Weak::upgrade) {
                *pty.last_key.lock() = Some(Instant::now());
                // The write fails once the buffer of the app's terminal is full.
                if let Err(error) = rustix::io::write(&pty.master, &keys[..count]) {
                    debug!("dropping keys that the app does not read: {error}");
                }
            }
        }
    }
}

fn set_modes(modes: &Termios) {
    if let Err(error) = termios::tcsetattr(stdin(), OptionalActions::Now, modes) {
        debug!("cannot set the terminal's modes: {error}");
    }
}

/// A background job is stopped if it reads the terminal or changes its modes.
fn is_foreground() -> bool {
    termios::tcgetpgrp(stdin()) == Ok(getpgrp())
}

impl Pty {
    fn fit(&self) {
        if let Ok(size) = termios::tcgetwinsize(stdout()).or_else(|_| termios::tcgetwinsize(stdin()))
            && let Err(error) = termios::tcsetwinsize(&self.master, size)
        {
            debug!("cannot resize the app's terminal: {error}");
        }
    }

    pub fn reader(&self) -> io::Result<OwnedFd> {
        self.master.try_clone()
    }

    pub fn was_just_typed_at(&self) -> bool {
        self.last_key.lock().is_some_and(|key| key.elapsed() < QUIT_WINDOW)
    }
}
