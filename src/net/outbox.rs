//! Small writes, kept until the other runnable tasks have had their turn and then sent back to back.
//!
//! A burst of sends costs less than the same sends spread between requests: the kernel's code stays in the cache, and a
//! reader on another core is woken less often. No write waits for a timer or for more traffic.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, ErrorKind, IoSlice},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::{
    io::Errno,
    net::{SendFlags, Shutdown},
};
use tokio::{io::Interest, net::TcpStream, time::timeout};

/// A larger write is not worth its copy.
const MAX_WRITE_BYTES: usize = 4096;
const MAX_BATCH_BYTES: usize = 128 * 1024;
/// How long a dropped connection stays open for a peer that has not made room for its last bytes.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(5);

thread_local! {
    /// `None` on a thread where `send_in_batches` does not run.
    static OUTBOX: RefCell<Option<Outbox>> = const { RefCell::new(None) };
}

struct Outbox {
    /// The bytes of all writes, one after the other.
    bytes: Vec<u8>,
    /// Each with its length.
    writes: Vec<(Arc<Addressee>, usize)>,
    sender: Waker,
}

/// Only for a runtime with one thread, since this task and every connection have to stay with the thread's outbox.
pub async fn send_in_batches() {
    poll_fn(|cx| {
        OUTBOX.with_borrow_mut(|outbox| {
            outbox
                .get_or_insert_with(|| Outbox { bytes: Vec::new(), writes: Vec::new(), sender: cx.waker().clone() })
                .send();
        });
        Poll::Pending
    })
    .await
}

impl Outbox {
    fn send(&mut self) {
        let mut bytes = &self.bytes[..];
        for (addressee, length) in self.writes.drain(..) {
            let write;
            (write, bytes) = bytes.split_at(length);
            match addressee.send(write) {
                Ok([]) => addressee.is_owed.store(false, Relaxed),
                rest => {
                    *addressee.rest.lock() = rest.map(Vec::from);
                    if !addressee.has_settler.swap(true, Relaxed) {
                        tokio::spawn(addressee.settle_when_writable());
                    }
                }
            }
        }
        self.bytes.clear();
    }
}

/// A connection that writes can be posted to.
pub(super) struct Addressee {
    pub stream: TcpStream,
    /// Only a write that follows a read is posted. That is a request or the start of a response, which finds the
    /// kernel's buffer empty. The later pieces of a stream go out at once, so that a full buffer slows their writer.
    pub may_post: AtomicBool,
    /// The last write was told to wait.
    pub is_blocked: AtomicBool,
    /// A write was posted, and the kernel does not have all of it.
    is_owed: AtomicBool,
    /// Two such tasks would each take the other for the connection's owner.
    has_settler: AtomicBool,
    /// What the kernel had no room for, or why it refused.
    rest: Mutex<Result<Vec<u8>, Errno>>,
}

impl Addressee {
    pub fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            may_post: false.into(),
            is_blocked: false.into(),
            is_owed: false.into(),
            has_settler: false.into(),
            rest: Mutex::new(Ok(Vec::new())),
        }
    }

    /// Takes all of the bytes and returns their count, or takes none.
    pub fn post(self: &Arc<Self>, bufs: &[IoSlice<'_>]) -> Option<usize> {
        let length = bufs.iter().map(|buf| buf.len()).sum();
        if length > MAX_WRITE_BYTES || self.is_owed.load(Relaxed) {
            return None;
        }
        OUTBOX.with_borrow_mut(|outbox| {
            let outbox = outbox.as_mut()?;
            if outbox.bytes.len() + length > MAX_BATCH_BYTES {
                outbox.send();
            }
            if outbox.writes.is_empty() {
                outbox.sender.wake_by_ref();
            }
            bufs.iter().for_each(|buf| outbox.bytes.extend_from_slice(buf));
            outbox.writes.push((Arc::clone(self), length));
            self.is_owed.store(true, Relaxed);
            Some(length)
        })
    }

    /// Sends now what was posted. `Ok` means that the kernel has all of it. Any failure but `WouldBlock` is final.
    pub fn settle(&self) -> io::Result<()> {
        if !self.is_owed.load(Relaxed) {
            return Ok(());
        }
        OUTBOX.with_borrow_mut(|outbox| outbox.as_mut().map(Outbox::send));
        let mut rest = self.rest.lock();
        if let Ok(bytes) = &*rest {
            *rest = self.send(bytes).map(Vec::from);
        }
        if !rest.as_ref().map_err(|&error| error)?.is_empty() {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.is_owed.store(false, Relaxed);
        Ok(())
    }

    /// Resolves when the kernel has all that was posted, or has refused it for good.
    pub async fn settled(&self) {
        if self.settle().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            let _ = self.stream.async_io(Interest::WRITABLE, || self.settle()).await;
        }
    }

    /// Why a posted write failed, if one did.
    pub fn failure(&self) -> io::Result<()> {
        Ok(self.rest.lock().as_ref().map(drop).map_err(|&error| error)?)
    }

    /// Returns what the kernel had no room for.
    fn send<'a>(&self, mut bytes: &'a [u8]) -> Result<&'a [u8], Errno> {
        while !bytes.is_empty() {
            match rustix::net::send(&self.stream, bytes, SendFlags::NOSIGNAL) {
                Err(Errno::WOULDBLOCK) => break,
                Err(error) => {
                    // The writer has moved on. This wakes whoever reads, to learn of it.
                    let _ = rustix::net::shutdown(&self.stream, Shutdown::Both);
                    return Err(error);
                }
                Ok(sent) => bytes = &bytes[sent..],
            }
        }
        Ok(bytes)
    }

    /// For a peer that sends requests and does not read the answers.
    async fn settle_when_writable(self: Arc<Self>) {
        loop {
            let is_orphan = Arc::strong_count(&self) == 1;
            if timeout(ORPHAN_TIMEOUT, self.settled()).await.is_ok() || is_orphan {
                return self.has_settler.store(false, Relaxed);
            }
        }
    }
}
