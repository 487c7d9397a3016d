//! The app that the tests have anteroom start. It listens on `$PORT`, and the file `script` in its folder says how
//! it behaves, so that a test can edit it as a developer edits code:
//!
//! - `ok NAME` serves, and answers with its name and process id;
//! - `broken NAME` does too, but with the status 500, except on `/healthz`;
//! - `crash` prints an error and exits with 1;
//! - `gate` serves only once it has been able to remove the file `open`;
//! - `late NAME` does too, but opens its `$SIDE_PORT` first;
//! - `doomed` opens its port, takes one connection and dies;
//! - `port N` ignores `$PORT`;
//! - `upgrade N` does too, and answers 426 as a hot-reload socket does.
//!
//! `$SCRIPT` takes the place of the file.
//!
//! With `$GOAWAY_AFTER` it ends each HTTP/2 connection after that many requests, and refuses those that come later.
//!
//! With `$WORKS_ON` it does not cancel an HTTP/1 request whose client has closed.
//!
//! With `$SIDE_PORT` it listens there too, as for metrics, and shares that port if `$REUSES_PORT` is set.
//!
//! It writes what it sees to the file `ledger`.

use std::{
    convert::Infallible,
    fs,
    io::Write,
    pin::pin,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    SinkExt, StreamExt,
    future::{Either, select},
    stream,
};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Notify,
    time::sleep,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::server::create_response_with_body, protocol::Role},
};

type Body = UnsyncBoxBody<Bytes, Infallible>;

static PROBED: AtomicBool = AtomicBool::new(false);
static ONLY_UPGRADES: AtomicBool = AtomicBool::new(false);
static IS_BROKEN: AtomicBool = AtomicBool::new(false);
static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
static CLOSE: Notify = Notify::const_new();
static BUSY: AtomicUsize = AtomicUsize::new(0);

fn note(line: &str) {
    let mut ledger = fs::OpenOptions::new().create(true).append(true).open("ledger").unwrap();
    ledger.write_all(format!("{line}\n").as_bytes()).unwrap();
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let script = std::env::var("SCRIPT").or(fs::read_to_string("script")).unwrap_or("ok first".into());
    let (verb, argument) = script.trim().split_once(' ').unwrap_or((script.trim(), ""));
    note(&format!("start {}", std::process::id()));
    println!("starting {}", script.trim());
    if verb == "crash" {
        eprintln!("\x1b[31mSyntaxError\x1b[0m: Unexpected token <b>");
        std::process::exit(1);
    }
    while verb == "gate" && fs::remove_file("open").is_err() {
        sleep(Duration::from_millis(5)).await;
    }
    let port = if ["port", "upgrade"].contains(&verb) { argument.into() } else { std::env::var("PORT").unwrap() };
    let _side = std::env::var("SIDE_PORT").ok().map(|port| listen_aside(&port));
    while verb == "late" && fs::remove_file("open").is_err() {
        sleep(Duration::from_millis(5)).await;
    }
    let name: &str = format!("{argument} {}", std::process::id()).leak();
    IS_BROKEN.store(verb == "broken", SeqCst);
    ONLY_UPGRADES.store(verb == "upgrade", SeqCst);
    loop {
        let Ok(listener) = TcpListener::bind(format!("127.0.0.1:{port}")).await else { std::process::exit(98) };
        while let Either::Left((accepted, _)) = select(pin!(listener.accept()), pin!(CLOSE.notified())).await {
            if verb == "doomed" {
                std::process::exit(3);
            }
            let (stream, _) = accepted.unwrap();
            CONNECTIONS.fetch_add(1, SeqCst);
            stream.set_nodelay(true).unwrap();
            tokio::spawn(connection(stream, name));
        }
        drop(listener);
        while fs::remove_file("open").is_err() {
            sleep(Duration::from_millis(5)).await;
        }
    }
}

fn listen_aside(port: &str) -> TcpListener {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(std::env::var_os("REUSES_PORT").is_some()).unwrap();
    socket.bind(format!("127.0.0.1:{port}").parse().unwrap()).and_then(|()| socket.listen(1)).unwrap_or_else(|error| {
        eprintln!("{error}");
        std::process::exit(98)
    })
}

async fn connection(stream: TcpStream, name: &'static str) {
    let limit = std::env::var("GOAWAY_AFTER").map_or(usize::MAX, |limit| limit.parse().unwrap());
    let (streams, is_spent) = (AtomicUsize::new(0), Notify::new());
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let is_refused = request.version() == http::Version::HTTP_2 && streams.fetch_add(1, SeqCst) >= limit;
        if is_refused {
            is_spent.notify_one();
        }
        async move {
            if is_refused { Err(h2::Error::from(h2::Reason::REFUSED_STREAM)) } else { Ok(serve(request, name).await) }
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().half_close(std::env::var_os("WORKS_ON").is_some());
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = is_spent.notified() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

fn text(text: impl Into<Bytes>) -> Body {
    Full::new(text.into()).boxed_unsync()
}

async fn serve(mut request: Request<Incoming>, name: &str) -> Response<Body> {
    let argument = request.uri().query().unwrap_or_default().to_owned();
    if request.uri().path() == "/healthz" {
        PROBED.store(true, SeqCst);
    } else if !PROBED.load(SeqCst) {
        note("unprobed");
    }
    let status = if IS_BROKEN.load(SeqCst) && request.uri().path() != "/healthz" { 500 } else { 200 };
    match request.uri().path() {
        _ if ONLY_UPGRADES.load(SeqCst) => return Response::builder().status(426).body(text("")).unwrap(),
        "/kibibytes" | "/messages" if status == 500 => {}
        "/status" => return Response::builder().status(argument.as_str()).body(text(name.to_owned())).unwrap(),
        // Answers with the request's own headers, and with the status and the body that two of them hold.
        "/mirror" => {
            let mut headers = request.headers().clone();
            let (status, body) = (headers.remove("x-status").unwrap(), headers.remove("x-body").unwrap());
            let mut response =
                Response::builder().status(status.as_bytes()).body(text(body.as_bytes().to_vec())).unwrap();
            *response.headers_mut() = headers;
            return response;
        }
        "/shop" if request.headers()["host"] != "shop.example" => {
            note("rejected");
            return Response::builder().status(400).body(text("")).unwrap();
        }
        "/slow-page" => {
            let rest = async {
                while !fs::exists("release").unwrap() {
                    sleep(Duration::from_millis(5)).await;
                }
                "dy></html>"
            };
            let pieces = stream::iter(["<html><body></bo"]).chain(stream::once(rest));
            let body = StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece.into()))));
            return Response::builder().header("content-type", "text/html").body(body.boxed_unsync()).unwrap();
        }
        "/print" => println!("{argument}"),
        "/variable" => return Response::new(text(std::env::var(argument).unwrap_or("unset".into()))),
        "/connections" => return Response::new(text(CONNECTIONS.load(SeqCst).to_string())),
        "/header" => {
            return Response::new(text(format!("{:?} {:?}", request.version(), request.headers().get(argument))));
        }
        // As a reloader does, until it can remove the file `open`. The query may name the only app that does.
        "/close" if name.starts_with(&argument) => CLOSE.notify_one(),
        "/exit" => {
            eprintln!("fatal: told to exit");
            std::process::exit(argument.parse().unwrap());
        }
        "/answer-and-exit" => drop(tokio::spawn(async {
            sleep(Duration::from_millis(20)).await;
            std::process::exit(6)
        })),
        "/hold" => {
            note("holding");
            while !fs::exists("release").unwrap() {
                sleep(Duration::from_millis(5)).await;
            }
        }
        "/post" => match request.into_body().collect().await {
            Ok(body) => {
                let busy = BUSY.fetch_add(1, SeqCst) + 1;
                note(&format!("post {argument} {} {busy}", body.to_bytes().len()));
                sleep(Duration::from_millis(if argument.starts_with("slow") { 20 } else { 2 })).await;
                BUSY.fetch_sub(1, SeqCst);
            }
            Err(_) => return Response::builder().status(400).body(text("")).unwrap(),
        },
        "/kibibytes" => {
            let pieces =
                (0..argument.parse().unwrap()).map(|_: u32| Ok(Frame::data(Bytes::from_static(&[b'x'; 1024]))));
            return Response::new(StreamBody::new(stream::iter(pieces)).boxed_unsync());
        }
        "/messages" => {
            let messages =
                (0..argument.parse().unwrap()).map(|_: u32| Ok(Frame::data(Bytes::from_static(b"ten bytes!"))));
            return Response::new(StreamBody::new(stream::iter(messages)).boxed_unsync());
        }
        "/rows" => {
            let rows = stream::iter(0..argument.parse().unwrap()).then(async |_: u32| {
                sleep(Duration::from_millis(50)).await;
                Ok(Frame::data("a,b\n".into()))
            });
            let media_type = request.headers().get("accept").map_or(&b"text/csv"[..], |asked| asked.as_bytes());
            return Response::builder()
                .header("content-type", media_type)
                .body(StreamBody::new(rows).boxed_unsync())
                .unwrap();
        }
        "/tokens" => {
            request.into_body().collect().await.unwrap();
            let tokens = stream::iter(0..20).then(async |_| {
                sleep(Duration::from_millis(50)).await;
                Ok(Frame::data("data: token\n\n".into()))
            });
            return Response::builder()
                .header("content-type", argument)
                .body(StreamBody::new(tokens).boxed_unsync())
                .unwrap();
        }
        "/ws" => {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                let mut socket =
                    WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await.ok()?), Role::Server, None).await;
                loop {
                    let message = socket.next().await?.ok().filter(|message| !message.is_close())?;
                    if socket.send(message).await.is_err() {
                        return Some(());
                    }
                }
            });
            return create_response_with_body(&request, || text("")).unwrap();
        }
        _ => {}
    }
    Response::builder().status(status).body(text(name.to_owned())).unwrap()
}
