//! Apps inside the test, which do nothing until the test says what.

use std::{io, net::IpAddr};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::{
    net::TcpStream,
    sync::{mpsc, oneshot},
    task::{JoinHandle, JoinSet},
};

use super::{Body, Raw, free_port, soon, text};

const TLS_HANDSHAKE: u8 = 0x16;

/// Hands over each connection that sends plain text. It closes those of `accept` and `tcp` probes, and those that ask for TLS.
fn listen<F>(
    ip: IpAddr,
    port: u16,
    serve: impl Fn(TcpStream) -> F + Clone + Send + 'static,
) -> (JoinHandle<()>, oneshot::Sender<()>)
where
    F: Future<Output = ()> + Send,
{
    let socket = if ip.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }.unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((ip, port).into()).unwrap();
    let (listener, (stop, mut stopped)) = (socket.listen(4096).unwrap(), oneshot::channel());
    let task = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            let (stream, serve) = tokio::select! {
                accepted = listener.accept() => (accepted.unwrap().0, serve.clone()),
                _ = &mut stopped => break,
            };
            connections.spawn(async move {
                let mut first = [0];
                if matches!(stream.peek(&mut first).await, Ok(1)) && first != [TLS_HANDSHAKE] {
                    stream.set_nodelay(true).unwrap();
                    serve(stream).await;
                }
            });
        }
        // A child that another test has forked holds a copy of the socket until its exec.
        socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both).unwrap();
        connections.shutdown().await;
    });
    (task, stop)
}

pub struct Scripted<T> {
    pub port: u16,
    arrivals: mpsc::UnboundedReceiver<T>,
    listening: (JoinHandle<()>, oneshot::Sender<()>),
}

/// Speaks HTTP/1 and h2c.
pub type App = Scripted<Seen>;
/// Gives the test the bare connections.
pub type RawApp = Scripted<Raw>;

impl<T> Scripted<T> {
    pub async fn next(&mut self) -> T {
        soon("the app to be called", self.arrivals.recv()).await.unwrap()
    }

    pub fn is_untouched(&self) -> bool {
        self.arrivals.is_empty()
    }

    /// Closes the port and every connection. Returns the port.
    pub async fn kill(self) -> u16 {
        let (task, stop) = self.listening;
        drop(stop);
        task.await.unwrap();
        self.port
    }
}

impl RawApp {
    pub fn start() -> Self {
        let (port, (arrive, arrivals)) = (free_port(), mpsc::unbounded_channel());
        let serve = move |stream| {
            let _ = arrive.send(Raw(stream));
            async {}
        };
        Self { port, arrivals, listening: listen([127, 0, 0, 1].into(), port, serve) }
    }
}

impl App {
    pub fn start() -> Self {
        Self::on(free_port())
    }

    pub fn on(port: u16) -> Self {
        Self::at([127, 0, 0, 1].into(), port)
    }

    pub fn at(ip: IpAddr, port: u16) -> Self {
        let (arrive, arrivals) = mpsc::unbounded_channel();
        let service = hyper::service::service_fn(move |request| {
            let (responder, response) = oneshot::channel();
            let _ = arrive.send(Seen { request, responder });
            async { response.await.map_err(io::Error::other) }
        });
        let serve = move |stream| {
            let service = service.clone();
            async move {
                let mut builder = Builder::new(TokioExecutor::new());
                builder.http1().max_headers(1000).http2().max_header_list_size(1 << 20).max_concurrent_streams(1000);
                let _ = builder.serve_connection(TokioIo::new(stream), service).await;
            }
        };
        Self { port, arrivals, listening: listen(ip, port, serve) }
    }
}

/// A request at the app.
pub struct Seen {
    pub request: Request<Incoming>,
    responder: oneshot::Sender<Response<Body>>,
}

impl Seen {
    pub fn path(&self) -> &str {
        self.request.uri().path()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.request.headers().get(name).map(|value| value.to_str().unwrap())
    }

    pub async fn body(&mut self) -> hyper::Result<bytes::Bytes> {
        Ok(soon("a request body", self.request.body_mut().collect()).await?.to_bytes())
    }

    pub fn respond(self, response: Response<Body>) {
        drop(self.respond_early(response));
    }

    /// Returns the request's body, which may still be coming.
    pub fn respond_early(self, response: Response<Body>) -> Incoming {
        let _ = self.responder.send(response);
        self.request.into_body()
    }

    pub fn answer(self, status: u16, body: &str) {
        self.respond(Response::builder().status(status).body(text(body.to_owned())).unwrap());
    }

    pub async fn cancelled(mut self) {
        soon("the request to be cancelled", self.responder.closed()).await;
    }
}
