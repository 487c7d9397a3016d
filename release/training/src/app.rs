//! The app behind the proxy. A request's path says what it answers: `/sized/BYTES`, `/chunked/BYTES` or `/echo`.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::net::TcpListener;

pub const MIB: usize = 1 << 20;
const CHUNK: usize = 1024;

type Body = Either<Full<Bytes>, BoxBody<Bytes, Infallible>>;

/// At most `MIB` of them.
pub fn bytes(count: usize) -> Bytes {
    static ZEROS: [u8; MIB] = [0; _];
    Bytes::from_static(&ZEROS[..count])
}

pub async fn serve(listener: TcpListener) -> anyhow::Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(async {
            let mut builder = Builder::new(TokioExecutor::new());
            builder.http1().title_case_headers(true);
            builder.serve_connection_with_upgrades(TokioIo::new(stream), service_fn(answer)).await
        });
    }
}

async fn answer(mut request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let head = Response::builder().header(header::SERVER, "training");
    if request.uri().path() == "/echo" {
        tokio::spawn(async move {
            let (mut from, mut to) = tokio::io::split(TokioIo::new(hyper::upgrade::on(&mut request).await?));
            anyhow::Ok(tokio::io::copy(&mut from, &mut to).await?)
        });
        let head = head.header(header::CONNECTION, "upgrade").header(header::UPGRADE, "websocket");
        return Ok(head.status(StatusCode::SWITCHING_PROTOCOLS).body(Either::Left(Full::default()))?);
    }
    while request.frame().await.transpose()?.is_some() {}
    // Some servers say this, and others take it for granted.
    let head = match request.uri().query() {
        None => head.header(header::CONNECTION, "keep-alive").header(header::CONTENT_TYPE, "text/plain"),
        Some(_) => head.header(header::CONTENT_TYPE, "application/json").header("x-app-version", "1"),
    };
    let body = match request.uri().path().rsplit_once('/') {
        Some(("/sized", size)) => Either::Left(Full::new(bytes(size.parse()?))),
        Some(("/chunked", size)) => {
            let chunks = (0..size.parse::<usize>()? / CHUNK).map(|_| Ok(Frame::data(bytes(CHUNK))));
            Either::Right(StreamBody::new(stream::iter(chunks)).boxed())
        }
        _ => anyhow::bail!("no such path: {}", request.uri()),
    };
    Ok(head.body(body)?)
}
