//! The body of the app's response, which holds the slot and the connection until it ends.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::StatusCode;
use tokio::time::timeout;
use tracing::debug;

use super::{
    Buffers, OnDisconnect,
    cancel::CancelGuard,
    state::{Progress, RequestState},
    streams::{StreamKind, StreamWatch},
};
use crate::{
    message::{Body, BodyError, Frame},
    upstream::{Class, Lease, Slot},
};

pub(super) struct AppBody {
    pub status: StatusCode,
    pub lease: Lease,
    pub slot: Slot,
    pub state: Arc<RequestState>,
    pub on_disconnect: OnDisconnect,
    /// Set if it may be read ahead of its client.
    pub buffers: Option<&'static Buffers>,
    pub watch: Option<Box<StreamWatch>>,
}

impl AppBody {
    /// For a response of unknown length.
    pub fn follow(&mut self, kind: StreamKind) {
        self.slot.reclassify(kind.class());
        self.watch = kind.watch(self.state.stall_timeouts.stop);
        if kind.ends_with_client() {
            self.on_disconnect = OnDisconnect::Cancel;
            self.state.advance(Progress::Subscribed);
        }
    }

    /// Nobody takes more of it, because it has ended or because the client has left.
    pub fn abandon(self: Box<Self>) {
        if self.lease.is_end() {
            return self.close();
        }
        match self.on_disconnect {
            OnDisconnect::Finish => drop(tokio::spawn(self.discard())),
            // The app has no work in a subscription that the slot should wait for.
            OnDisconnect::Cancel if self.state.progress() == Progress::Subscribed => {}
            OnDisconnect::Cancel => CancelGuard::cancel_now(&self.lease, &self.slot, &self.state),
        }
    }

    /// Whether a shutdown or a deploy has chosen not to wait for it.
    pub fn is_meant_to_end_with_the_app(&self) -> bool {
        self.slot.class() == Class::Endless
            && (self.slot.replica().is_retiring() || self.state.stall_timeouts.is_draining())
    }

    pub fn release_broken(self) {
        self.state.leave_replica();
        self.slot.release_after_check();
    }

    /// The connection goes back first, so that whoever gets the slot finds it.
    fn close(self) {
        self.state.leave_replica();
        self.slot.replica().recycle(self.lease, self.status);
    }

    /// Lets the app finish after its client has left, within the request's timeouts. Only a length shows that it will.
    async fn discard(mut self: Box<Self>) {
        let Self { lease, state, .. } = &mut *self;
        let limit = state.stall_timeouts.usual.filter(|_| lease.length().is_none()).unwrap_or(Duration::MAX);
        let reading = async {
            while poll_fn(|cx| lease.poll_frame(cx)).await?.is_some() {
                state.activity();
            }
            Ok::<_, BodyError>(())
        };
        match timeout(limit, state.within_deadlines(reading)).await {
            Ok(Ok(Ok(()))) => self.close(),
            Ok(Ok(Err(error))) => {
                debug!("a response that nobody waits for broke off: {error}");
                self.release_broken();
            }
            Ok(Err(timeout)) => debug!("a response that nobody waits for ran into {timeout}"),
            Err(_) => debug!("a response that nobody waits for has not ended within {limit:?}"),
        }
    }
}

impl Body for AppBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        let polled = self.lease.poll_frame(cx);
        if let Some(watch) = &mut self.watch {
            if let Poll::Ready(Ok(Some(Frame::Data(data)))) = &polled {
                watch.note(data);
            }
            self.slot.reclassify(watch.poll_class(cx));
        }
        polled
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        self.lease.drive(cx);
    }

    fn is_given_up(&self) -> bool {
        self.lease.is_given_up()
    }

    fn is_end(&self) -> bool {
        self.lease.is_end()
    }

    fn length(&self) -> Option<u64> {
        self.lease.length()
    }
}
