//! Every wait for a client ends: when it stalls, when it leaves, and when it idles at the connection limit.

use std::time::Duration;

use http::Response;
use http_body_util::BodyExt;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

const GET: &str = "GET / HTTP/1.1\r\nHost: h\r\n\r\n";
const HALF_A_POST: &str = "POST /post HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n\r\nhi";
const UPGRADE: &str = "GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n";
const SWITCH: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n";
const STALLED: &str = r#"requests_total{outcome="client_stalled"}"#;

/// Resolves when anteroom has closed the connection.
async fn flood(mut server: Raw) {
    soon("the connection to close", async { while server.0.write_all(&[b'x'; 1 << 16]).await.is_ok() {} }).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_is_cut() {
    for flags in ["--buffer-limit 8Mi", "--buffer off"] {
        let mut app = RawApp::start();
        let flags = format!("--stall-timeout 200ms --upstream-protocol http1 {flags}");
        let anteroom = Setup::upstream(app.port, &flags).ready().await;
        for (request, response) in [(GET, "HTTP/1.1 200 OK\r\n\r\n"), (UPGRADE, SWITCH)] {
            let (_client, mut server) = (anteroom.raw(request).await, app.next().await);
            server.write(response).await;
            flood(server).await;
        }
        let mut client = anteroom.client(Version::HTTP_2).await;
        let (response, ()) = tokio::join!(client.send(get("/", &[])), async {
            let mut server = app.next().await;
            server.write("HTTP/1.1 200 OK\r\n\r\n").await;
            flood(server).await;
        });
        assert!(Got::read(response.unwrap()).await.is_err());
        anteroom.until_metric(STALLED, 3).await;
        anteroom.until_metric("buffer_file_bytes", 0).await;
    }
}

/// The time that passes is the input here. A stalled client beside the others shows that it is long enough.
#[tokio::test]
async fn a_quiet_app_an_idle_conversation_and_a_slow_client_are_no_stall() {
    let (mut app, mut raw_app) = (App::start(), RawApp::start());
    let anteroom = Setup::upstream(app.port, "--stall-timeout 2s --stream /duplex").ready().await;
    let plain = Setup::upstream(raw_app.port, "--stall-timeout 2s --buffer off").ready().await;
    let mut open = Vec::new();
    for (path, media_type) in [("/", "application/grpc"), ("/duplex", "text/plain")] {
        let ((upload, body), (download, response)) = (channel(), channel());
        let request = http::Request::post(path).header("content-type", media_type).body(body).unwrap();
        let got = anteroom.send(Version::HTTP_2, request);
        open.push((upload, download, got, app.next().await.respond_early(Response::new(response))));
    }
    let (_unanswered, _seen) = (anteroom.begin("/"), app.next().await);
    let (_idle, mut socket) = (plain.raw(UPGRADE).await, raw_app.next().await);
    socket.write(SWITCH).await;
    let mut uploader = anteroom.raw("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 1000000\r\n\r\n").await;
    let (mut reader, mut server) = (plain.raw(GET).await, raw_app.next().await);
    server.write("HTTP/1.1 200 OK\r\n\r\n").await;
    tokio::spawn(flood(server));
    // The portable code sees progress only in a writable socket, which on Linux takes a megabyte or so of reading.
    let mut piece = vec![0; if is_portable() { 1 << 20 } else { 1 << 15 }];

    for count in 1..=2 {
        let _stalled = anteroom.raw(HALF_A_POST).await;
        until("the stalled one to be cut", async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            uploader.write("x").await;
            reader.0.read_exact(&mut piece).await.unwrap();
            anteroom.metric(STALLED).await == f64::from(count)
        })
        .await;
    }
    assert_eq!([anteroom.metric("requests_total").await, plain.metric("requests_total").await], [2., 0.]);
}

#[tokio::test]
async fn a_shutdown_or_a_deploy_gives_a_stalled_client_only_the_stop_timeout() {
    for (buffer, command) in [("all", "stop"), ("off", "stop"), ("off", "deploy")] {
        let flags = format!("--stall-timeout 0 --stop-timeout 200ms --keep-warm 0 --buffer {buffer}");
        let anteroom = Setup::app(&flags, "ok").ready().await;
        let (mut uploader, mut readers) = (anteroom.raw(HALF_A_POST).await, Vec::new());
        for version in VERSIONS {
            let mut client = anteroom.client(version).await;
            readers.push((client.send(get("/kibibytes?30000", &[])).await.unwrap(), client));
        }
        let first = anteroom.apps().remove(0);
        anteroom.succeed(command).await;
        until("the app to stop", async || !is_alive(&first)).await;
        assert!(uploader.head().await.starts_with("HTTP/1.1 408"), "{buffer} {command}");
    }
}

#[tokio::test]
async fn a_sidecars_hook_is_not_held_by_a_stalled_client() {
    let app = App::start();
    let mut anteroom =
        Setup::sidecar(app.port, "--drain-quiet-period 0 --stop-timeout 200ms --stall-timeout 1h").ready().await;
    let mut uploader = anteroom.raw(HALF_A_POST).await;
    anteroom.until_metric("requests_buffering", 1).await;
    anteroom.signal(Signal::TERM);
    assert!(uploader.head().await.starts_with("HTTP/1.1 408"));
    assert_eq!(anteroom.exit_code().await, Some(0));
}

#[tokio::test]
async fn the_slot_of_a_client_that_left_is_kept_until_the_app_has_answered_or_closed() {
    let mut app = RawApp::start();
    let anteroom =
        Setup::upstream(app.port, "--concurrency 1 --buffer off --stall-timeout 1h --stop-timeout 0").ready().await;
    for (request, before, after) in [
        (GET, "", "HTTP/1.1 200 OK\r\n"),
        (GET, "", ""),
        (HALF_A_POST, "", "HTTP/1.1 400 Cut\r\n\r\n"),
        (GET, "HTTP/1.1 200 OK\r\n\r\n", "more"),
    ] {
        let (mut client, mut server) = (anteroom.raw(request).await, app.next().await);
        server.write(before).await;
        if !before.is_empty() {
            client.head().await;
        }
        drop(client);
        assert!(server.rest().await.1.is_ok(), "the app is told");
        if before.is_empty() {
            server.write("HTTP/1.1 103 Early Hints\r\n\r\n").await;
        }
        let next = anteroom.begin("/next");
        anteroom.until_metric("queue_length", 1).await;
        assert!(app.is_untouched());

        server.write(after).await;
        let _kept_open = Some(server).filter(|_| !after.is_empty());
        app.next().await.write("HTTP/1.0 204 No Content\r\n\r\n").await;
        assert_eq!(next.await.unwrap().status, 204);
    }
    assert_eq!(anteroom.metric(r#"requests_total{outcome="client_left"}"#).await, 4.);
}

#[tokio::test]
async fn an_app_that_never_reacts_keeps_such_a_slot_for_the_stall_timeout() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--concurrency 1 --stall-timeout 200ms").ready().await;
    let (client, _server) = (anteroom.raw(GET).await, app.next().await);
    drop(client);
    anteroom.until_metric("requests_in_flight", 0).await;
}

#[tokio::test]
async fn with_finish_a_client_that_left_the_queue_is_not_served_and_an_endless_response_ends() {
    let mut app = RawApp::start();
    let flags = "--concurrency 1 --on-disconnect finish --stall-timeout 200ms --access-log";
    let anteroom = Setup::upstream(app.port, flags).ready().await;
    let (running, mut server) = (anteroom.raw(GET).await, app.next().await);
    for request in [GET, &format!("{HALF_A_POST}hi"), &GET.repeat(2)] {
        let waiting = anteroom.raw(request).await;
        anteroom.until_metric("queue_length", 1).await;
        drop(waiting);
        anteroom.until_metric("queue_length", 0).await;
    }
    drop(running);
    until("a 499 for each", async || anteroom.read("stdout.log").matches("\" 499 ").count() == 4).await;
    assert_eq!(anteroom.metric("requests_in_flight").await, 1.);
    server.write("HTTP/1.1 200 OK\r\n\r\n").await;
    flood(server).await;
    anteroom.until_metric("requests_in_flight", 0).await;
    assert!(app.is_untouched());
}

#[tokio::test]
async fn at_the_connection_limit_the_longest_idle_gives_way_and_no_busy_one() {
    type Limit = fn(Setup) -> Setup;
    let limits: [Limit; 2] = [|it| it.through("prlimit", &["--nofile=400"]), |it| it.args(&["--memory-budget", "1Mi"])];
    for limit in limits {
        let mut app = App::start();
        let anteroom = limit(Setup::upstream(app.port, "")).ready().await;
        let (mut streaming, (mut events, body)) = (anteroom.client(Version::HTTP_11).await, channel());
        let (stream, ()) =
            tokio::join!(streaming.send(get("/", &[])), async { app.next().await.respond(Response::new(body)) });
        let mut reading = anteroom.raw("").await;
        reading.open_http2(1).await;
        reading.send_frame(frames::HEADERS, frames::END_HEADERS | frames::END_STREAM, 1, frames::GET).await;
        app.next().await.answer(200, "!the rest");
        reading.frame_of(frames::DATA).await;
        let mut used = anteroom.client(Version::HTTP_2).await;
        tokio::join!(used.fetch(get("/", &[])), async { app.next().await.answer(200, "") });
        let mut idle = Vec::new();
        for opening in ["", "GET / HT"].repeat(200) {
            idle.push(anteroom.raw(opening).await);
        }
        let got = anteroom.begin("/");
        app.next().await.answer(200, "");
        assert_eq!(got.await.unwrap().status, 200);

        until("the oldest to be closed", async || used.is_closed()).await;
        assert_eq!([idle[0].rest().await.0, idle[1].rest().await.0], ["", ""]);
        idle[398].write(GET).await;
        app.next().await.answer(200, "");
        assert!(idle[398].head().await.starts_with("HTTP/1.1 200"));
        reading.send_frame(frames::WINDOW_UPDATE, 0, 1, &[0, 0, 0, 8]).await;
        assert_eq!(reading.frame_of(frames::DATA).await.payload, b"the rest");
        events.send_data("still here".into()).await.unwrap();
        assert_eq!(stream.unwrap().frame().await.unwrap().unwrap().into_data().unwrap(), "still here");
    }
}
