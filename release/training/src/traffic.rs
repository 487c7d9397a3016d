//! What the clients send. Only the proportions matter.

use anyhow::ensure;
use bytes::Bytes;
use futures_util::future::try_join_all;
use http::{Method, Request, Response, StatusCode, request};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    app::{MIB, bytes},
    target::Target,
};

const HOST: &str = "training.default.example.com";
const STREAMS: usize = 8;

/// What a browser's request has once an ingress and Knative's activator have handled it.
const BEHIND_AN_INGRESS: [(&str, &str); 13] = [
    ("user-agent", "Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/140.0"),
    ("accept", "text/html,application/json;q=0.9,*/*;q=0.8"),
    ("accept-encoding", "gzip, br"),
    ("accept-language", "fr-CA,fr;q=0.8,en;q=0.5"),
    ("cookie", "theme=dark; visit=3f1c9a0be2d84b67"),
    ("referer", "https://training.default.example.com/"),
    ("sec-fetch-dest", "document"),
    ("priority", "u=0, i"),
    ("forwarded", "for=192.0.2.7;proto=https"),
    ("k-proxy-request", "activator"),
    ("x-forwarded-for", "192.0.2.7, 10.244.0.9"),
    ("x-forwarded-proto", "https"),
    ("x-request-id", "0b8f6c1e-52a4-4c1d-9d57-7e0a3b6f2c90"),
];

#[derive(Clone, Copy, Debug)]
enum Call {
    /// From inside the cluster, with no header but `Host`.
    Direct,
    Page,
    Post,
    Stream,
    Download,
    Upload,
}

/// Each call with the number of times that a client makes it.
type Mix = &'static [(Call, usize)];

const SMALL: Mix = &[(Call::Direct, 20), (Call::Page, 60), (Call::Post, 15), (Call::Stream, 3)];
const LARGE: Mix = &[(Call::Download, 5), (Call::Upload, 5)];

pub async fn send(proxy: &Target) -> anyhow::Result<()> {
    for (clients, mix) in [(1_usize, SMALL), (128, SMALL), (8, LARGE)] {
        try_join_all((0..clients).map(|_| over_http1(proxy, mix))).await?;
        try_join_all((0..clients.div_ceil(2 * STREAMS)).map(|_| over_http2(proxy, mix))).await?;
    }
    for _ in 0..500 {
        over_http1(proxy, &[(Call::Page, 1)]).await?;
    }
    try_join_all((0..8).map(|_| through_a_tunnel(proxy))).await?;
    Ok(())
}

impl Call {
    fn each_of(mix: Mix) -> impl Iterator<Item = Self> {
        mix.iter().flat_map(|&(call, times)| std::iter::repeat_n(call, times))
    }

    fn response_bytes(self) -> usize {
        match self {
            Call::Direct | Call::Upload => 12,
            Call::Post => 200,
            Call::Page => 2000,
            Call::Stream => 8192,
            Call::Download => MIB,
        }
    }

    fn request(self, head: request::Builder, origin: &str) -> http::Result<Request<Full<Bytes>>> {
        let size = self.response_bytes();
        let (method, path, upload) = match self {
            Call::Direct | Call::Download => (Method::GET, format!("/sized/{size}"), 0),
            Call::Page => (Method::GET, format!("/sized/{size}?page=2&sort=name"), 0),
            Call::Stream => (Method::GET, format!("/chunked/{size}?follow"), 0),
            Call::Post => (Method::POST, format!("/sized/{size}?save"), 300),
            Call::Upload => (Method::POST, format!("/sized/{size}"), MIB),
        };
        let headers = if path.contains('?') { &BEHIND_AN_INGRESS[..] } else { &[] };
        let head = headers.iter().fold(head, |head, &(name, value)| head.header(name, value));
        head.method(method).uri(format!("{origin}{path}")).body(Full::new(bytes(upload)))
    }

    async fn check(self, mut response: Response<Incoming>) -> anyhow::Result<()> {
        let mut received = 0;
        while let Some(frame) = response.frame().await.transpose()? {
            received += frame.data_ref().map_or(0, Bytes::len);
        }
        let status = response.status();
        ensure!(status == StatusCode::OK && received == self.response_bytes(), "{self:?}: {status}, {received} bytes");
        Ok(())
    }
}

async fn connect_http1(proxy: &Target) -> anyhow::Result<http1::SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::Builder::new().title_case_headers(true).handshake(proxy.connect().await?).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

async fn over_http1(proxy: &Target, mix: Mix) -> anyhow::Result<()> {
    let mut sender = connect_http1(proxy).await?;
    for call in Call::each_of(mix) {
        sender.ready().await?;
        call.check(sender.send_request(call.request(Request::builder().header("host", HOST), "")?).await?).await?;
    }
    Ok(())
}

async fn over_http2(proxy: &Target, mix: Mix) -> anyhow::Result<()> {
    let (sender, connection) = http2::handshake(TokioExecutor::new(), proxy.connect().await?).await?;
    tokio::spawn(connection);
    let streams = std::iter::repeat_n(sender, STREAMS).map(async |mut sender| {
        for call in Call::each_of(mix) {
            let request = call.request(Request::builder(), &format!("http://{HOST}"))?;
            call.check(sender.send_request(request).await?).await?;
        }
        anyhow::Ok(())
    });
    try_join_all(streams).await.map(drop)
}

async fn through_a_tunnel(proxy: &Target) -> anyhow::Result<()> {
    let head =
        Request::get("/echo").header("host", HOST).header("connection", "upgrade").header("upgrade", "websocket");
    let response = connect_http1(proxy).await?.send_request(head.body(Full::default())?).await?;
    let mut tunnel = TokioIo::new(hyper::upgrade::on(response).await?);
    for number in 0..200 {
        tunnel.write_u64(number).await?;
        ensure!(tunnel.read_u64().await? == number, "the tunnel changed a message");
    }
    Ok(())
}
