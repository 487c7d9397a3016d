//! A child's output: passed through, remembered, and added to its revision's log.

use std::{io, os::fd::OwnedFd, sync::Arc};

use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;
use tokio_util::task::AbortOnDropHandle;

use super::{Log, repeats::Repeats, stream::Stream, tail::Tail};
use crate::telemetry::metrics::Dropped;

const PIECE: usize = 16 * 1024;
/// A pipe holds at most 1 MiB. More than that after an exit comes from a descendant that lives on.
const MAX_PIECES_AT_EXIT: usize = 1024 * 1024 / PIECE;

fn show(stream: Stream, bytes: &[u8]) {
    stream.sink().write(bytes, Dropped::AppOutput);
}

/// The output of one replica, across its restarts.
pub struct Output {
    tail: Mutex<Tail>,
    repeats: Mutex<Repeats>,
    log: Arc<Log>,
}

impl Output {
    pub fn new(log: Arc<Log>) -> Arc<Self> {
        Arc::new(Self { tail: Mutex::default(), repeats: Mutex::default(), log })
    }

    pub fn text(&self) -> String {
        self.tail.lock().text()
    }

    /// Before each start. After a crash, output is held back for as long as it is the same as the last time.
    pub fn begin_run(&self, after_crash: bool) {
        self.repeats.lock().begin_run(after_crash);
    }

    /// Whether all of this run's output was held back, and is all that the last run printed.
    pub fn is_repeat(&self) -> bool {
        self.repeats.lock().is_repeat()
    }

    pub fn release(&self) {
        self.repeats.lock().release(show);
    }

    pub(super) fn forget(&self) {
        *self.tail.lock() = Tail::default();
    }
}

/// Reads one pipe or terminal of a child until dropped.
pub struct Capture {
    source: Arc<Source>,
    _task: AbortOnDropHandle<()>,
}

struct Source {
    fd: Receiver,
    stream: Stream,
    output: Arc<Output>,
}

impl Capture {
    pub(super) fn start(fd: OwnedFd, stream: Stream, output: &Arc<Output>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        let source =
            Arc::new(Source { fd: Receiver::from_owned_fd_unchecked(fd)?, stream, output: Arc::clone(output) });
        let reader = Arc::clone(&source);
        let task = tokio::spawn(async move {
            while reader.fd.readable().await.is_ok() {
                match reader.fd.try_io(|| reader.pass_on()) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    Ok(0) | Err(_) => return,
                    Ok(_) => {}
                }
                stream.sink().keep_pace().await;
                // An app that floods its output must not starve the requests on this thread.
                tokio::task::yield_now().await;
            }
        });
        Ok(Self { source, _task: AbortOnDropHandle::new(task) })
    }

    /// Takes all that has been written so far, without waiting for more.
    pub fn catch_up(&self) {
        for _ in 0..MAX_PIECES_AT_EXIT {
            // An empty pipe gives an error, and so does a terminal whose child has gone.
            let Ok(1..) = self.source.pass_on() else { return };
        }
    }
}

impl Source {
    fn pass_on(&self) -> io::Result<usize> {
        let mut piece = [0; PIECE];
        // Taken before the read, so that two readers cannot swap their pieces.
        let mut tail = self.output.tail.lock();
        let count = rustix::io::read(&self.fd, &mut piece)?;
        let piece = &piece[..count];
        tail.push(piece);
        self.output.repeats.lock().push(self.stream, piece, show);
        self.output.log.push(piece);
        Ok(count)
    }
}
