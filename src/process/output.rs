//! A child's output: passed through, remembered, and shown to whoever waits on a deploy.

use std::{io, os::fd::OwnedFd, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{net::unix::pipe::Receiver, sync::broadcast};
use tokio_util::task::AbortOnDropHandle;

use super::tail::Tail;
use crate::telemetry::{Sink, metrics::Dropped};

const PIECE: usize = 16 * 1024;
/// A pipe holds at most 1 MiB. More than that after an exit comes from a descendant that lives on.
const MAX_PIECES_AT_EXIT: usize = 1024 * 1024 / PIECE;
const FOLLOWER_BACKLOG: usize = 256;

/// The output of one replica, across its restarts.
pub struct Output {
    tail: Mutex<Tail>,
    followers: broadcast::Sender<Bytes>,
}

impl Output {
    /// Replicas of one revision share their followers.
    pub fn new(followers: broadcast::Sender<Bytes>) -> Arc<Self> {
        Arc::new(Self { tail: Mutex::default(), followers })
    }

    pub fn followers() -> broadcast::Sender<Bytes> {
        broadcast::Sender::new(FOLLOWER_BACKLOG)
    }

    pub fn text(&self) -> String {
        self.tail.lock().text()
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
    sink: &'static Sink,
    output: Arc<Output>,
}

impl Capture {
    pub fn start(fd: OwnedFd, sink: &'static Sink, output: &Arc<Output>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        let source = Arc::new(Source { fd: Receiver::from_owned_fd_unchecked(fd)?, sink, output: Arc::clone(output) });
        let reader = Arc::clone(&source);
        let task = tokio::spawn(async move {
            while reader.fd.readable().await.is_ok() {
                match reader.fd.try_io(|| reader.pass_on()) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    Ok(0) | Err(_) => return,
                    Ok(_) => {}
                }
                reader.sink.keep_pace().await;
                // An app that floods its output must not starve the requests on this thread.
                tokio::task::yield_now().await;
            }
        });
        Ok(Self { source, _task: AbortOnDropHandle::new(task) })
    }

    /// Takes all that has been written so far, without waiting for more.
    pub fn catch_up(&self) {
        let _ = (0..MAX_PIECES_AT_EXIT).find(|_| !matches!(self.source.pass_on(), Ok(1..)));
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
        self.sink.write(piece, Dropped::AppOutput);
        if self.output.followers.receiver_count() > 0 {
            let _ = self.output.followers.send(Bytes::copy_from_slice(piece));
        }
        Ok(count)
    }
}
