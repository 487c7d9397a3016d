//! A unary gRPC call, which is all that health checks and OTLP need.

use anyhow::{Context, ensure};
use bytes::{BufMut, Bytes};
use http::{
    HeaderMap, HeaderValue, Method, Version,
    header::{CONTENT_TYPE, TE},
    request,
};

use crate::client::{self, Client};

const MAX_RESPONSE_BYTES: usize = 16 * 1024;

/// The error of a call that the server has answered.
#[derive(Debug, thiserror::Error)]
#[error("gRPC status {code}")]
pub struct Status {
    pub code: u32,
    /// A `google.rpc.Status`, in base64.
    pub details: Option<HeaderValue>,
}

/// `head` brings the URL and any metadata. Returns the response's message.
pub async fn call(client: &Client, head: request::Builder, message: &[u8]) -> anyhow::Result<Bytes> {
    let head = head.method(Method::POST).version(Version::HTTP_2);
    let request = head.header(CONTENT_TYPE, "application/grpc").header(TE, "trailers").body(frame(message)?)?;
    let mut response = client.send(request).await?;
    client::check_status(&response)?;
    let body = client::collect(response.body_mut(), MAX_RESPONSE_BYTES).await?;
    // A call that fails before any message has its status in the head.
    let status = body.trailers().and_then(status).or_else(|| status(response.headers()));
    let status = status.context("the answer has no gRPC status")?;
    ensure!(status.code == 0, status);
    unframe(&body.to_bytes()).map(Bytes::copy_from_slice).context("the answer is not one plain gRPC message")
}

fn status(headers: &HeaderMap) -> Option<Status> {
    let code = headers.get("grpc-status")?.to_str().ok()?.parse().ok()?;
    Some(Status { code, details: headers.get("grpc-status-details-bin").cloned() })
}

fn frame(message: &[u8]) -> anyhow::Result<Bytes> {
    let mut framed = Vec::with_capacity(message.len() + 5);
    framed.put_u8(0);
    framed.put_u32(message.len().try_into()?);
    framed.put_slice(message);
    Ok(framed.into())
}

pub fn unframe(body: &[u8]) -> Option<&[u8]> {
    let ([compressed, length @ ..], message) = body.split_first_chunk::<5>()?;
    (*compressed == 0 && usize::try_from(u32::from_be_bytes(*length)) == Ok(message.len())).then_some(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_whole_uncompressed_message_is_read() {
        assert_eq!(unframe(&frame(b"\x08\x01").unwrap()), Some(&b"\x08\x01"[..]));
        for bad in [&b""[..], b"\0\0\0", b"\0\0\0\0\x02a", b"\x01\0\0\0\x01a", b"\0\xff\xff\xff\xffa", b"\0\0\0\0\0a"] {
            assert_eq!(unframe(bad), None, "{bad:?}");
        }
    }
}
