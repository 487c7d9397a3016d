//! One counter of the bytes that connections and requests hold, and the buffers that it lends.
//!
//! Work that has begun never waits for memory, since only its end frees any. It goes on in ever smaller pieces as the
//! budget fills. New work waits in one line once there is no room, and is refused once the budget is full.

use std::{
    ops::Deref,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
    time::Duration,
};

use bytes::{BufMut, Bytes};
use parking_lot::Mutex;
use rustix::buffer::{SpareCapacity, spare_capacity};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

const KIB: usize = 1024;
/// What may be read however full the budget is. It holds a probe's head.
pub const MIN_READ: usize = 2 * KIB;
/// One TLS record or HTTP/2 frame.
pub const USUAL_READ: usize = 16 * KIB;
const MAX_READ: usize = 256 * KIB;
/// A buffer that flows is given back at once, so more than this in all of them means that some peers have stalled.
const AMPLE_BUFFERS: usize = 8 * KIB * KIB;
/// A burst frees memory in milliseconds. A shortage that lasts this long is not worth waiting out.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub struct Budget {
    limit: usize,
    /// Where room ends. The last eighth is kept for small requests, so that they pass beside a crowd of stalled peers.
    high_water: usize,
    used: AtomicUsize,
    /// The part of `used` that is in buffers.
    lent: AtomicUsize,
    /// The part of `lent` that is kept on purpose, and so is no sign of a stall.
    kept: AtomicUsize,
    short_since: Mutex<Instant>,
    /// Only the first in line watches the counter, so that a release does not wake a crowd.
    line: tokio::sync::Mutex<()>,
    room: Notify,
    wanted: Notify,
}

impl Budget {
    pub fn new(limit: usize) -> &'static Self {
        let high_water = limit - limit / 8;
        let short_since = Mutex::new(Instant::now());
        crate::forever(Self {
            limit,
            high_water,
            used: AtomicUsize::default(),
            lent: AtomicUsize::default(),
            kept: AtomicUsize::default(),
            short_since,
            line: tokio::sync::Mutex::default(),
            room: Notify::default(),
            wanted: Notify::default(),
        })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn has_room(&self) -> bool {
        self.used() < self.high_water
    }

    pub fn is_full(&self) -> bool {
        self.used() >= self.limit
    }

    /// Whether a client may keep this much, which is already counted. Only what is small may use the last eighth.
    pub fn may_hold(&self, bytes: usize) -> bool {
        if bytes > USUAL_READ { self.has_room() } else { !self.is_full() }
    }

    /// Whether there is memory for what is merely useful, such as a larger window or a copy for a retry.
    pub fn is_ample(&self) -> bool {
        self.in_passing() < AMPLE_BUFFERS && self.has_room()
    }

    /// Bodies are buffered only within the first half, so that they never make other requests wait.
    pub fn free_of_half(&self) -> usize {
        (self.limit / 2).saturating_sub(self.used())
    }

    /// The most to read at once. Large reads cost less CPU for each byte, but a body that stalls holds its last one.
    pub fn read_size(&self) -> usize {
        let unstalled = (AMPLE_BUFFERS.saturating_sub(self.in_passing()) / 16).max(USUAL_READ);
        let share_of_room = self.high_water.saturating_sub(self.used()) / 16;
        1 << unstalled.min(share_of_room).clamp(MIN_READ, MAX_READ).ilog2()
    }

    /// Waits behind those who came earlier, until there is room or the shortage has proved to last. Cancel safe.
    pub async fn wait_for_room(&self) {
        let _first = self.line.lock().await;
        loop {
            let room = self.room.notified();
            if self.has_room() {
                return;
            }
            self.wanted.notify_one();
            let give_up = *self.short_since.lock() + MAX_WAIT;
            if give_up <= Instant::now() || timeout_at(give_up, room).await.is_err() {
                return;
            }
        }
    }

    /// Resolves when there is no room, for a connection that could give its memory up. They are asked one after the
    /// other, so the one that has been idle for longest goes first.
    pub async fn shortage(&self) {
        while self.has_room() {
            self.wanted.notified().await;
        }
        self.wanted.notify_one();
    }

    /// Counts bytes that are held, whether or not they fit.
    pub fn charge(&'static self, bytes: usize) -> Charge {
        let mut charge = Charge { budget: self, bytes: 0 };
        charge.set(bytes);
        charge
    }

    pub fn lend(&'static self, capacity: usize) -> Buffer {
        let mut buffer = Buffer { bytes: Vec::with_capacity(capacity), charge: self.charge(0) };
        buffer.count();
        buffer
    }

    pub fn copy(&'static self, bytes: &[u8]) -> Bytes {
        if bytes.is_empty() {
            return Bytes::new();
        }
        let mut buffer = self.lend(bytes.len());
        buffer.bytes.extend_from_slice(bytes);
        buffer.freeze()
    }

    /// For buffers that have a bound of their own, as a buffered body's do.
    pub fn keep(&'static self) -> Kept {
        Kept { budget: self, bytes: 0 }
    }

    fn in_passing(&self) -> usize {
        self.lent.load(Relaxed).saturating_sub(self.kept.load(Relaxed))
    }

    fn add(&self, bytes: usize) {
        let before = self.used.fetch_add(bytes, SeqCst);
        if before < self.high_water && before + bytes >= self.high_water {
            *self.short_since.lock() = Instant::now();
            self.wanted.notify_one();
        }
    }

    fn release(&self, bytes: usize) {
        let before = self.used.fetch_sub(bytes, SeqCst);
        if before >= self.high_water && before - bytes < self.high_water {
            self.room.notify_waiters();
        }
    }
}

/// A part of a budget, given back on drop.
pub struct Charge {
    budget: &'static Budget,
    bytes: usize,
}

impl Charge {
    pub fn budget(&self) -> &'static Budget {
        self.budget
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes > before {
            self.budget.add(bytes - before);
        } else if bytes < before {
            self.budget.release(before - bytes);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// How many bytes in buffers are kept on purpose, until dropped. They are counted by those buffers all the same.
pub struct Kept {
    budget: &'static Budget,
    bytes: usize,
}

impl Kept {
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        // The sum wraps, so this subtracts too.
        self.budget.kept.fetch_add(bytes.wrapping_sub(before), Relaxed);
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Bytes whose whole capacity is counted.
pub struct Buffer {
    bytes: Vec<u8>,
    charge: Charge,
}

impl Buffer {
    /// The capacity that is not filled yet.
    pub fn spare(&mut self) -> impl BufMut {
        let room = self.bytes.capacity() - self.bytes.len();
        (&mut self.bytes).limit(room)
    }

    /// Like `spare`, for a system call.
    pub fn spare_capacity(&mut self) -> SpareCapacity<'_, u8> {
        spare_capacity(&mut self.bytes)
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        let length = self.bytes.len();
        if length > 0 && length + bytes.len() > self.bytes.capacity() {
            // The buffer grows by about a quarter. Doubling would have a stalled stream hold far more than its window.
            let needed = length + bytes.len();
            self.bytes.reserve_exact(needed.next_multiple_of((needed / 4).next_power_of_two()) - length);
        }
        self.bytes.extend_from_slice(bytes);
        self.count();
    }

    /// The memory stays counted until the last slice of the result is dropped.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn count(&mut self) {
        if let more @ 1.. = self.bytes.capacity() - self.charge.bytes {
            self.charge.budget.lent.fetch_add(more, Relaxed);
            self.charge.set(self.bytes.capacity());
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.charge.bytes > 0 {
            self.charge.budget.lent.fetch_sub(self.charge.bytes, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn waiters_go_in_order_as_room_comes_and_do_not_wait_out_a_lasting_shortage() {
        let budget = Budget::new(800);
        let mut held = budget.charge(700);
        let mut waiters = [(); 2].map(|()| Box::pin(budget.wait_for_room()));
        let mut may_go = |index: usize| (&mut waiters[index]).now_or_never().is_some();
        assert_eq!([0, 1].map(&mut may_go), [false; 2]);
        held.set(699);
        assert_eq!([1, 0].map(&mut may_go), [false, true]);
        held.set(700);
        let began = Instant::now();
        waiters[1].as_mut().await;
        budget.wait_for_room().await;
        assert_eq!(began.elapsed(), MAX_WAIT);
    }

    #[test]
    fn idle_holders_give_way_oldest_first_and_only_until_there_is_room() {
        let budget = Budget::new(800);
        let (mut idle, mut busy) = ([(); 3].map(|()| Box::pin(budget.shortage())), budget.charge(699));
        let mut is_asked = |index: usize| (&mut idle[index]).now_or_never().is_some();
        assert_eq!([0, 1, 2].map(&mut is_asked), [false; 3]);
        busy.set(700);
        assert_eq!([2, 1, 0, 2, 1].map(&mut is_asked), [false, false, true, false, true]);
        busy.set(699);
        assert!(!is_asked(2));
    }

    #[test]
    fn a_buffer_counts_until_its_last_slice_is_dropped() {
        let budget = Budget::new(1 << 20);
        let mut buffer = budget.lend(0);
        buffer.extend(&[1; 300]);
        buffer.extend(&[2; 100]);
        let slice = buffer.freeze().slice(299..301);
        assert_eq!((&slice[..], budget.used()), (&[1, 2][..], 512));
        drop(slice);
        assert_eq!((budget.used(), budget.lent.load(Relaxed)), (0, 0));
    }

    #[test]
    fn reads_shrink_as_stalled_bodies_multiply() {
        let (budget, mut stalled) = (Budget::new(64 << 20), Vec::new());
        for (count, size) in [(0, MAX_READ), (150, USUAL_READ), (4000, MIN_READ)] {
            stalled.resize_with(count, || budget.lend(budget.read_size()));
            assert_eq!(budget.read_size(), size);
            assert!(budget.used() < (8 << 20) + count * USUAL_READ && !budget.is_full());
        }
    }
}
