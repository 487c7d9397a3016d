//! How far a server is in shutting down, in a form that every connection can check on every poll.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::atomic::{AtomicU8, AtomicU32, Ordering::SeqCst},
    task::{Context, Poll},
};

use tokio::sync::{Notify, futures::Notified};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    Closing,
    Aborting,
}

/// Moves on each time that the open connections are asked to close. A connection keeps the one that it was accepted in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(u32);

#[derive(Default)]
pub struct Phases {
    current: AtomicU8,
    generation: AtomicU32,
    advanced: Notify,
}

impl Phases {
    pub fn get(&self) -> Phase {
        match self.current.load(SeqCst) {
            0 => Phase::Serving,
            1 => Phase::Closing,
            _ => Phase::Aborting,
        }
    }

    pub fn generation(&self) -> Generation {
        Generation(self.generation.load(SeqCst))
    }

    pub fn advance(&self, phase: Phase) {
        self.current.fetch_max(phase as u8, SeqCst);
        self.advanced.notify_waiters();
    }

    pub fn next_generation(&self) {
        self.generation.fetch_add(1, SeqCst);
        self.advanced.notify_waiters();
    }

    pub fn watch(&'static self) -> PhaseWatch {
        PhaseWatch { phases: self, advanced: Box::pin(self.advanced.notified()), registered_in: None }
    }
}

/// For one task only: it registers that task's waker once for each change, and otherwise takes no lock.
pub struct PhaseWatch {
    phases: &'static Phases,
    advanced: Pin<Box<Notified<'static>>>,
    registered_in: Option<(Phase, Generation)>,
}

impl PhaseWatch {
    /// The phase now. The task is woken when the phase or the generation advances.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Phase {
        loop {
            let now = (self.phases.get(), self.phases.generation());
            if self.registered_in == Some(now) {
                return now.0;
            }
            self.advanced.set(self.phases.advanced.notified());
            self.registered_in = self.advanced.as_mut().poll(cx).is_pending().then_some(now);
        }
    }

    pub async fn reaches(&mut self, phase: Phase) {
        poll_fn(|cx| if self.poll(cx) >= phase { Poll::Ready(()) } else { Poll::Pending }).await;
    }
}
