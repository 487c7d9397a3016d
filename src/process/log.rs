//! The recent output of all of a revision's processes, for whoever reads or follows it.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::broadcast;

const KEPT_BYTES: usize = 128 * 1024;
/// In pieces of output. A follower that falls further behind misses some.
const FOLLOWER_BACKLOG: usize = 256;

#[derive(Default)]
pub struct Log {
    kept: Mutex<VecDeque<u8>>,
    /// Only the followers keep it, since a log outlasts its revision's processes and the channel is not small.
    followers: Mutex<Weak<broadcast::Sender<Bytes>>>,
}

pub struct Follower {
    pub output: broadcast::Receiver<Bytes>,
    _channel: Arc<broadcast::Sender<Bytes>>,
}

impl Log {
    pub(super) fn push(&self, piece: &[u8]) {
        let (mut kept, end) = (self.kept.lock(), &piece[piece.len().saturating_sub(KEPT_BYTES)..]);
        let excess = (kept.len() + end.len()).saturating_sub(KEPT_BYTES);
        kept.drain(..excess);
        kept.extend(end);
        if self.followers.lock().upgrade().is_some_and(|channel| channel.send(Bytes::copy_from_slice(piece)).is_err()) {
            tracing::debug!("the last follower of the output has just left");
        }
    }

    /// What has been kept, from the start of a line on, and all that comes after it.
    pub fn read(&self) -> (Bytes, Follower) {
        let mut kept = self.kept.lock();
        let kept = kept.make_contiguous();
        let first_line = memchr::memchr(b'\n', kept).filter(|end| kept.len() == KEPT_BYTES && end + 1 < kept.len());
        (Bytes::copy_from_slice(&kept[first_line.map_or(0, |end| end + 1)..]), self.follow())
    }

    pub fn follow(&self) -> Follower {
        let mut followers = self.followers.lock();
        let channel = followers.upgrade().unwrap_or_else(|| Arc::new(broadcast::Sender::new(FOLLOWER_BACKLOG)));
        *followers = Arc::downgrade(&channel);
        Follower { output: channel.subscribe(), _channel: channel }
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
        let (kept, mut following) = log.read();
        log.push(b"next");
        assert!(kept.starts_with(b"000086893\n") && kept.ends_with(b"000099999\n") && kept.len() <= KEPT_BYTES);
        assert_eq!(following.output.try_recv().unwrap(), "next");
    }
}
