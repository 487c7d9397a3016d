//! Sending to a collector over gRPC or HTTP, on one connection, and again if it asks for that.

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderMap, Method, Request, Uri, Version, header::CONTENT_TYPE};
use prost::Message;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::retry::Verdict;
use crate::{
    client::{self, BackOff, Client, grpc, jitter},
    net::tls,
};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const BACK_OFF: BackOff = BackOff { first: Duration::from_millis(250), max: Duration::from_secs(4) };
/// Newer data waits meanwhile, in a bounded queue, and is worth more.
const MAX_RETRY_TIME: Duration = Duration::from_secs(30);
/// A collector that is down must not hold up the exit.
const RETRY_TIME_AT_EXIT: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const MAX_RESPONSE_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Grpc,
    Http,
}

#[derive(Clone, Debug)]
pub struct Collector {
    pub transport: Transport,
    /// Complete, with the gRPC method or the signal's path.
    pub url: Uri,
    pub headers: HeaderMap,
    pub authorities: Option<PathBuf>,
}

/// The collector's URL without the query, which can hold a key.
impl fmt::Display for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.to_string().split('?').next().unwrap_or_default())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Whole,
    /// The collector rejected this many spans or points, and must not be sent them again.
    Partial(usize),
    Failed,
}

/// The response of every signal has this shape.
#[derive(Message)]
struct ExportResponse {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
struct PartialSuccess {
    #[prost(int64, tag = "1")]
    rejected: i64,
    #[prost(string, tag = "2")]
    error_message: String,
}

pub struct Exporter {
    collector: Collector,
    retry_time: Duration,
    stop: CancellationToken,
    /// Made again after a broken connection, which reads a renewed file of authorities.
    client: Option<Client>,
    /// Set when the collector asks for a pause, which then holds for the next export too.
    not_before: Instant,
    is_failing: bool,
}

impl Exporter {
    /// An export is tried for at most `retry_time`, and only briefly after `stop`.
    pub fn new(collector: Collector, retry_time: Duration, stop: CancellationToken) -> Self {
        let retry_time = retry_time.min(MAX_RETRY_TIME);
        Self { collector, retry_time, stop, client: None, not_before: Instant::now(), is_failing: false }
    }

    /// An outage is logged once.
    pub async fn export(&mut self, request: &impl Message) -> Delivery {
        let result = self.send_until_taken(request.encode_to_vec().into()).await;
        let collector = &self.collector;
        let was_failing = std::mem::replace(&mut self.is_failing, result.is_err());
        let response = match result {
            Ok(response) => ExportResponse::decode(response),
            Err(error) => {
                if !was_failing {
                    warn!("cannot export to {collector}, dropping data until it recovers: {error:#}");
                }
                return Delivery::Failed;
            }
        };
        let response =
            response.inspect_err(|error| debug!("{collector} took an export, but its answer is not OTLP: {error}"));
        let PartialSuccess { rejected, error_message } =
            response.ok().and_then(|it| it.partial_success).unwrap_or_default();
        if rejected > 0 || !error_message.is_empty() {
            warn!("{collector} rejected {rejected} items of an export: {:?}", format!("{error_message:.300}"));
        }
        usize::try_from(rejected).ok().filter(|&rejected| rejected > 0).map_or(Delivery::Whole, Delivery::Partial)
    }

    async fn send_until_taken(&mut self, message: Bytes) -> anyhow::Result<Bytes> {
        sleep_until(self.not_before).await;
        let mut deadline = Instant::now() + self.retry_time;
        let mut failures = 0;
        loop {
            let error = match timeout(ATTEMPT_TIMEOUT, self.send(&message)).await.context("no answer in time").flatten()
            {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let now = Instant::now();
            match Verdict::of(&error) {
                Verdict::GiveUp => return Err(error),
                Verdict::RetryAfter(asked) => self.not_before = now + asked.min(MAX_RETRY_AFTER),
                Verdict::Retry => {}
                Verdict::Reconnect => self.client = None,
            }
            failures += 1;
            let is_stopping = self.stop.is_cancelled();
            if is_stopping {
                deadline = deadline.min(now + RETRY_TIME_AT_EXIT);
                // The little time that is left is for several quick attempts.
                failures = 1;
            }
            if now + BACK_OFF.first > deadline {
                return Err(error);
            }
            debug!("an export to {} will be sent again: {error:#}", self.collector);
            tokio::select! {
                () = sleep(jitter(BACK_OFF.after(failures))) => {}
                () = self.stop.cancelled(), if !is_stopping => {}
            }
            sleep_until(self.not_before).await;
        }
    }

    async fn send(&mut self, message: &Bytes) -> anyhow::Result<Bytes> {
        let collector @ Collector { transport, url, headers, authorities } = &self.collector;
        let version = if *transport == Transport::Grpc { Version::HTTP_2 } else { Version::HTTP_11 };
        let client = match &mut self.client {
            Some(client) => client,
            none => none.insert(Client::new(tls::trusting(authorities.as_deref(), version)?, version)),
        };
        let head = headers.iter().fold(Request::builder().uri(url), |head, (name, value)| head.header(name, value));
        if *transport == Transport::Grpc {
            return grpc::call(client, head, message).await;
        }
        let head = head.method(Method::POST).header(CONTENT_TYPE, "application/x-protobuf");
        let mut response = client.send(head.body(message.clone())?).await?;
        // The connection can be used again only once this is read. The status has told the outcome, whatever follows it.
        let body = client::collect(response.body_mut(), MAX_RESPONSE_BYTES).await;
        client::check_status(&response)?;
        let body = body.inspect_err(|error| debug!("cannot read the answer of {collector}: {error:#}"));
        Ok(body.unwrap_or_default().to_bytes())
    }
}
