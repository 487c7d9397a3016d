//! anteroom's own HTTP requests: probes, API calls, exports and commands, and the back-off between their attempts.

mod back_off;
pub mod grpc;

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode, Uri, Version, header::RETRY_AFTER};
use http_body_util::{BodyExt, Collected, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::net::{TcpStream, UnixStream};
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

pub use self::back_off::{BackOff, jitter};
use crate::{
    message::{MAX_HEAD_BYTES, MAX_HEADERS},
    net::{KEEP_ALIVE, tls},
};

/// Boxed, so that the binary holds one copy of the client.
type Connector = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;

/// Dropping a client closes its idle connections.
pub struct Client(legacy::Client<HttpsConnector<Connector>, Full<Bytes>>);

impl Client {
    /// Connects to each URL's host. `tls` is for `https` URLs.
    pub fn new(tls: Arc<ClientConfig>, version: Version) -> Self {
        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_keepalive(Some(KEEP_ALIVE));
        connector.set_keepalive_interval(Some(KEEP_ALIVE));
        Self::with_connector(Connector::new(connector.map_err(BoxError::from)), tls, version)
    }

    /// For a probe, which dials by itself, because a refusal is a result to it. Like kubelet it checks no certificate.
    pub fn over(stream: TcpStream, version: Version) -> Self {
        let stream = Arc::new(Mutex::new(Some(TokioIo::new(stream))));
        let once = service_fn(move |_| std::future::ready(stream.lock().take().ok_or("the connection closed".into())));
        Self::with_connector(Connector::new(once), Arc::clone(tls::unverified()), version)
    }

    fn with_connector(connector: Connector, tls: Arc<ClientConfig>, version: Version) -> Self {
        let mut builder = legacy::Builder::new(TokioExecutor::new());
        // A probe must pass whatever traffic would, so this is as lenient as `http1/parse.rs`.
        builder
            .http1_allow_spaces_after_header_name_in_responses(true)
            .http1_allow_obsolete_multiline_headers_in_responses(true)
            .http1_ignore_invalid_headers_in_responses(true)
            .http1_max_headers(MAX_HEADERS)
            .http1_max_buf_size(MAX_HEAD_BYTES)
            .http2_max_header_list_size(MAX_HEAD_BYTES as u32)
            .http1_title_case_headers(true);
        Self(
            builder.http2_only(version == Version::HTTP_2).pool_timer(TokioTimer::new()).build((connector, tls).into()),
        )
    }

    pub async fn send(&self, request: Request<Bytes>) -> anyhow::Result<Response<Incoming>> {
        Ok(self.0.request(request.map(Full::new)).await?)
    }
}

/// One request, on a connection of its own. It has a path for its URL, and a `Host`.
pub async fn send_over(stream: UnixStream, request: Request<Bytes>) -> anyhow::Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request.map(Full::new)).await?)
}

/// The outermost cause that says more than which step of the client failed.
pub fn cause(error: &anyhow::Error) -> &dyn Error {
    error.chain().find(|cause| !cause.is::<legacy::Error>()).unwrap_or(error.root_cause())
}

/// The error of a request that the server has answered.
#[derive(Debug, thiserror::Error)]
#[error("HTTP status {}", status.as_u16())]
pub struct Unsuccessful {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
}

pub fn check_status<B>(response: &Response<B>) -> Result<(), Unsuccessful> {
    let status = response.status();
    let retry_after = retry_after(response.headers());
    if status.is_success() { Ok(()) } else { Err(Unsuccessful { status, retry_after }) }
}

/// The header holds seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

pub async fn collect(body: &mut Incoming, limit: usize) -> anyhow::Result<Collected<Bytes>> {
    Limited::new(body, limit).collect().await.map_err(anyhow::Error::from_boxed)
}

/// A body that is a stream of lines.
pub struct Lines {
    body: Incoming,
    buffer: Vec<u8>,
    max_bytes: usize,
}

impl Lines {
    pub fn new(body: Incoming, max_bytes: usize) -> Self {
        Self { body, buffer: Vec::new(), max_bytes }
    }

    pub async fn next(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let Self { body, buffer, max_bytes } = self;
        let mut searched = 0;
        loop {
            if let Some(end) = buffer[searched..].iter().position(|&byte| byte == b'\n') {
                let rest = buffer.split_off(searched + end + 1);
                return Ok(Some(std::mem::replace(buffer, rest)));
            }
            searched = buffer.len();
            anyhow::ensure!(searched <= *max_bytes, "a line is longer than {max_bytes} bytes");
            match body.frame().await.transpose()? {
                Some(frame) => buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None => return Ok((searched > 0).then(|| std::mem::take(buffer))),
            }
        }
    }
}
