//! Stopping `run`, and draining `sidecar`.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

const UPGRADE: &str = "GET /ws HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                       Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: YW50ZXJvb20gdGVzdGtleQ==\r\n\r\n";

async fn check(anteroom: &Anteroom) -> String {
    anteroom
        .send(Version::HTTP_11, get("/", &[("user-agent", "kube-probe/1"), ("k-network-probe", "queue")]))
        .await
        .unwrap()
        .said()
}

fn hook(anteroom: &Anteroom) -> tokio::task::JoinHandle<Got> {
    let address = anteroom.port(8022);
    tokio::spawn(
        async move { Client::connect(address, Version::HTTP_11).await.fetch(get("/wait-for-drain", &[])).await },
    )
}

async fn terminate(anteroom: &Anteroom) {
    anteroom.signal(Signal::TERM);
    anteroom.until_condition("Ready", "Draining").await;
}

#[tokio::test]
async fn run_fails_readiness_finishes_requests_and_is_not_held_up_by_a_websocket() {
    let mut anteroom = Setup::app("--stop-timeout 10m", "ok").ready().await;
    let (held, mut socket) = (anteroom.begin("/hold"), anteroom.raw(UPGRADE).await);
    assert!(socket.head().await.starts_with("HTTP/1.1 101"));
    until("the request", async || !anteroom.ledger("holding").is_empty()).await;
    terminate(&anteroom).await;
    assert_eq!(check(&anteroom).await, "503 shutting down\n");

    until("new requests to be refused", async || anteroom.get("/").await.said().starts_with("503 shutting down")).await;

    anteroom.write("release", "");
    let got = held.await.unwrap();
    assert!(got.status == 200 && got.headers["connection"] == "close");
    assert_eq!(socket.rest().await.0, "");
    // The wait for a client that never closes its side is tested on a paused clock.
    drop(socket);
    assert_eq!(anteroom.exit_code().await, Some(0));
    assert!(!is_alive(&anteroom.ledger("start")[0]));
}

#[tokio::test]
async fn a_second_signal_exits_at_once() {
    let mut anteroom = Setup::sidecar(free_port(), "--drain-quiet-period 1h").start().await;
    terminate(&anteroom).await;
    anteroom.signal(Signal::TERM);
    assert_eq!(anteroom.exit_code().await, Some(1));
}

#[tokio::test]
async fn requests_that_wait_for_readiness_are_let_go() {
    let anteroom = Setup::sidecar(free_port(), "--hold-timeout 1h --drain-quiet-period 1h").start().await;
    let held = anteroom.begin("/");
    anteroom.until_metric("queue_length", 1).await;
    terminate(&anteroom).await;
    assert_eq!(held.await.unwrap().said(), "503 shutting down\n");
}

#[tokio::test]
async fn a_hook_with_no_signal_resets_even_with_a_hung_request() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    let (_hung, _seen) = (anteroom.begin("/"), app.next().await);
    let (began, hook) = (Instant::now(), hook(&anteroom));
    until("the drain", async || check(&anteroom).await == "503 shutting down\n").await;
    assert_eq!(hook.await.unwrap().said(), "200 ");
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!(check(&anteroom).await, "200 queue");
}

#[tokio::test]
async fn the_quiet_period_restarts_with_each_request_and_connections_are_kept_through_it() {
    let mut app = App::start();
    let mut anteroom = Setup::sidecar(app.port, "--drain-quiet-period 3s").ready().await;
    let mut clients = [anteroom.client(Version::HTTP_11).await, anteroom.client(Version::HTTP_2).await];
    terminate(&anteroom).await;
    let (hook, mut last_request) = (hook(&anteroom), Instant::now());
    for _ in 0..3 {
        for client in &mut clients {
            last_request = Instant::now();
            let (got, ()) = tokio::join!(client.fetch(get("/", &[])), async { app.next().await.answer(200, "") });
            assert!(got.status == 200 && !got.headers.contains_key("connection"), "{got:?}");
            assert_eq!(check(&anteroom).await, "503 shutting down\n");
        }
    }
    assert_eq!(hook.await.unwrap().status, 200);
    assert!(last_request.elapsed() >= Duration::from_secs(3));
    assert_eq!(anteroom.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_stream_that_a_client_had_queued_behind_its_answer_to_the_goaway_is_served() {
    use crate::support::frames::*;
    let mut app = App::start();
    let mut anteroom = Setup::sidecar(app.port, "--drain-quiet-period 0").ready().await;
    let mut client = anteroom.raw("").await;
    client.open_http2(65_535).await;
    client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, GET).await;
    let running = app.next().await;
    anteroom.signal(Signal::TERM);
    client.frame_of(GOAWAY).await;
    client.frame_of(PING).await;
    // As gRPC's C core begins a call.
    let call = [frame(HEADERS, END_HEADERS, 3, POST), frame(WINDOW_UPDATE, 0, 3, &[0, 0, 0, 5])];
    client.send_bytes(&[&call.concat()[..], &frame(DATA, END_STREAM, 3, b"late")].concat()).await;

    let mut late = app.next().await;
    assert_eq!(late.body().await.unwrap(), "late");
    for (seen, stream) in [(running, 1), (late, 3)] {
        seen.answer(200, "");
        let head = client.frame_of(HEADERS).await;
        assert!(head.stream == stream && head.payload.starts_with(OK), "{head:?}");
    }
    assert_eq!(client.frame_of(GOAWAY).await.payload, [0, 0, 0, 3, 0, 0, 0, 0]);
    drop(client);
    assert_eq!(anteroom.exit_code().await, Some(0));
}

#[tokio::test]
async fn the_hook_waits_for_ordinary_requests_and_the_exit_for_everything() {
    let mut app = App::start();
    let mut anteroom = Setup::sidecar(app.port, "--drain-quiet-period 0 --stop-timeout 100ms").ready().await;
    let (stream, (mut events, body)) = (anteroom.send(Version::HTTP_2, get("/", &[])), channel());
    app.next().await.respond(http::Response::new(body));
    let (ordinary, seen) = (anteroom.begin("/"), app.next().await);
    terminate(&anteroom).await;
    let hook = hook(&anteroom);
    until("the port to close", async || tokio::net::TcpStream::connect(anteroom.address).await.is_err()).await;
    assert_eq!(
        Client::connect(anteroom.port(9090), Version::HTTP_11).await.fetch(get("/metrics", &[])).await.status,
        200
    );
    assert!(!hook.is_finished());

    seen.answer(200, "done");
    assert_eq!((ordinary.await.unwrap().status, hook.await.unwrap().status), (200, 200));
    events.send_data("last".into()).await.unwrap();
    assert!(anteroom.is_running());
    drop(events);
    assert_eq!(stream.await.unwrap().said(), "200 last");
    assert_eq!(anteroom.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_sidecar_outlives_its_last_tunnel() {
    let port = free_port();
    let _app = Setup::app(&format!("--port {port}"), "ok").ready().await;
    let mut anteroom = Setup::sidecar(port, "--drain-quiet-period 0").ready().await;
    let mut socket = anteroom.raw(UPGRADE).await;
    socket.head().await;
    terminate(&anteroom).await;
    hook(&anteroom).await.unwrap();
    // A text frame, masked with zeros.
    tokio::io::AsyncWriteExt::write_all(&mut socket.0, b"\x81\x82\0\0\0\0hi").await.unwrap();
    socket.through("hi").await;
    drop(socket);
    assert_eq!(anteroom.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_slow_reader_that_keeps_talking_gets_all_of_a_finished_response() {
    use crate::support::frames::*;
    const SIZE: usize = 2 << 20;
    let setups: [fn(u16) -> Setup; 2] =
        [|port| Setup::upstream(port, ""), |port| Setup::sidecar(port, "--drain-quiet-period 0")];
    let cases = setups.into_iter().flat_map(|setup| [None, Some(65_535), Some(1 << 24)].map(|it| (setup, it)));
    join_all(cases.map(async |(setup, window)| {
        let mut app = App::start();
        let mut anteroom = setup(app.port).ready().await;
        let mut client = anteroom.raw(if window.is_none() { "GET / HTTP/1.1\r\nHost: h\r\n\r\n" } else { "" }).await;
        if let Some(window) = window {
            client.open_http2(window).await;
            client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, GET).await;
        }
        app.next().await.answer(200, &"x".repeat(SIZE));
        anteroom.signal(Signal::TERM);

        let (mut received, mut last_streams) = (0, Vec::new());
        let mut pace = tokio::time::interval(Duration::from_millis(5));
        if window.is_none() {
            client.head().await;
            while received < SIZE {
                pace.tick().await;
                // The start of a next request, which will not be read.
                let _ = client.0.try_write(b"G");
                received += tokio::io::AsyncReadExt::read_exact(&mut client.0, &mut [0; 16_384]).await.unwrap();
            }
        } else {
            while let Some(frame) = client.frame().await {
                pace.tick().await;
                if frame.kind == GOAWAY {
                    last_streams.push(u32::from_be_bytes(frame.payload[..4].try_into().unwrap()));
                } else if frame.kind == DATA && !frame.payload.is_empty() {
                    received += frame.payload.len();
                    client.send_frame(WINDOW_UPDATE, 0, 1, &(frame.payload.len() as u32).to_be_bytes()).await;
                }
            }
            assert_eq!(last_streams, [i32::MAX as u32, 1]);
        }
        assert_eq!(received, SIZE, "{window:?}");
        drop(client);
        assert_eq!(anteroom.exit_code().await, Some(0));
    }))
    .await;
}

#[tokio::test]
async fn a_stream_of_tokens_outlasts_a_signal_and_a_deploy() {
    for (version, media_type, is_deploy) in [
        (Version::HTTP_11, "text/event-stream", false),
        (Version::HTTP_2, "text/event-stream", true),
        (Version::HTTP_2, "application/x-ndjson", false),
    ] {
        let anteroom = Setup::app("--stop-timeout 100ms --keep-warm 0", "ok").ready().await;
        let mut client = anteroom.client(version).await;
        let tokens = client.send(post(&format!("/tokens?{media_type}"), text("prompt"))).await.unwrap();
        if is_deploy {
            assert_eq!(anteroom.command("deploy").await.unwrap().0, 0);
        } else {
            anteroom.signal(Signal::TERM);
        }
        assert_eq!(Got::read(tokens).await.unwrap().text(), "data: token\n\n".repeat(20));
    }
}

#[tokio::test]
async fn an_app_that_cannot_run_twice_finishes_its_requests_while_new_ones_can_wait() {
    let start = async |flags: &str| {
        Setup::app(&format!("--port {} --stop-timeout 100ms {flags}", free_port()), "ok").ready().await
    };
    let anteroom = start("").await;
    let mut client = anteroom.client(Version::HTTP_11).await;
    let tokens = client.send(post("/tokens?text/event-stream", text("prompt"))).await.unwrap();
    anteroom.succeed("deploy").await;
    assert_eq!(Got::read(tokens).await.unwrap().text(), "data: token\n\n".repeat(20));

    for (flags, limit) in [("--hold-timeout 400ms", "200ms"), ("--watch script", "100ms")] {
        let anteroom = start(flags).await;
        let hung = anteroom.send(Version::HTTP_11, post("/hold", text("")));
        until("the app to have it", async || anteroom.ledger("holding").len() == 1).await;
        anteroom.succeed("deploy").await;
        assert_eq!(hung.await.unwrap().status, 502);
        anteroom.until_logged(&format!("requests have not finished within {limit}")).await;
    }
}

#[tokio::test]
async fn the_hook_waits_for_a_slow_first_token_and_for_no_subscription() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "--drain-quiet-period 0 --stop-timeout 100ms").ready().await;
    let listen = http::Request::post("/").header("mcp-method", "subscriptions/listen").body(text("{}")).unwrap();
    let mut streams = Vec::new();
    for (request, first) in [
        (get("/", &[("accept", "text/event-stream")]), ""),
        (listen, ""),
        (get("/", &[]), "data: 1\n\n"),
        (post("/", text("subscribe")), "data: 1\n\n: keep-alive\n\n"),
        (post("/", text("prompt")), ""),
    ] {
        let (mut client, (mut events, body)) = (anteroom.client(Version::HTTP_11).await, channel());
        let head = http::Response::builder().header("content-type", "Text/Event-Stream; charset=utf-8");
        let (response, ()) =
            tokio::join!(client.send(request), async { app.next().await.respond(head.body(body).unwrap()) });
        events.send_data(first.into()).await.unwrap();
        streams.push((response.unwrap(), events));
    }
    // A stalled client is cut after the stop timeout, which shows that the silence has lasted as long.
    let mut stalled = anteroom.raw(BODY_TO_COME).await;
    anteroom.until_metric("requests_buffering", 1).await;
    terminate(&anteroom).await;
    let hook = hook(&anteroom);
    stalled.head().await;
    for _ in 0..20 {
        anteroom.status().await;
    }
    assert!(!hook.is_finished());
    streams.pop();
    assert_eq!(hook.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_subscription_ends_with_the_app_which_is_not_blamed_for_that() {
    let mut anteroom = Setup::app("--stop-timeout 1h", "ok").ready().await;
    let mut client = anteroom.client(Version::HTTP_11).await;
    let events = client.send(get("/rows?100000", &[("accept", "text/event-stream")])).await.unwrap();
    anteroom.signal(Signal::TERM);
    assert!(Got::read(events).await.is_err());
    assert_eq!(anteroom.exit_code().await, Some(0));
    assert!(!anteroom.log().contains("broke off"), "{}", anteroom.log());
}

#[tokio::test]
async fn a_download_that_still_delivers_outlasts_the_stop_timeout_but_not_the_drain_timeout() {
    let cases = [("deploy", "5m", true), ("stop", "off", true), ("deploy", "100ms", false), ("stop", "100ms", false)];
    join_all(cases.map(async |(command, drain_timeout, is_whole)| {
        let flags = format!("--stop-timeout 1s --keep-warm 0 --drain-timeout {drain_timeout}");
        let anteroom = Setup::app(&flags, "ok").ready().await;
        let mut client = anteroom.client(Version::HTTP_11).await;
        let rows = client.send(get(if is_whole { "/rows?60" } else { "/rows?100000" }, &[])).await.unwrap();
        let (_, got) = tokio::join!(anteroom.succeed(command), Got::read(rows));
        assert_eq!(got.ok().map(|got| got.text()), is_whole.then(|| "a,b\n".repeat(60)), "{command}");
    }))
    .await;
}

#[tokio::test]
async fn a_sidecars_drain_ends_at_the_revisions_timeout() {
    let mut app = App::start();
    let setup = Setup::sidecar(app.port, "--drain-quiet-period 0 --timeout 0");
    let mut anteroom = setup.env("REVISION_TIMEOUT_SECONDS", "2").ready().await;
    let (_client, _seen) = (anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await, app.next().await);
    let hook = hook(&anteroom);
    terminate(&anteroom).await;
    assert_eq!((hook.await.unwrap().status, anteroom.exit_code().await), (200, Some(0)));
}
