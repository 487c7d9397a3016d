//! Sending a request that has its slot, and the rule for sending it again.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, Version, header::HOST};
use hyper::body::{Body, Incoming};
use tokio::time::Instant;

use super::ProxyError;
use crate::{
    net::DialError,
    upstream::{Lease, Replica, RequestBody, SendError},
};

pub struct Delivered {
    pub response: Response<Incoming>,
    pub lease: Lease,
}

/// `None` means that the request provably never reached the app. It is then still in `request`, to wait again.
///
/// `patience` is a browser's: how long the app may leave its connection unaccepted.
pub async fn deliver(
    replica: &Arc<Replica>,
    request: &mut Request<RequestBody>,
    now: Instant,
    patience: Option<Duration>,
) -> Result<Option<Delivered>, ProxyError> {
    let (version, upload) = (request.version(), request.body().progress().cloned());
    if version != Version::HTTP_2 && !request.headers().contains_key(HOST) {
        let address = HeaderValue::try_from(replica.dialer.address().to_string()).ok();
        request.headers_mut().extend(address.map(|address| (HOST, address)));
    }
    let mut resent = false;
    loop {
        let pooled = if resent { None } else { replica.reuse(version, now) };
        let leased = match pooled {
            Some(lease) => Ok(lease),
            None if resent => Box::pin(replica.connect_anew(version)).await,
            None => Box::pin(replica.connect(version)).await,
        };
        let mut lease = match leased {
            Ok(lease) => lease,
            // The first sending may be what killed the app, so it does not wait for the next process.
            Err(DialError::Closed(_)) if resent => return Err(logged(ProxyError::AppClosed, &"it no longer listens")),
            Err(DialError::Closed(_)) => return Ok(None),
            Err(error @ DialError::TimedOut(_)) => return Err(logged(ProxyError::ConnectTimeout, &error)),
            Err(DialError::Exhausted) => return Err(ProxyError::Overloaded("sockets")),
        };
        let may_repeat = lease.is_reused() && is_safe_to_repeat(request);
        if lease.is_reused() && !may_repeat && !lease.confirm() {
            continue;
        }
        let spare = if may_repeat { copy_head(request) } else { Request::default() };
        let ports = lease.ports();
        let sending = lease.send(std::mem::replace(request, spare));
        let result = match patience {
            Some(patience) => Box::pin(unless_ignored(sending, ports, patience)).await?,
            None => sending.await,
        };
        match result {
            Ok(response) => {
                // The rest of an upload must not wait for the client to read, and a tunnel has no body to read.
                // hyper takes an upload's end before it has written it.
                if upload.is_some_and(|upload| !upload.is_complete() || lease.is_blocked())
                    || response.status() == StatusCode::SWITCHING_PROTOCOLS
                {
                    lease.detach();
                }
                return Ok(Some(Delivered { response, lease }));
            }
            Err(SendError::Unsent(_)) if resent => return Err(logged(ProxyError::AppClosed, &"twice")),
            Err(SendError::Unsent(unsent)) => {
                *request = *unsent;
                if !lease.is_reused() {
                    return Ok(None);
                }
            }
            Err(SendError::Broken(error)) if error.is_parse() => {
                return Err(logged(ProxyError::BadResponse("it is not valid HTTP"), &error));
            }
            Err(SendError::Broken(_)) if upload.as_ref().is_some_and(|upload| upload.is_broken()) => {
                return Err(ProxyError::BadRequest(StatusCode::BAD_REQUEST, "the request body is cut or malformed"));
            }
            Err(SendError::Broken(error)) if may_repeat && !is_the_apps_answer(&error) => resent = true,
            Err(SendError::Broken(error)) => {
                replica.suspect();
                return Err(logged(ProxyError::AppClosed, &error));
            }
        }
    }
}

fn logged(failure: ProxyError, cause: &dyn std::fmt::Display) -> ProxyError {
    tracing::warn!("502: {} ({cause})", failure.text());
    failure
}

/// An HTTP/2 app that resets one stream has seen the request, and its connection has not closed.
fn is_the_apps_answer(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.is_some_and(|cause| cause.is_reset() && cause.reason() != Some(h2::Reason::REFUSED_STREAM))
}

fn is_safe_to_repeat(request: &Request<RequestBody>) -> bool {
    request.method().is_idempotent() && request.body().is_end_stream()
}

fn copy_head(request: &Request<RequestBody>) -> Request<RequestBody> {
    let mut copy = Request::new(RequestBody::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    *copy.extensions_mut() = request.extensions().clone();
    copy
}

/// A reloader whose worker has died keeps the port open and accepts nothing. An app that is merely slow, such as
/// one compiling its first page, has accepted the connection, and is waited for.
async fn unless_ignored<T>(
    sending: impl Future<Output = T>,
    ports: Option<(u16, u16)>,
    patience: Duration,
) -> Result<T, ProxyError> {
    let ignored = async {
        tokio::time::sleep(patience).await;
        let (ours, apps) = ports?;
        let accepted = tokio::task::spawn_blocking(move || crate::platform::is_accepted(apps, ours)).await;
        matches!(accepted, Ok(Some(false))).then_some(())
    };
    tokio::select! {
        result = sending => Ok(result),
        Some(()) = ignored => Err(ProxyError::Slow),
    }
}
