//! How far a server is in shutting down, in a form that every connection can check on every poll.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::atomic::{AtomicU8, Ordering::SeqCst},
    task::{Context, Poll},
};

use tokio::sync::{Notify, futures::Notified};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    Draining,
    Closing,
    Aborting,
}

#[derive(Default)]
pub struct Phases {
    current: AtomicU8,
    advanced: Notify,
}

impl Phases {
    pub fn get(&self) -> Phase {
        match self.current.load(SeqCst) {
            0 => Phase::Serving,
            1 => Phase::Draining,
            2 => Phase::Closing,
            _ => Phase::Aborting,
        }
    }

    pub fn advance(&self, phase: Phase) {
        self.current.fetch_max(phase as u8, SeqCst);
        self.advanced.notify_waiters();
    }

    pub fn watch(&'static self) -> PhaseWatch {
        PhaseWatch { phases: self, advanced: Box::pin(self.advanced.notified()), registered_in: None }
    }
}

/// For one task only: it registers that task's waker once for each phase, and otherwise takes no lock.
pub struct PhaseWatch {
    phases: &'static Phases,
    advanced: Pin<Box<Notified<'static>>>,
    registered_in: Option<Phase>,
}

impl PhaseWatch {
    /// The phase now. The task is woken when it advances.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Phase {
        loop {
            let phase = self.phases.get();
            if self.registered_in == Some(phase) {
                return phase;
            }
            self.advanced.set(self.phases.advanced.notified());
            self.registered_in = self.advanced.as_mut().poll(cx).is_pending().then_some(phase);
        }
    }

    pub async fn reaches(&mut self, phase: Phase) {
        poll_fn(|cx| if self.poll(cx) >= phase { Poll::Ready(()) } else { Poll::Pending }).await;
    }
}
