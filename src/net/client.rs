//! anteroom's own HTTP requests, one to a connection: probes, API calls, exports and commands.

use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use http::{Request, Response, Uri, Version, header::HOST};
use http_body_util::{BodyExt, Collected, Full, Limited};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::Stream;

/// A response, whose connection closes when this is dropped.
pub struct Answer {
    pub response: Response<Incoming>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Answer {
    pub async fn collect(&mut self, limit: usize) -> anyhow::Result<Collected<Bytes>> {
        Limited::new(self.response.body_mut(), limit).collect().await.map_err(anyhow::Error::from_boxed)
    }

    /// The next line of a stream of lines, or `None` at its end. `buffer` carries the rest to the next call.
    pub async fn line(&mut self, buffer: &mut Vec<u8>, limit: usize) -> anyhow::Result<Option<Vec<u8>>> {
        let mut searched = 0;
        loop {
            if let Some(end) = buffer[searched..].iter().position(|&byte| byte == b'\n') {
                let rest = buffer.split_off(searched + end + 1);
                return Ok(Some(std::mem::replace(buffer, rest)));
            }
            searched = buffer.len();
            anyhow::ensure!(searched <= limit, "a line is longer than {limit} bytes");
            match self.response.body_mut().frame().await.transpose()? {
                Some(frame) => buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None => return Ok((searched > 0).then(|| std::mem::take(buffer))),
            }
        }
    }
}

/// Connects to the URL's host, by TLS when given a configuration.
pub async fn connect(url: &Uri, tls: Option<&Arc<ClientConfig>>) -> anyhow::Result<Stream> {
    let host = url.host().context("the URL has no host")?.trim_matches(['[', ']']);
    let stream = TcpStream::connect((host, url.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 }))).await?;
    stream.set_nodelay(true)?;
    match tls {
        Some(config) => secure(stream, host, config).await,
        None => Ok(Box::new(stream)),
    }
}

pub async fn secure(stream: TcpStream, host: &str, config: &Arc<ClientConfig>) -> anyhow::Result<Stream> {
    let name = ServerName::try_from(host.to_owned())?;
    Ok(Box::new(TlsConnector::from(Arc::clone(config)).connect(name, stream).await?))
}

/// Sends a request that has an absolute URL, in the HTTP version that the request names.
pub async fn send(stream: Stream, request: Request<Bytes>) -> anyhow::Result<Answer> {
    let mut request = request.map(Full::new);
    if request.version() == Version::HTTP_2 {
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        return Ok(Answer { response: sender.send_request(request).await?, _connection });
    }
    let url = std::mem::take(request.uri_mut());
    let host = url.authority().context("the URL has no host")?.as_str().parse()?;
    request.headers_mut().entry(HOST).or_insert(host);
    *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let (mut sender, connection) =
        http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(Answer { response: sender.send_request(request).await?, _connection })
}
