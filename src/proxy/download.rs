//! The app's response body, which holds the slot and the connection until it ends.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Instant, timeout_at};

use super::deadline::Clocks;
use crate::upstream::{Lease, Slot};

pub struct Download {
    /// Boxed, because a response is moved a dozen times on its way.
    open: Option<Box<Open>>,
    complete: bool,
    /// Set when the app is to be left to finish after its client has gone, within these timeouts.
    finish: Option<Box<Clocks>>,
}

struct Open {
    body: Incoming,
    lease: Lease,
    slot: Slot,
}

impl Download {
    pub fn new(body: Incoming, lease: Lease, slot: Slot, finish: Option<Clocks>) -> Self {
        Self {
            complete: body.is_end_stream(),
            open: Some(Box::new(Open { body, lease, slot })),
            finish: finish.map(Box::new),
        }
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(open) = &mut self.open else { return Poll::Ready(None) };
        let next = ready!(open.lease.poll_frame(cx, &mut open.body));
        match &next {
            Some(Ok(frame)) => self.complete = frame.is_trailers() || open.body.is_end_stream(),
            None => self.complete = true,
            Some(Err(_)) => {
                open.slot.replica().suspect();
                self.cancel();
            }
        }
        Poll::Ready(next)
    }

    pub fn is_complete(&self) -> bool {
        self.complete
    }

    pub fn size_hint(&self) -> SizeHint {
        self.open.as_ref().map(|open| open.body.size_hint()).unwrap_or_default()
    }

    pub fn cancel(&mut self) {
        self.finish = None;
    }

    async fn discard(mut self, mut clocks: Clocks) {
        while let Some(open) = self.open.as_mut().filter(|_| !self.complete) {
            clocks.activity(Instant::now);
            let frame = poll_fn(|cx| open.lease.poll_frame(cx, &mut open.body));
            let next = match clocks.next() {
                Some((deadline, _)) if deadline <= Instant::now() => return,
                Some((deadline, _)) => timeout_at(deadline, frame).await,
                None => Ok(frame.await),
            };
            match next {
                Ok(Some(Ok(_))) => {}
                Ok(None) => self.complete = true,
                Ok(Some(Err(_))) | Err(_) => return,
            }
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let Some(open) = self.open.take() else { return };
        if self.complete {
            // The connection goes back first, so that whoever gets the slot finds it.
            open.slot.replica().recycle(open.lease, Instant::now());
        } else if let Some(clocks) = self.finish.take() {
            tokio::spawn(Self { open: Some(open), complete: false, finish: None }.discard(*clocks));
        }
    }
}
