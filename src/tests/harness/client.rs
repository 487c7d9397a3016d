//! hyper's client for both protocols, and a connection that is read and written as text.

use bytes::Bytes;
use http::Version;
use http_body_util::{BodyExt, Channel, Empty, channel::Sender, combinators::BoxBody};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};

use super::clock::{eventually, instantly};

pub type Body = BoxBody<Bytes, std::convert::Infallible>;
pub type Request = http::Request<Body>;
pub type Response = http::Response<Incoming>;

pub fn get() -> Request {
    Request::new(Empty::new().boxed())
}

/// A body of unknown length that the test feeds. `Channel` can lose its last frame unless both ends are on one thread.
pub fn channel() -> (Sender<Bytes>, Body) {
    let (sender, body) = Channel::new(1);
    (sender, body.boxed())
}

/// The status and the body in one string, for short assertions.
pub async fn said(response: Response) -> String {
    let status = response.status().as_u16();
    let body = instantly(response.collect()).await.unwrap().to_bytes();
    format!("{status} {}", String::from_utf8_lossy(&body))
}

pub enum Client {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Client {
    pub async fn handshake(stream: DuplexStream, version: Version) -> Self {
        if version == Version::HTTP_2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            return Self::Http2(sender);
        }
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self::Http1(sender)
    }

    pub async fn send(&mut self, mut request: Request) -> Response {
        match self {
            Self::Http1(sender) => {
                request.headers_mut().insert("host", "h".parse().unwrap());
                sender.ready().await.unwrap();
                sender.send_request(request).await.unwrap()
            }
            Self::Http2(sender) => {
                *request.uri_mut() = "http://h/".parse().unwrap();
                sender.send_request(request).await.unwrap()
            }
        }
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }
}

/// Either end of a connection.
pub struct Raw<S>(pub S);

impl<S: AsyncRead + AsyncWrite + Unpin> Raw<S> {
    pub async fn write(&mut self, text: &str) {
        instantly(self.0.write_all(text.as_bytes())).await.unwrap();
    }

    /// Everything up to and including `end`. No time passes.
    pub async fn through(&mut self, end: &str) -> String {
        let mut seen = Vec::new();
        instantly(async {
            while !seen.ends_with(end.as_bytes()) {
                seen.push(self.0.read_u8().await.expect(end));
            }
        })
        .await;
        String::from_utf8(seen).unwrap()
    }

    pub async fn head(&mut self) -> String {
        self.through("\r\n\r\n").await
    }

    /// Everything until the other side closes. Time passes meanwhile.
    pub async fn rest(&mut self) -> String {
        let mut rest = String::new();
        eventually(self.0.read_to_string(&mut rest)).await.unwrap();
        rest
    }
}
