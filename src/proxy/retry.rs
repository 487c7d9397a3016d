//! Sending a request that has its slot, and the rule for sending it again.
//!
//! A request that the app provably did not act on is always sent again. One that it may have acted on is sent again only
//! if it is idempotent and has no body, and only once: at once after a reused connection closed, or to the next process
//! after anteroom has stopped a hung one.

use std::{sync::Arc, time::Duration};

use http::{Request, Response, StatusCode, Version};
use hyper::body::Body;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::{debug, warn};

use super::{ProxyError, headers, state::RequestState};
use crate::{
    health::Reason,
    net::{DialError, Socket, body::Source},
    platform,
    upstream::{ConnectError, Lease, Repeat, Replica, RequestBody, SendError},
};

/// An app that sends GOAWAY every few requests can turn one of a crowd away many times. The pause grows by a millisecond
/// with each, so one that refuses everything is given up on after five seconds.
const MAX_REFUSALS: u64 = 100;
/// How long the app has to answer `Expect: 100-continue` before the body is fetched anyway.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// `None` means that the request never reached the app, which may be gone. It is still in `request`, to wait again.
///
/// `patience` is a browser's: how long the app may leave its connection unaccepted.
pub async fn send(
    replica: &Arc<Replica>,
    request: &mut Request<RequestBody>,
    state: &Arc<RequestState>,
    patience: Option<Duration>,
) -> Result<Option<(Response<Source>, Lease)>, ProxyError> {
    let (app, may_fall_back) = (replica.dialer.address(), replica.falls_back(request));
    headers::convert(request, replica.version_for(request), app);
    watch_for_informational(request, state);
    let is_safe_to_repeat = request.method().is_idempotent() && request.body().is_absent();
    let (mut has_repeated, mut refusals) = (false, 0);
    let failure = loop {
        let leased = if has_repeated {
            Box::pin(replica.connect_anew(request)).await
        } else if let Some(lease) = replica.reuse(request) {
            Ok(lease)
        } else {
            Box::pin(replica.connect(request)).await
        };
        let mut lease = match leased {
            Ok(lease) => lease,
            // Some HTTP/1 servers close at HTTP/2's preface without a word.
            Err(error @ (ConnectError::NotHttp2(_) | ConnectError::Closed(_)))
                if replica.falls_back(request) && replica.speaks_http2() != Some(true) =>
            {
                debug!("the app at {app} does not answer in HTTP/2, so a request goes as HTTP/1: {error:#}");
                headers::convert(request, Version::HTTP_11, app);
                watch_for_informational(request, state);
                continue;
            }
            Err(ConnectError::Closed(cause))
                if replica.speaks_http2().is_none()
                    && Box::pin(request.body_mut().reading_ahead(replica.speaks_tls())).await =>
            {
                break Failure::Final(ProxyError::APP_SPEAKS_TLS, cause);
            }
            Err(ConnectError::Closed(cause)) => break Failure::NotReached(cause),
            Err(ConnectError::Dial(error @ DialError::Closed(_))) => break Failure::NotReached(error.into()),
            Err(ConnectError::Dial(error @ DialError::TimedOut(_))) => {
                break Failure::Final(ProxyError::ConnectTimeout, error.into());
            }
            Err(ConnectError::Dial(DialError::Exhausted)) => return Err(ProxyError::Overloaded("sockets")),
            Err(ConnectError::NotHttp2(cause)) => {
                break Failure::Unanswered(ProxyError::BadResponse("it is not HTTP/2"), cause);
            }
        };
        let repeat = if is_safe_to_repeat && !has_repeated { Repeat::Allowed } else { Repeat::Never };
        if lease.is_reused() && repeat == Repeat::Never && !lease.confirm() {
            debug!("the app at {app} has closed a pooled connection; taking another");
            continue;
        }
        let is_fallback = may_fall_back && request.version() != Version::HTTP_2;
        let sent = match patience.zip(lease.exclusive_socket()).map(|(patience, socket)| (patience, socket.clone())) {
            Some((patience, socket)) => Box::pin(unless_ignored(lease.send(request, repeat), socket, patience)).await?,
            None => lease.send(request, repeat).await,
        };
        if is_fallback && !lease.is_reused() {
            // After a failure the app is asked afresh, since another one may have taken its port.
            replica.note_http2(sent.is_ok().then_some(false));
        }
        let cause = match sent {
            Ok(response) => {
                if !lease.is_reused() {
                    replica.note_answer();
                }
                return Ok(Some((response, lease)));
            }
            Err(_) if state.buffers.request.is_broken() => {
                return Err(ProxyError::BadRequest(StatusCode::BAD_REQUEST, "the request body is cut or malformed"));
            }
            Err(SendError::Unsent(cause)) if lease.is_reused() => cause,
            Err(SendError::Unsent(cause)) => break Failure::NotReached(cause),
            Err(SendError::Refused(cause)) if refusals < MAX_REFUSALS => {
                drop(lease);
                if refusals > 0 {
                    Box::pin(request.body_mut().reading_ahead(sleep(Duration::from_millis(refusals)))).await;
                }
                refusals += 1;
                cause
            }
            // The client must not be told that it is safe to retry if the first sending may have been acted on.
            Err(SendError::Refused(cause) | SendError::RefusedLate(cause)) if !has_repeated => {
                break Failure::Final(ProxyError::NotProcessed, cause);
            }
            // Only once, since it may be this request that hangs the app.
            Err(SendError::Broken(cause)) if repeat == Repeat::Allowed && has_hung(replica) => {
                break if state.outlive_process() {
                    Failure::NotReached(cause)
                } else {
                    Failure::Final(ProxyError::AppClosed, cause)
                };
            }
            Err(SendError::Broken(cause)) if repeat == Repeat::Allowed && lease.is_reused() => {
                has_repeated = true;
                watch_for_informational(request, state);
                cause
            }
            Err(SendError::Broken(cause)) if !lease.is_reused() && lease.exclusive_socket().is_some() => {
                break Failure::Unanswered(ProxyError::AppClosed, cause);
            }
            Err(SendError::Malformed(cause)) => {
                break Failure::Final(ProxyError::BadResponse("it is not valid HTTP"), cause);
            }
            Err(SendError::Tls(cause)) => break Failure::Final(ProxyError::APP_SPEAKS_TLS, cause),
            Err(
                SendError::Broken(cause)
                | SendError::Reset(cause)
                | SendError::Refused(cause)
                | SendError::RefusedLate(cause),
            ) => break Failure::Final(ProxyError::AppClosed, cause),
        };
        debug!("sending a request to the app at {app} again: {cause:#}");
    };

    let (error, cause) = match failure {
        // The first sending may be what killed the app, so it does not wait for the next process.
        Failure::NotReached(cause) if has_repeated => (ProxyError::AppClosed, cause),
        Failure::NotReached(cause) => {
            debug!("a request did not reach the app, and waits again: {cause:#}");
            if may_fall_back {
                *request.version_mut() = Version::HTTP_2;
            }
            return Ok(None);
        }
        Failure::Unanswered(_, cause) if Box::pin(replica.speaks_tls()).await => (ProxyError::APP_SPEAKS_TLS, cause),
        Failure::Unanswered(error, cause) | Failure::Final(error, cause) => (error, cause),
    };
    warn!("{}: {} ({cause:#})", error.status().as_u16(), error.text());
    Err(error)
}

/// Why the attempts at one replica have ended, each with the cause for the log.
enum Failure {
    NotReached(anyhow::Error),
    /// A new connection brought no HTTP at all, as from an app that speaks TLS.
    Unanswered(ProxyError, anyhow::Error),
    Final(ProxyError, anyhow::Error),
}

fn has_hung(replica: &Replica) -> bool {
    replica.monitor.health().reason() == Some(Reason::LivenessProbeFailed)
}

/// hyper cannot pass 1xx responses on, but they count as the response's start, and the app's 100 releases the body.
fn watch_for_informational(request: &mut Request<RequestBody>, state: &Arc<RequestState>) {
    let expects = !request.body().is_end_stream() && headers::expects_continue(request.headers());
    if request.version() == Version::HTTP_2 || !(expects || state.minds_activity()) {
        return;
    }
    let continued = Arc::new(Notify::new());
    if expects {
        let continued = Arc::clone(&continued);
        // hyper sends the client its 100 when the body is first polled.
        request.body_mut().hold_until(async move {
            if timeout(CONTINUE_TIMEOUT, continued.notified()).await.is_err() {
                debug!("the app did not answer Expect: 100-continue, so the body follows anyway");
            }
        });
    }
    let state = Arc::downgrade(state);
    hyper::ext::on_informational(request, move |response| {
        state.upgrade().inspect(|state| state.activity());
        if response.status() == StatusCode::CONTINUE {
            continued.notify_one();
        }
    });
}

/// A reloader whose worker has died keeps the port open and accepts nothing. An app that is merely slow, such as
/// one compiling its first page, has accepted the connection, and is waited for.
async fn unless_ignored<T>(
    sending: impl Future<Output = T>,
    socket: Socket,
    patience: Duration,
) -> Result<T, ProxyError> {
    let ignored = async {
        sleep(patience).await;
        let (apps, ours) = (socket.stream().peer_addr().ok()?.port(), socket.stream().local_addr().ok()?.port());
        let accepted = crate::unblock(move || platform::is_accepted(apps, ours)).await;
        (accepted == Some(false)).then_some(())
    };
    tokio::select! {
        result = sending => Ok(result),
        Some(()) = ignored => Err(ProxyError::Slow),
    }
}
