//! The routes that change something. Only the control socket takes arguments, since those can run other code.

use std::future::poll_fn;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{
    json::json,
    messages::{DeployRequest, TrafficRequest},
    progress,
};
use crate::{
    message::{Body, Frame, names::ACCEPT},
    proxy::{ProxyRequest, ProxyResponse, plain_text},
    revision::{Control, Deployment, Refused, Until},
    upstream::RevisionId,
};

/// A client that accepts this gets a deploy's progress, not only its outcome.
pub const EVENT_STREAM: &str = "application/x-ndjson";

/// How a request has come.
#[derive(Clone)]
pub enum Entrance {
    Port,
    /// `anteroom stop` cancels the token.
    Socket {
        stop: CancellationToken,
    },
}

/// Room for as many arguments and variables as a process can have, in JSON.
const MAX_BODY_BYTES: usize = 16 * 1024 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Deploy,
    Rollback,
    Traffic,
    /// `Retire` and `Cancel` have the revision as their query.
    Retire,
    Cancel,
}

impl Command {
    pub fn path(self) -> &'static str {
        match self {
            Self::Deploy => "/deploy",
            Self::Rollback => "/rollback",
            Self::Traffic => "/traffic",
            Self::Retire => "/retire",
            Self::Cancel => "/cancel",
        }
    }

    pub(super) fn at(path: &str) -> Option<Self> {
        [Self::Deploy, Self::Rollback, Self::Traffic, Self::Retire, Self::Cancel]
            .into_iter()
            .find(|it| it.path() == path)
    }

    pub(super) async fn obey(
        self,
        mut call: ProxyRequest,
        control: &'static Control,
        entrance: &Entrance,
    ) -> ProxyResponse {
        let begun = match self {
            Self::Deploy => match arguments(&mut call, entrance).await {
                Some(DeployRequest { release, until }) => Some((control.deploy(release).await, until)),
                None => None,
            },
            Self::Rollback => match arguments(&mut call, entrance).await {
                Some(revision) => Some((control.rollback(revision).await, Until::Routed)),
                None => None,
            },
            Self::Traffic | Self::Retire if matches!(entrance, Entrance::Port) => {
                return call.answer(plain_text(StatusCode::FORBIDDEN, "this command takes the control socket\n"));
            }
            Self::Traffic => match arguments(&mut call, entrance).await {
                Some(TrafficRequest { shares, until }) => Some((control.share(shares).await, until)),
                None => None,
            },
            Self::Retire | Self::Cancel => return self.end_revision(call, control).await,
        };
        match begun {
            Some((begun, until)) => self.report(call, begun, until, control).await,
            // serde's error could quote a variable.
            None => call.answer(plain_text(StatusCode::BAD_REQUEST, "the command is not one of this anteroom's\n")),
        }
    }

    async fn end_revision(self, call: ProxyRequest, control: &Control) -> ProxyResponse {
        let query = String::from_utf8_lossy(call.request.head.query().unwrap_or_default());
        let ended = match query.parse::<RevisionId>() {
            Ok(id) if self == Self::Retire => control.retire(id).await,
            Ok(id) => control.cancel(id).await,
            Err(fault) => return call.answer(plain_text(StatusCode::BAD_REQUEST, format!("{fault}\n"))),
        };
        call.answer(match ended {
            Ok(()) => plain_text(StatusCode::OK, ""),
            Err(refused) => plain_text(StatusCode::CONFLICT, format!("{refused}\n")),
        })
    }

    async fn report(
        self,
        call: ProxyRequest,
        begun: Result<Deployment, Refused>,
        until: Until,
        control: &'static Control,
    ) -> ProxyResponse {
        if let Err(Refused::ShuttingDown) = begun {
            return call.answer(plain_text(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"));
        }
        if call.header(ACCEPT) == Some(EVENT_STREAM.as_bytes()) {
            let mut response = Response::new(progress::events(begun, until, control.store));
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
            return call.exchange.stream(response);
        }
        let outcome = progress::outcome(begun, until, control.store).await;
        call.answer(match self {
            _ if outcome.routed => json(StatusCode::OK, &outcome),
            Self::Deploy => json(StatusCode::UNPROCESSABLE_ENTITY, &outcome),
            _ => plain_text(StatusCode::CONFLICT, format!("{}\n", outcome.summary)),
        })
    }
}

/// On the admin port they are the defaults, whatever was sent.
async fn arguments<T: DeserializeOwned + Default>(call: &mut ProxyRequest, entrance: &Entrance) -> Option<T> {
    let mut body = Vec::new();
    while matches!(entrance, Entrance::Socket { .. })
        && let Some(Frame::Data(piece)) = poll_fn(|cx| call.request.body.poll_frame(cx)).await.ok()?
    {
        if body.len() + piece.len() > MAX_BODY_BYTES {
            return None;
        }
        body.extend_from_slice(&piece);
    }
    if body.is_empty() { Some(T::default()) } else { serde_json::from_slice(&body).ok() }
}

/// The response never ends, so the client learns of the exit from the kernel's closing its connection.
pub(super) fn stop(call: ProxyRequest, stop: &CancellationToken) -> ProxyResponse {
    let (sender, body) = mpsc::channel::<Bytes>(1);
    tokio::spawn(async move { sender.closed().await });
    stop.cancel();
    call.exchange.stream(Response::new(body))
}
