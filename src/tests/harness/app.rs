//! Apps that do nothing until the test says what.

use std::net::{Ipv4Addr, SocketAddr};

use http::Response;
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
};

use super::{
    client::{self, Body, Client, Raw, get},
    clock::instantly,
};
use crate::net::listen;

/// Gives the test the bare connections.
pub struct RawApp {
    pub address: SocketAddr,
    listener: TcpListener,
}

impl RawApp {
    pub fn start() -> Self {
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        Self { address: listener.local_addr().unwrap(), listener }
    }

    /// The next connection, with its request's head read.
    pub async fn next(&self) -> Raw<TcpStream> {
        let (stream, _) = instantly(self.listener.accept()).await.unwrap();
        let mut server = Raw(stream);
        server.head().await;
        server
    }
}

/// Speaks HTTP/1 and h2c.
pub struct App {
    pub address: SocketAddr,
    arrivals: mpsc::UnboundedReceiver<Seen>,
}

impl App {
    pub fn start() -> Self {
        let RawApp { address, listener } = RawApp::start();
        let (arrive, arrivals) = mpsc::unbounded_channel();
        let service = service_fn(move |request| {
            let (responder, response) = oneshot::channel();
            assert!(arrive.send(Seen { _request: request, responder }).is_ok(), "the test has dropped its app");
            response
        });
        tokio::spawn(async move {
            loop {
                let (stream, _) = listener.accept().await.unwrap();
                let service = service.clone();
                tokio::spawn(async move {
                    Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
                });
            }
        });
        Self { address, arrivals }
    }

    pub async fn next(&mut self) -> Seen {
        instantly(self.arrivals.recv()).await.unwrap()
    }

    /// Has the client send a GET, and answers that with an empty 200. No time passes.
    pub async fn serve(&mut self, client: &mut Client) -> client::Response {
        let answering = async { self.next().await.respond(Empty::new().boxed()) };
        instantly(async { tokio::join!(client.send(get()), answering).0 }).await
    }
}

/// A request at the app.
pub struct Seen {
    _request: http::Request<Incoming>,
    responder: oneshot::Sender<Response<Body>>,
}

impl Seen {
    pub fn respond(self, body: Body) {
        assert!(self.responder.send(Response::new(body)).is_ok(), "the request was cancelled");
    }

    pub async fn cancelled(mut self) {
        instantly(self.responder.closed()).await;
    }
}
