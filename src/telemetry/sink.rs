//! Standard output and error behind a bounded buffer, so that a reader who stalls never stalls a request.

use std::{
    os::fd::BorrowedFd,
    sync::LazyLock,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use tokio::sync::Notify;

use super::metrics::{Dropped, metrics};

const CAPACITY: usize = 1024 * 1024;
/// The app's output stops here, which leaves room for log lines however much the app prints.
const PACED_CAPACITY: usize = 64 * 1024;
/// A reader that takes nothing for this long is blocked, not slow.
const STALL: Duration = Duration::from_secs(1);
/// Small enough that a slow terminal still shows progress within `STALL`.
const PIECE: usize = 16 * 1024;
/// After a short write the next lines are left to gather, or each would cost a switch to the writer's thread.
const GATHERING: Duration = Duration::from_millis(1);

pub struct Sink {
    target: BorrowedFd<'static>,
    state: Mutex<State>,
    changed: Condvar,
    progressed: Notify,
}

#[derive(Default)]
struct State {
    pending: Vec<u8>,
    has_writer: bool,
    /// When the writer last got anywhere, while it has something to write.
    writing_since: Option<Instant>,
}

impl Sink {
    fn new(target: BorrowedFd<'static>) -> Self {
        Self { target, state: Mutex::default(), changed: Condvar::new(), progressed: Notify::new() }
    }

    pub fn stderr() -> &'static Self {
        static STDERR: LazyLock<Sink> = LazyLock::new(|| Sink::new(rustix::stdio::stderr()));
        &STDERR
    }

    /// The same sink as `stderr` when both are one file, which keeps their lines in order.
    pub fn stdout() -> &'static Self {
        static STDOUT: LazyLock<Option<Sink>> = LazyLock::new(|| {
            let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
            let stdout = rustix::stdio::stdout();
            (identity(stdout) != identity(rustix::stdio::stderr())).then(|| Sink::new(stdout))
        });
        STDOUT.as_ref().unwrap_or_else(Self::stderr)
    }

    /// Never waits: what does not fit is dropped whole, and counted.
    pub fn write(&'static self, bytes: &[u8], kind: Dropped) {
        let mut state = self.state.lock();
        state.has_writer =
            state.has_writer || std::thread::Builder::new().name("output".into()).spawn(|| self.run()).is_ok();
        let capacity = if kind == Dropped::AppOutput { CAPACITY / 2 } else { CAPACITY };
        if state.pending.len() + bytes.len() > capacity {
            return metrics().dropped(kind, 1);
        }
        state.pending.extend_from_slice(bytes);
        self.changed.notify_all();
    }

    /// Waits for a slow reader, so that the app's output is not lost, but not for a blocked one.
    pub async fn keep_pace(&self) {
        loop {
            let progressed = self.progressed.notified();
            let give_up = match &*self.state.lock() {
                state if state.pending.len() < PACED_CAPACITY => return,
                state => state.writing_since.unwrap_or_else(Instant::now) + STALL,
            };
            if tokio::time::timeout_at(give_up.into(), progressed).await.is_err() {
                return;
            }
        }
    }

    /// Blocks until both streams are written out, or for a bounded time.
    pub fn flush_all() {
        let deadline = Instant::now() + STALL;
        for sink in [Self::stdout(), Self::stderr()] {
            let busy = |state: &mut State| state.writing_since.is_some() || !state.pending.is_empty();
            sink.changed.wait_while_until(&mut sink.state.lock(), busy, deadline);
        }
    }

    fn run(&self) {
        // Two buffers take turns, so that neither has to grow anew for each batch.
        let mut batch = Vec::new();
        loop {
            {
                let mut state = self.state.lock();
                state.writing_since = None;
                self.changed.notify_all();
                self.changed.wait_while(&mut state, |state| state.pending.is_empty());
                state.writing_since = Some(Instant::now());
                std::mem::swap(&mut state.pending, &mut batch);
            }
            for piece in batch.chunks(PIECE) {
                self.progressed.notify_waiters();
                // A closed stream is nobody's concern: there is no place left to report it.
                let _ = write_patiently(self.target, piece);
                self.state.lock().writing_since = Some(Instant::now());
            }
            if batch.len() < PIECE {
                std::thread::sleep(GATHERING);
            }
            batch.clear();
            batch.shrink_to(PACED_CAPACITY);
        }
    }
}

/// Another program that shares the descriptor may have made it non-blocking.
fn write_patiently(target: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(target, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::WOULDBLOCK | Errno::INTR) => std::thread::sleep(Duration::from_millis(2)),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
