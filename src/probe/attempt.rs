//! One attempt of one probe.

use std::time::Duration;

use http::{Request, Version, header::USER_AGENT};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    failure::{Failure, describe},
    spec::{AGENT, Handler},
};
use crate::{
    client::{Client, grpc},
    net::Dialer,
};

pub async fn attempt(handler: &Handler, dialer: &Dialer, timeout: Duration) -> Result<(), Failure> {
    let attempt = async {
        match handler {
            Handler::Accept | Handler::AcceptOnce => accepts(dialer).await,
            Handler::Tcp => Ok(dialer.connect().await.map(drop)?),
            Handler::Http(get) => Box::pin(super::http::get(get, dialer)).await,
            Handler::Grpc { service } => Box::pin(grpc_health(service, dialer)).await,
            Handler::Unusable(why) => Err(Failure::NotYet((*why).into())),
        }
    };
    tokio::time::timeout(timeout, attempt).await.unwrap_or(Err(Failure::TimedOut(timeout)))
}

pub async fn accepts(dialer: &Dialer) -> Result<(), Failure> {
    let mut stream = dialer.connect().await?;
    // A greeting, such as HTTP/2's settings, shows a server just as its close does.
    let answered = async { stream.shutdown().await.and(stream.read(&mut [0; 256]).await) };
    answered.await.map(drop).map_err(|_| Failure::NotYet("the port was open, but the connection was reset".into()))
}

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

async fn grpc_health(service: &str, dialer: &Dialer) -> Result<(), Failure> {
    let client = Client::over(dialer.connect().await?, Version::HTTP_2);
    let url = format!("http://{}/grpc.health.v1.Health/Check", dialer.address());
    let request = HealthCheckRequest { service: service.into() }.encode_to_vec();
    let response = grpc::call(&client, Request::builder().uri(url).header(USER_AGENT, AGENT), &request).await;
    let response = response.and_then(|message| Ok(HealthCheckResponse::decode(message)?));
    let status = match response.map_err(|error| Failure::NotYet(describe("the gRPC health check", &error)))?.status {
        1 => return Ok(()),
        2 => "NOT_SERVING",
        3 => "SERVICE_UNKNOWN",
        _ => "UNKNOWN",
    };
    Err(Failure::NotYet(format!("the gRPC health check answered {status}")))
}
