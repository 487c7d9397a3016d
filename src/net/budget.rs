//! The budget for all bytes that requests hold in memory.
//!
//! A peer decides when a buffer fills, and bytes that have arrived cannot be refused. So a request is charged up front
//! for the most that it can come to hold, and flow control keeps it within that.

use std::sync::atomic::{
    AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};

use tokio::sync::Notify;

const KIB: usize = 1024;
const MIB: usize = KIB * KIB;
/// More than the kernel buffers for a peer that does not read. A socket that has delivered this much has a live reader.
const KERNEL_BUFFERS: u64 = 6 * MIB as u64;

/// The process's. Its limit is set once, at the start.
pub static BUDGET: Budget = Budget::new(usize::MAX);

pub struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
    bulk_bodies: AtomicUsize,
    waiters: AtomicUsize,
    released: Notify,
    wanted: Notify,
}

/// Large uploads stop short of the limit, so that a crowd of stalled ones leaves room for other requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Normal,
    Low,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Exhausted;

impl Budget {
    pub const fn new(limit: usize) -> Self {
        Self {
            limit: AtomicUsize::new(limit),
            used: AtomicUsize::new(0),
            bulk_bodies: AtomicUsize::new(0),
            waiters: AtomicUsize::new(0),
            released: Notify::const_new(),
            wanted: Notify::const_new(),
        }
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Whether there is room for what is merely useful.
    pub fn is_ample(&self) -> bool {
        self.used() < self.limit() / 2
    }

    /// Resolves when memory is short, for whoever holds some that it could give up. Each charge that asks for more
    /// wakes only the one that has waited longest, so the oldest idle connections go first, and no more than are needed.
    pub async fn shortage(&self) {
        while self.is_ample() {
            self.wanted.notified().await;
        }
    }

    /// The most to read at once from a socket that has delivered `so_far` bytes. Large reads cost less CPU for each byte,
    /// but a stalled body holds two of them. A request is charged for the smallest size, and all large bodies share a
    /// fixed allowance beyond that.
    pub fn read_size(&self, so_far: u64) -> usize {
        let bodies = self.bulk_bodies.load(Relaxed).max(1);
        let share = |allowance: usize| (self.limit() / 16).min(allowance) / bodies;
        let size = if so_far > KERNEL_BUFFERS && bodies <= 64 {
            share(16 * MIB).clamp(16 * KIB, 256 * KIB)
        } else {
            share(4 * MIB).clamp(16 * KIB, 64 * KIB)
        };
        // hyper doubles its buffer after a read that fills it, and a segment on loopback is just under 64 KiB.
        (1 << size.ilog2()) / 128 * 127
    }

    /// Counts a body towards `read_size` until the result is dropped.
    pub fn bulk_body(&'static self) -> BulkBody {
        self.bulk_bodies.fetch_add(1, Relaxed);
        BulkBody(self)
    }

    /// An empty one.
    pub fn charge(&'static self) -> Charge {
        Charge { budget: self, bytes: AtomicUsize::new(0) }
    }

    fn note_demand(&self) {
        if !self.is_ample() {
            self.wanted.notify_one();
        }
    }

    fn release(&self, bytes: usize) {
        self.used.fetch_sub(bytes, SeqCst);
        if self.waiters.load(SeqCst) > 0 {
            self.released.notify_waiters();
        }
    }
}

pub struct BulkBody(&'static Budget);

impl Drop for BulkBody {
    fn drop(&mut self) {
        self.0.bulk_bodies.fetch_sub(1, Relaxed);
    }
}

/// A part of a budget, given back on drop.
pub struct Charge {
    budget: &'static Budget,
    bytes: AtomicUsize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// For bytes that are in memory whether or not they fit. An overdraft holds back later requests.
    pub fn set(&self, bytes: usize) {
        let before = self.bytes.swap(bytes, Relaxed);
        if bytes > before {
            self.budget.used.fetch_add(bytes - before, SeqCst);
            self.budget.note_demand();
        } else if bytes < before {
            self.budget.release(before - bytes);
        }
    }

    /// Grows to at least this size.
    pub fn try_grow(&self, bytes: usize, priority: Priority) -> Result<(), Exhausted> {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes()) else { return Ok(()) };
        let limit = self.budget.limit();
        let limit = if priority == Priority::Low { limit - limit / 8 } else { limit };
        let fits = |used: usize| used.checked_add(more).filter(|&used| used <= limit);
        let grown = self.budget.used.fetch_update(SeqCst, SeqCst, fits);
        self.budget.note_demand();
        grown.map_err(|_| Exhausted)?;
        self.bytes.fetch_add(more, Relaxed);
        Ok(())
    }

    /// Waits for room. Cancel safe.
    pub async fn grow(&self, bytes: usize, priority: Priority) {
        struct Waiting(&'static Budget);
        impl Drop for Waiting {
            fn drop(&mut self) {
                self.0.waiters.fetch_sub(1, SeqCst);
            }
        }
        self.budget.waiters.fetch_add(1, SeqCst);
        let _waiting = Waiting(self.budget);
        loop {
            let released = self.budget.released.notified();
            if self.try_grow(bytes, priority).is_ok() {
                return;
            }
            released.await;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn uploads_leave_an_eighth_and_a_waiter_gets_what_is_given_back() {
        let budget = crate::forever(Budget::new(800));
        let [upload, small, waiter] = [(); 3].map(|()| budget.charge());
        assert_eq!(upload.try_grow(701, Priority::Low), Err(Exhausted));
        assert_eq!(upload.try_grow(700, Priority::Low), Ok(()));
        assert_eq!(small.try_grow(100, Priority::Normal), Ok(()));
        let mut waiting = Box::pin(waiter.grow(150, Priority::Normal));
        drop(small);
        assert_eq!((&mut waiting).now_or_never(), None);
        upload.set(650);
        assert_eq!((waiting.now_or_never(), budget.used()), (Some(()), 800));
        drop((upload, waiter));
        assert_eq!((budget.used(), budget.waiters.load(SeqCst)), (0, 0));
    }

    #[test]
    fn each_charge_past_half_asks_one_idle_holder_to_give_way_the_oldest_first() {
        let budget = crate::forever(Budget::new(800));
        let (mut idle, busy) = ([(); 3].map(|()| Box::pin(budget.shortage())), budget.charge());
        let mut is_asked = |index: usize| (&mut idle[index]).now_or_never().is_some();
        assert_eq!([0, 1, 2].map(&mut is_asked), [false; 3]);
        busy.set(399);
        assert_eq!([0, 1, 2].map(&mut is_asked), [false; 3]);
        busy.set(400);
        assert_eq!([0, 1, 2].map(&mut is_asked), [true, false, false]);
        assert_eq!(busy.try_grow(801, Priority::Normal), Err(Exhausted));
        assert_eq!([1, 2].map(&mut is_asked), [true, false]);
    }

    #[test]
    fn reads_shrink_as_large_bodies_multiply() {
        let budget = crate::forever(Budget::new(1 << 30));
        for (count, kib) in [(0, [64, 256]), (64, [64, 256]), (65, [32, 32]), (129, [16, 16]), (10_000, [16, 16])] {
            let _bodies: Vec<_> = (0..count).map(|_| budget.bulk_body()).collect();
            assert_eq!([0, 1 << 30].map(|so_far| budget.read_size(so_far)), kib.map(|kib| kib * 1016), "{count}");
        }
    }
}
