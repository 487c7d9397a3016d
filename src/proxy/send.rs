//! Sending a request that has its slot, and the rule for sending it again.

use std::time::Duration;

use http::{HeaderValue, Request, Response, StatusCode, Version, header::HOST};
use hyper::body::{Body, Incoming};
use tokio::time::Instant;

use super::Failure;
use crate::{
    net::DialError,
    upstream::{Lease, SendError, Slot, Upload},
};

pub struct Delivered {
    pub response: Response<Incoming>,
    pub lease: Lease,
    pub slot: Slot,
}

pub enum Undelivered {
    /// It provably never reached the app, and goes back to waiting.
    Returned(Box<(Slot, Request<Upload>)>),
    Failed(Failure),
}

/// `patience` is a browser's: how long the app may leave its connection unaccepted.
pub async fn deliver(
    slot: Slot,
    mut request: Request<Upload>,
    now: Instant,
    patience: Option<Duration>,
) -> Result<Delivered, Undelivered> {
    let (replica, version) = (slot.replica(), request.version());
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
            Err(DialError::Closed(_)) if resent => return Err(failed(Failure::AppClosed, &"it no longer listens")),
            Err(DialError::Closed(_)) => return Err(Undelivered::Returned(Box::new((slot, request)))),
            Err(error @ DialError::TimedOut(_)) => return Err(failed(Failure::ConnectTimeout, &error)),
            Err(DialError::Exhausted) => return Err(Undelivered::Failed(Failure::Overloaded("sockets"))),
        };
        let spare = (lease.is_reused() && is_safe_to_repeat(&request)).then(|| copy_head(&request));
        let upload = request.body().progress().cloned();
        let sending = lease.send(request);
        let result = match patience {
            Some(patience) => Box::pin(unless_ignored(sending, &lease, patience)).await?,
            None => sending.await,
        };
        match (result, spare) {
            (Ok(response), _) => return Ok(Delivered { response, lease, slot }),
            (Err(SendError::Unsent(unsent)), _) if lease.is_reused() => request = *unsent,
            (Err(SendError::Unsent(_)), _) if resent => return Err(failed(Failure::AppClosed, &"twice")),
            (Err(SendError::Unsent(unsent)), _) => return Err(Undelivered::Returned(Box::new((slot, *unsent)))),
            (Err(SendError::Broken(error)), _) if error.is_parse() => {
                return Err(failed(Failure::BadResponse("it is not valid HTTP"), &error));
            }
            (Err(SendError::Broken(_)), _) if upload.is_some_and(|upload| upload.is_broken()) => {
                return Err(Undelivered::Failed(Failure::BadRequest(
                    StatusCode::BAD_REQUEST,
                    "the request body is cut or malformed",
                )));
            }
            (Err(SendError::Broken(_)), Some(spare)) => (request, resent) = (spare, true),
            (Err(SendError::Broken(error)), None) => {
                replica.suspect();
                return Err(failed(Failure::AppClosed, &error));
            }
        }
    }
}

fn failed(failure: Failure, cause: &dyn std::fmt::Display) -> Undelivered {
    tracing::warn!("502: {} ({cause})", failure.text());
    Undelivered::Failed(failure)
}

fn is_safe_to_repeat(request: &Request<Upload>) -> bool {
    request.method().is_idempotent() && request.body().is_end_stream()
}

fn copy_head(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::default());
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
    lease: &Lease,
    patience: Duration,
) -> Result<T, Undelivered> {
    let ignored = async {
        tokio::time::sleep(patience).await;
        let (ours, apps) = lease.ports()?;
        let accepted = tokio::task::spawn_blocking(move || crate::process::linux::is_accepted(apps, ours)).await;
        matches!(accepted, Ok(Some(false))).then_some(())
    };
    tokio::select! {
        result = sending => Ok(result),
        Some(()) = ignored => Err(Undelivered::Failed(Failure::Slow)),
    }
}
