//! Sending a request that has its slot, and the rule for sending it again.
//!
//! A request that the app provably did not act on is always sent again. One that it may have acted on is sent again only
//! if it is idempotent and its body is complete: once, right away, after a reused connection closed. And it is sent to the
//! next process once, after anteroom has stopped a hung one, or after one has died with the request unread.

use std::{future::pending, sync::Arc, time::Duration};

use http::{StatusCode, Version};
use tokio::time::sleep;
use tracing::{debug, warn};

use super::{ProxyError, cancel::CancelGuard, state::RequestState, streams::is_rpc};
use crate::{
    health::{Epoch, Reason},
    message::{Body, ResponseHead, names::HOST},
    net::{DialError, Socket},
    platform,
    upstream::{ConnectError, Interim, Lease, Replica, Request, SendError, Slot},
};

/// An app that sends GOAWAY every few requests can turn one of a crowd away many times. The pause grows by a millisecond
/// with each, so one that refuses everything is given up on after five seconds.
const MAX_REFUSALS: u64 = 100;
/// How long the app has to answer `Expect: 100-continue` before the client is told to go on anyway.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// A request's attempts at one replica.
pub struct Attempts<'a> {
    slot: &'a Slot,
    replica: &'a Arc<Replica>,
    request: &'a mut Request,
    state: &'a Arc<RequestState>,
    /// A browser's: how long the app may leave its connection unaccepted.
    accept_timeout: Option<Duration>,
    version: Version,
    has_repeated: bool,
    /// Set if the first sending was reset, and so was probably never read.
    reset_in: Option<Epoch>,
    refusals: u64,
}

/// Why the attempts have ended, each with the cause for the log.
enum Failure {
    NotReached(anyhow::Error),
    /// The process has gone, and the request is probably not why.
    Outlived(anyhow::Error),
    /// A new connection brought no HTTP at all, as from an app that speaks TLS.
    Unanswered(ProxyError, anyhow::Error),
    Final(ProxyError, anyhow::Error),
    /// A failure that is not the app's doing.
    Ours(ProxyError),
}

impl<'a> Attempts<'a> {
    pub fn new(
        slot: &'a Slot,
        request: &'a mut Request,
        state: &'a Arc<RequestState>,
        accept_timeout: Option<Duration>,
    ) -> Self {
        let replica = slot.replica();
        let version = replica.version_for(&request.head);
        if request.head.method.is_idempotent() {
            request.body.keep_if_complete();
        }
        Self {
            slot,
            replica,
            request,
            state,
            accept_timeout,
            version,
            has_repeated: false,
            reset_in: None,
            refusals: 0,
        }
    }

    /// `None` means that the request never reached the app, which may be gone. It is as it was, to wait again.
    pub async fn send(&mut self) -> Result<Option<(ResponseHead, Lease)>, ProxyError> {
        let failure = loop {
            let reused = if self.has_repeated { None } else { self.replica.reuse(self.version, &self.request.body) };
            let mut lease = match reused {
                Some(lease) => lease,
                None => {
                    // In a burst, thousands of requests are here at once.
                    let budget = self.state.budget;
                    let connecting = Box::pin(self.connect());
                    let _charge = budget.charge(size_of_val(&*connecting));
                    match connecting.await {
                        Ok(lease) => lease,
                        Err(failure) => break failure,
                    }
                }
            };
            if lease.is_reused() && !self.may_repeat() && !lease.confirm() {
                debug!("the app at {} has closed a pooled connection; taking another", self.replica.dialer.address());
                continue;
            }
            if self.version != Version::HTTP_2 && !self.request.head.headers.contains(HOST) {
                self.request.head.set_host(self.replica.dialer.address().to_string().as_bytes());
            }
            // Only an HTTP/2 app takes calls whose clients may be silent for hours. Any client could claim to make one.
            if self.version == Version::HTTP_2
                && self.request.body.length().is_none()
                && is_rpc(&self.request.head.headers)
            {
                self.state.allow_pauses();
            }
            let guard = CancelGuard::new(&lease, self.slot, self.state);
            let sent = if self.accept_timeout.is_some() || self.awaits_continue() {
                Box::pin(self.send_with_timers(&mut lease)).await?
            } else {
                lease.send(self.request, &**self.state).await
            };
            // A body that breaks off cancels its request, as a client that leaves does.
            if sent.is_ok() || self.state.upload_fault().is_none() {
                guard.disarm();
            }
            if !lease.is_reused() {
                self.learn_from(sent.is_ok());
            }
            match sent {
                Ok(head) => return Ok(Some((head, lease))),
                Err(error) => match Box::pin(self.prepare_another(error, lease)).await {
                    Ok(cause) => debug!("sending a request to {} again: {cause:#}", self.replica.dialer.address()),
                    Err(failure) => break failure,
                },
            }
        };
        Box::pin(self.give_up(failure)).await.map(|()| None)
    }

    /// Whether the request may be sent again even if the app has seen it.
    fn may_repeat(&self) -> bool {
        self.request.head.method.is_idempotent() && self.request.body.is_complete() && !self.has_repeated
    }

    fn awaits_continue(&self) -> bool {
        !self.request.body.is_end() && self.request.head.expects_continue()
    }

    async fn connect(&mut self) -> Result<Lease, Failure> {
        let replica = self.replica;
        loop {
            let leased = if self.has_repeated {
                replica.connect_anew(self.version, &mut self.request.body).await
            } else {
                replica.connect(self.version, self.request).await
            };
            let may_fall_back = self.version == Version::HTTP_2 && replica.falls_back(&self.request.head);
            return Err(match leased {
                Ok(lease) => return Ok(lease),
                // Some HTTP/1 servers close at HTTP/2's preface without a word.
                Err(error @ (ConnectError::NotHttp2(_) | ConnectError::Closed(_)))
                    if may_fall_back && replica.speaks_http2() != Some(true) =>
                {
                    debug!("the app does not answer in HTTP/2, so a request goes as HTTP/1: {error:#}");
                    self.version = Version::HTTP_11;
                    continue;
                }
                Err(ConnectError::Closed(cause))
                    if replica.speaks_http2().is_none()
                        && self.request.body.reading_ahead(Box::pin(replica.speaks_tls())).await =>
                {
                    Failure::Final(ProxyError::APP_SPEAKS_TLS, cause)
                }
                Err(ConnectError::Closed(cause)) => Failure::NotReached(cause),
                Err(ConnectError::Dial(error @ DialError::Closed(_))) => Failure::NotReached(error.into()),
                Err(ConnectError::Dial(error @ DialError::TimedOut(_))) => {
                    Failure::Final(ProxyError::ConnectTimeout, error.into())
                }
                Err(ConnectError::Dial(DialError::Exhausted)) => Failure::Ours(ProxyError::OUT_OF_SOCKETS),
                Err(ConnectError::NotHttp2(cause)) => {
                    Failure::Unanswered(ProxyError::BadResponse("it is not HTTP/2"), cause)
                }
            });
        }
    }

    async fn send_with_timers(&mut self, lease: &mut Lease) -> Result<Result<ResponseHead, SendError>, ProxyError> {
        let state = &**self.state;
        let awaits_continue = self.awaits_continue();
        // Few HTTP/2 servers ever say it.
        let continue_timeout = if self.version == Version::HTTP_2 { Duration::ZERO } else { CONTINUE_TIMEOUT };
        let continuing = async {
            sleep(continue_timeout).await;
            state.queue_continue();
            pending().await
        };
        let watched = self.accept_timeout.zip(lease.exclusive_socket().cloned());
        tokio::select! {
            biased;
            sent = lease.send(self.request, state) => Ok(sent),
            () = continuing, if awaits_continue => pending().await,
            Some(()) = async { is_ignored(watched?).await.then_some(()) } => Err(ProxyError::Slow),
        }
    }

    /// A new connection shows what the app speaks.
    fn learn_from(&self, is_answered: bool) {
        if self.version != Version::HTTP_2 && self.replica.falls_back(&self.request.head) {
            // After a failure the app is asked afresh, since another one may have taken its port.
            self.replica.note_http2(is_answered.then_some(false));
        }
        if is_answered {
            self.replica.note_answer();
        }
    }

    /// The rule. It returns why the request is sent again, or why not.
    async fn prepare_another(&mut self, error: SendError, lease: Lease) -> Result<anyhow::Error, Failure> {
        if let SendError::Broken(cause) = &error {
            debug!("a connection to the app at {} has failed: {cause:#}", self.replica.dialer.address());
        }
        if let Some(fault) = self.state.upload_fault() {
            return Err(Failure::Ours(fault));
        }
        let has_hung = || self.replica.monitor.health().reason() == Some(Reason::LivenessProbeFailed);
        // Whatever is sent again after a broken connection begins at its body's start.
        let body = &mut self.request.body;
        let is_rewound = matches!(error, SendError::Broken(_)) && body.is_complete() && body.rewind();
        let may_repeat = is_rewound && self.may_repeat();
        let was_reset = is_rewound && lease.was_reset();
        if was_reset && may_repeat {
            self.reset_in = Some(self.replica.monitor.health().epoch());
        }
        // A process that is killed closes its connections and only then its listener, so it can reset new ones too.
        let has_met_a_dying_app = match self.reset_in {
            Some(epoch) if was_reset && !lease.is_reused() => self.replica.has_died_since(epoch).await,
            _ => false,
        };
        Err(match error {
            SendError::Unsent(cause) if lease.is_reused() => return Ok(cause),
            SendError::Unsent(cause) => Failure::NotReached(cause),
            SendError::Refused(cause) if self.refusals < MAX_REFUSALS => {
                drop(lease);
                if self.refusals > 0 {
                    self.request.body.reading_ahead(sleep(Duration::from_millis(self.refusals))).await;
                }
                self.refusals += 1;
                return Ok(cause);
            }
            // The client must not be told that it is safe to retry if the first sending may have been acted on.
            SendError::Refused(cause) | SendError::RefusedLate(cause) if !self.has_repeated => {
                Failure::Final(ProxyError::NotProcessed, cause)
            }
            SendError::Broken(cause) if may_repeat && has_hung() => Failure::Outlived(cause),
            SendError::Broken(cause) if may_repeat && lease.is_reused() => {
                self.has_repeated = true;
                return Ok(cause);
            }
            SendError::Broken(cause) if has_met_a_dying_app => Failure::Outlived(cause),
            SendError::Broken(cause) if !lease.is_reused() && lease.exclusive_socket().is_some() => {
                Failure::Unanswered(ProxyError::AppClosed, cause)
            }
            SendError::Malformed(cause) => Failure::Final(ProxyError::BadResponse("it is not valid HTTP"), cause),
            SendError::Tls(cause) => Failure::Final(ProxyError::APP_SPEAKS_TLS, cause),
            SendError::Unfit(cause) => {
                debug!("a request cannot be put in HTTP/2: {cause:#}");
                Failure::Ours(ProxyError::BadRequest(
                    StatusCode::BAD_REQUEST,
                    "HTTP/2 cannot carry this request to the app",
                ))
            }
            SendError::Broken(cause)
            | SendError::Reset(cause)
            | SendError::Refused(cause)
            | SendError::RefusedLate(cause) => Failure::Final(ProxyError::AppClosed, cause),
        })
    }

    /// `Ok` lets the request wait again.
    async fn give_up(&mut self, failure: Failure) -> Result<(), ProxyError> {
        let (error, cause) = match failure {
            Failure::Ours(error) => return Err(error),
            Failure::NotReached(cause) if !self.has_repeated => {
                debug!("a request did not reach the app, and waits again: {cause:#}");
                return Ok(());
            }
            // A first sending that the app has read may be what killed it, so that does not wait for the next process.
            Failure::NotReached(cause) if self.reset_in.is_none() => (ProxyError::AppClosed, cause),
            // Only once, since it may be this request after all that hangs or kills the app.
            Failure::NotReached(cause) | Failure::Outlived(cause) if self.state.outlive_process() => {
                debug!("a request waits for the app's next process: {cause:#}");
                return Ok(());
            }
            Failure::NotReached(cause) | Failure::Outlived(cause) => (ProxyError::AppClosed, cause),
            Failure::Unanswered(_, cause) if self.replica.speaks_tls().await => (ProxyError::APP_SPEAKS_TLS, cause),
            Failure::Unanswered(error, cause) | Failure::Final(error, cause) => (error, cause),
        };
        warn!("{}: {} ({cause:#})", error.status().as_u16(), error.text());
        Err(error)
    }
}

/// Interim responses count as the start of the response.
impl Interim for RequestState {
    fn pass_on(&self, mut head: ResponseHead) {
        self.activity();
        head.headers.strip_hop_by_hop();
        self.queue_interim(head);
    }
}

/// A reloader whose worker has died keeps the port open and accepts nothing. An app that is merely slow, such as
/// one compiling its first page, has accepted the connection, and is waited for.
async fn is_ignored((timeout, socket): (Duration, Socket)) -> bool {
    sleep(timeout).await;
    let (Ok(apps), Ok(ours)) = (socket.stream().peer_addr(), socket.stream().local_addr()) else { return false };
    crate::unblock(move || platform::is_accepted(ours, apps)).await == Some(false)
}
