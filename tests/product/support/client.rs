use std::{future::ready, io, net::SocketAddr};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::{Frame, Incoming},
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::{mpsc, oneshot},
};

use super::soon;

pub type Body = BoxBody<Bytes, io::Error>;

pub fn text(text: impl Into<Bytes>) -> Body {
    Full::new(text.into()).map_err(|never| match never {}).boxed()
}

/// A body of unknown length that the test feeds.
///
/// http-body-util's `Channel` can lose the last frame when another thread sends it and then drops the sender. Here the
/// end is looked at only once every frame has been taken.
pub fn channel() -> (Sender, Body) {
    let (frames, mut queued) = mpsc::channel(1);
    let (error, aborted) = oneshot::channel();
    let end = stream::once(aborted).filter_map(|error| ready(error.ok().map(Err)));
    let body = StreamBody::new(stream::poll_fn(move |cx| queued.poll_recv(cx)).map(Ok).chain(end));
    (Sender { frames, error }, BodyExt::boxed(body))
}

pub struct Sender {
    frames: mpsc::Sender<Frame<Bytes>>,
    error: oneshot::Sender<io::Error>,
}

type Sent = Result<(), mpsc::error::SendError<Frame<Bytes>>>;

impl Sender {
    pub async fn send_data(&mut self, data: Bytes) -> Sent {
        self.frames.send(Frame::data(data)).await
    }

    pub async fn send_trailers(&mut self, trailers: HeaderMap) -> Sent {
        self.frames.send(Frame::trailers(trailers)).await
    }

    /// The body fails after the frames that have been sent, if anybody still reads it.
    pub fn abort(self, error: io::Error) {
        self.error.send(error).unwrap_or_default();
    }
}

pub fn get(path: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let request = headers.iter().fold(Request::get(path), |request, (name, value)| request.header(*name, *value));
    request.body(text("")).unwrap()
}

pub fn post(path: &str, body: Body) -> Request<Body> {
    Request::post(path).body(body).unwrap()
}

#[derive(Debug)]
pub struct Got {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Bytes,
}

impl Got {
    pub async fn read(response: Response<Incoming>) -> hyper::Result<Self> {
        let (head, body) = response.into_parts();
        let body = soon("a response body", body.collect()).await?;
        Ok(Self { status: head.status.as_u16(), headers: head.headers, bytes: body.to_bytes() })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into()
    }

    /// The status and the body in one string, for short assertions.
    pub fn said(&self) -> String {
        format!("{} {}", self.status, self.text())
    }
}

pub enum Client {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Client {
    pub async fn connect(address: SocketAddr, version: Version) -> Self {
        Self::over(TcpStream::connect(address).await.unwrap(), version).await.unwrap()
    }

    pub async fn over(stream: TcpStream, version: Version) -> hyper::Result<Self> {
        stream.set_nodelay(true).unwrap();
        Self::handshake(stream, version).await
    }

    pub async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        version: Version,
    ) -> hyper::Result<Self> {
        if version == Version::HTTP_2 {
            let (sender, connection) = http2::Builder::new(TokioExecutor::new())
                .max_header_list_size(1 << 20)
                .handshake(TokioIo::new(stream))
                .await?;
            tokio::spawn(connection);
            return Ok(Self::Http2(sender));
        }
        let (sender, connection) = http1::Builder::new().max_headers(1000).handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self::Http1(sender))
    }

    /// Whether it is still open once the last exchange has ended.
    pub async fn is_ready(&mut self) -> bool {
        match self {
            Self::Http1(sender) => sender.ready().await.is_ok(),
            Self::Http2(sender) => sender.ready().await.is_ok(),
        }
    }

    /// Another handle on the same HTTP/2 connection.
    pub fn share(&self) -> Self {
        let Self::Http2(sender) = self else { panic!("only HTTP/2 can be shared") };
        Self::Http2(sender.clone())
    }

    pub fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }

    pub async fn send(&mut self, mut request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1(sender) => {
                request.headers_mut().entry("host").or_insert("localhost".parse().unwrap());
                sender.ready().await?;
                soon("a response", sender.send_request(request)).await
            }
            Self::Http2(sender) => {
                *request.uri_mut() = format!("http://localhost{}", request.uri()).parse().unwrap();
                soon("a response", sender.send_request(request)).await
            }
        }
    }

    pub async fn fetch(&mut self, request: Request<Body>) -> Got {
        Got::read(self.send(request).await.unwrap()).await.unwrap()
    }
}
