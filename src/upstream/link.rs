//! An HTTP/1 connection to the app.
//!
//! hyper's side of it is polled by the request that uses it, which saves three turns of another task for each request.
//! Nobody polls an idle one. If the app has closed it, hyper finds that out before writing, and hands the request back.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, Waker},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1},
};
use hyper_util::rt::TokioIo;
use tokio::task::coop;
use tokio_util::task::AbortOnDropHandle;

use super::{HeaderCase, RequestBody};
use crate::net::{Descriptor, Socket};

/// Dropping it closes the connection, without waiting for an upload that a frozen app would never take.
pub(super) struct Link {
    sender: http1::SendRequest<RequestBody>,
    driver: Driver,
    pub socket: Socket,
    /// Our port and the app's.
    pub ports: (u16, u16),
}

enum Driver {
    User(BoxFuture<'static, ()>),
    Task(AbortOnDropHandle<()>),
    Ended,
}

/// For a poll whose caller looks at the outcome itself. hyper's channels would wake the task that is already running.
fn unheard() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

impl Link {
    pub async fn open(
        socket: Socket,
        ports: (u16, u16),
        case: HeaderCase,
        descriptor: Descriptor,
    ) -> hyper::Result<Self> {
        let (sender, connection) = crate::net::protocol::traffic_client()
            .preserve_header_case(case == HeaderCase::AsReceived)
            .handshake(TokioIo::new(socket.clone()))
            .await?;
        let connection = connection.with_upgrades().map(|_| drop(descriptor));
        Ok(Self { sender, driver: Driver::User(Box::pin(connection)), socket, ports })
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        if let Driver::User(connection) = &mut self.driver
            && connection.as_mut().poll(cx).is_ready()
        {
            self.driver = Driver::Ended;
        }
    }

    /// Polls for something that the connection yields: a response's head, or a piece of its body.
    pub fn poll_for<T>(&mut self, cx: &mut Context<'_>, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        if !matches!(self.driver, Driver::User(_)) {
            return poll(cx);
        }
        if let Poll::Ready(ready) = poll(&mut unheard()) {
            return Poll::Ready(ready);
        }
        self.drive(cx);
        let polled = poll(&mut unheard());
        // A channel that was refused its turn has asked to be woken, and nobody heard.
        if polled.is_pending() && !coop::has_budget_remaining() {
            cx.waker().wake_by_ref();
        }
        polled
    }

    /// Resolves with the response's head.
    pub fn send(
        &mut self,
        request: Request<RequestBody>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<RequestBody>>>> {
        let mut is_written = false;
        let response = self.sender.try_send_request(request);
        async move {
            let mut response = pin!(response);
            poll_fn(move |cx| {
                // What wakes the task is nearly always the whole response. If this poll ends the exchange, no waker of this
                // task is left behind in the idle connection.
                if std::mem::replace(&mut is_written, true) {
                    self.drive(&mut unheard());
                }
                self.poll_for(cx, |cx| response.as_mut().poll(cx))
            })
            .await
        }
    }

    /// Gives the connection a task of its own for the rest of its life.
    pub fn detach(&mut self) {
        self.driver = match std::mem::replace(&mut self.driver, Driver::Ended) {
            Driver::User(connection) => Driver::Task(AbortOnDropHandle::new(tokio::spawn(connection))),
            driver => driver,
        };
    }

    /// Whether it can take a request now.
    pub fn is_idle(&mut self) -> bool {
        if !self.sender.is_ready() {
            self.drive(&mut unheard());
        }
        self.sender.is_ready()
    }

    pub fn has_ended(&self) -> bool {
        match &self.driver {
            Driver::User(_) => false,
            Driver::Task(task) => task.is_finished(),
            Driver::Ended => true,
        }
    }

    /// Resolves when it can take a request, or with an error if it ends first.
    pub async fn idle(&mut self) -> hyper::Result<()> {
        poll_fn(|cx| {
            self.drive(cx);
            self.sender.poll_ready(cx)
        })
        .await
    }
}
