//! Which failures of an export may be retried, by the OTLP specification. No I/O.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use prost::Message;

use crate::client::{Unsuccessful, grpc};

/// CANCELLED, DEADLINE_EXCEEDED, ABORTED, OUT_OF_RANGE, UNAVAILABLE and DATA_LOSS.
const RETRYABLE_CODES: [u32; 6] = [1, 4, 10, 11, 14, 15];
/// Retryable only if the collector says when.
const RESOURCE_EXHAUSTED: u32 = 8;
const RETRYABLE_STATUSES: [u16; 4] = [429, 502, 503, 504];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    GiveUp,
    Retry,
    RetryAfter(Duration),
    /// The collector gave no answer. Retry on a new connection.
    Reconnect,
}

impl Verdict {
    pub fn of(error: &anyhow::Error) -> Self {
        let (is_retryable, asked) = if let Some(Unsuccessful { status, retry_after }) = error.downcast_ref() {
            (RETRYABLE_STATUSES.contains(&status.as_u16()), *retry_after)
        } else if let Some(status @ grpc::Status { code, .. }) = error.downcast_ref() {
            let asked = retry_delay(status);
            (RETRYABLE_CODES.contains(code) || (*code == RESOURCE_EXHAUSTED && asked.is_some()), asked)
        } else {
            return Self::Reconnect;
        };
        if is_retryable { asked.map_or(Self::Retry, Self::RetryAfter) } else { Self::GiveUp }
    }
}

#[derive(Message)]
struct RpcStatus {
    #[prost(message, repeated, tag = "3")]
    details: Vec<Any>,
}

#[derive(Message)]
struct Any {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    retry_delay: Option<Delay>,
}

#[derive(Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

fn retry_delay(status: &grpc::Status) -> Option<Duration> {
    let encoded = status.details.as_ref()?.to_str().ok()?.trim_end_matches('=');
    let status = RpcStatus::decode(&STANDARD_NO_PAD.decode(encoded).ok()?[..]).ok()?;
    let info = status.details.iter().find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
    let delay = RetryInfo::decode(&info.value[..]).ok()?.retry_delay.unwrap_or_default();
    Duration::from_secs(delay.seconds.try_into().ok()?).checked_add(Duration::from_nanos(delay.nanos.try_into().ok()?))
}
