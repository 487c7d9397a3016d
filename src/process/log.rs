//! The recent output of all of a revision's processes, for whoever reads or follows it.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{sync::broadcast, task::coop::unconstrained};

use super::ring::Ring;

const KEPT_BYTES: usize = 128 * 1024;
/// In pieces of output. A follower that falls further behind misses some.
const FOLLOWER_BACKLOG: usize = 256;
const SKIPPED: &str = "\n[some output was skipped]\n";

#[derive(Default)]
pub struct Log {
    kept: Mutex<Ring<KEPT_BYTES>>,
    /// Only the followers keep it, since a log outlasts its revision's processes and the channel is not small.
    followers: Mutex<Weak<broadcast::Sender<Bytes>>>,
}

pub struct Follower {
    pieces: broadcast::Receiver<Bytes>,
    /// Keeps the channel open, so lagging is the only way in which receiving can fail.
    _channel: Arc<broadcast::Sender<Bytes>>,
}

impl Follower {
    /// The next piece of output, or a line that stands for those that were missed. Cancel safe.
    pub async fn next(&mut self) -> Bytes {
        self.pieces.recv().await.unwrap_or_else(|_lagged| SKIPPED.into())
    }

    /// The pieces that have come so far. Their number is bounded, however fast the app prints.
    pub fn into_backlog(mut self) -> Vec<Bytes> {
        let count = self.pieces.len().min(FOLLOWER_BACKLOG + 1);
        std::iter::from_fn(|| unconstrained(self.next()).now_or_never()).take(count).collect()
    }
}

impl Log {
    pub(super) fn push(&self, piece: &[u8]) {
        // The lock is held until the piece is sent, so that a new reader gets each piece exactly once.
        let mut kept = self.kept.lock();
        kept.push(piece);
        if let Some(channel) = self.followers.lock().upgrade()
            && channel.send(Bytes::copy_from_slice(piece)).is_err()
        {
            tracing::debug!("the last follower of the output has just left");
        }
    }

    /// What has been kept, from the start of a line on, and all that comes after it.
    pub fn read(&self) -> (Bytes, Follower) {
        let mut kept = self.kept.lock();
        let kept = kept.bytes();
        let first_line = memchr::memchr(b'\n', kept).filter(|end| kept.len() == KEPT_BYTES && end + 1 < kept.len());
        (Bytes::copy_from_slice(&kept[first_line.map_or(0, |end| end + 1)..]), self.follow())
    }

    pub fn follow(&self) -> Follower {
        let mut followers = self.followers.lock();
        let channel = followers.upgrade().unwrap_or_else(|| Arc::new(broadcast::Sender::new(FOLLOWER_BACKLOG)));
        *followers = Arc::downgrade(&channel);
        Follower { pieces: channel.subscribe(), _channel: channel }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_whole_lines_up_to_its_limit_and_a_follower_gets_the_rest() {
        let log = Log::default();
        for number in 0..100_000 {
            log.push(format!("{number:09}\n").as_bytes());
        }
        let (kept, following) = log.read();
        log.push(b"next");
        assert!(kept.starts_with(b"000086893\n") && kept.ends_with(b"000099999\n") && kept.len() <= KEPT_BYTES);
        assert_eq!(following.into_backlog(), ["next"]);
    }

    #[tokio::test]
    async fn a_follower_that_falls_behind_is_told_of_the_gap() {
        let log = Log::default();
        let mut waiting = log.follow();
        let leaving = log.follow();
        log.push(b"missed");
        for _ in 0..FOLLOWER_BACKLOG {
            log.push(b"kept");
        }
        assert_eq!([waiting.next().await, waiting.next().await], [SKIPPED, "kept"]);
        assert_eq!(leaving.into_backlog(), [&[SKIPPED][..], &["kept"; FOLLOWER_BACKLOG]].concat());
    }
}
