//! The three timeouts.

use std::time::{Duration, Instant};

use http::Response;
use http_body_util::BodyExt;

use crate::support::*;

#[tokio::test]
async fn before_the_head_each_gives_504_and_cancels_the_request() {
    for flags in
        ["--timeout 1s", "--response-start-timeout 1s", "--idle-timeout 1s", "--timeout 1s --on-disconnect finish"]
    {
        let mut app = App::start();
        let anteroom = Setup::upstream(app.port, flags).ready().await;
        for got in VERSIONS.map(|version| anteroom.send(version, get("/", &[]))) {
            let seen = app.next().await;
            let got = got.await.unwrap();
            assert_eq!(got.said(), "504 request timeout", "{flags}");
            assert_eq!(got.headers["proxy-status"], "anteroom; error=http_response_timeout");
            seen.cancelled().await;
        }
        anteroom.until_metric("requests_in_flight", 0).await;
    }
}

#[tokio::test]
async fn an_informational_response_counts_as_the_start() {
    for mode in ["cancel", "finish"] {
        let mut app = RawApp::start();
        let anteroom =
            Setup::upstream(app.port, &format!("--response-start-timeout 1s --on-disconnect {mode}")).ready().await;
        let (hinted, mut server) = (anteroom.begin("/"), app.next().await);
        server.write("HTTP/1.1 103 Early Hints\r\n\r\n").await;
        assert_eq!(anteroom.get("/later-and-silent").await.status, 504);
        server.write("HTTP/1.1 204 No Content\r\n\r\n").await;
        assert_eq!(hinted.await.unwrap().status, 204);
    }
}

#[tokio::test]
async fn waiting_counts() {
    let anteroom = Setup::sidecar(free_port(), "").env("REVISION_TIMEOUT_SECONDS", "1").start().await;
    assert_eq!(anteroom.get("/").await.said(), "504 request timeout");
    assert_eq!(anteroom.metric("queue_length").await, 0.);
}

#[tokio::test]
async fn in_a_body_a_timeout_aborts_and_appends_nothing() {
    let mut app = App::start();
    for flags in ["--timeout 2s", "--idle-timeout 2s --on-disconnect finish"] {
        let anteroom = Setup::sidecar(app.port, flags).ready().await;
        let mut open = Vec::new();
        for version in VERSIONS {
            let ((mut download, body), mut client) = (channel(), anteroom.client(version).await);
            download.send_data("part".into()).await.unwrap();
            let (response, _) =
                tokio::join!(client.send(get("/", &[])), async { app.next().await.respond(Response::new(body)) });
            open.push((response.unwrap().into_body(), download));
        }
        for (body, _) in &mut open {
            assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "part");
            assert!(soon("the abort", body.frame()).await.unwrap().is_err());
        }
        anteroom.until_metric(r#"requests_total{outcome="timeout"}"#, 2).await;
        anteroom.until_metric("requests_in_flight", 0).await;
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_cannot_outlast_the_timeout() {
    let anteroom = Setup::app("--timeout 1s", "ok").ready().await;
    let _unread = anteroom.raw("GET /kibibytes?9000000 HTTP/1.1\r\nHost: h\r\n\r\n").await;
    let _also_unread = anteroom.client(Version::HTTP_2).await.send(get("/kibibytes?9000000", &[])).await.unwrap();
    anteroom.until_metric(r#"requests_total{outcome="timeout"}"#, 2).await;
    anteroom.until_metric("requests_in_flight", 0).await;
}

#[tokio::test]
async fn a_busy_tunnel_stays_open_and_a_silent_one_is_closed() {
    let mut app = RawApp::start();
    let setup = Setup::sidecar(app.port, "").env("REVISION_RESPONSE_START_TIMEOUT_SECONDS", "2");
    let anteroom = setup.env("REVISION_IDLE_TIMEOUT_SECONDS", "2").ready().await;
    let mut client = anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n").await;
    let mut server = app.next().await;
    server.head().await;
    server.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n").await;
    client.head().await;

    // Only the client speaks, for longer than either timeout.
    let (began, mut pace) = (Instant::now(), tokio::time::interval(Duration::from_millis(100)));
    let mut last_frame = began;
    while last_frame - began < Duration::from_secs(3) {
        pace.tick().await;
        last_frame = Instant::now();
        client.write("x").await;
        server.through("x").await;
    }
    assert_eq!(client.rest().await.0, "");
    assert!(last_frame.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn before_knative_1_19_the_revision_timeout_ends_with_the_head() {
    let mut app = App::start();
    let setup = Setup::sidecar(app.port, "").env("REVISION_TIMEOUT_SECONDS", "1");
    let anteroom = setup.env("SERVING_REQUEST_METRICS_BACKEND", "").ready().await;
    let (streaming, (mut sender, body)) = (anteroom.begin("/"), channel());
    app.next().await.respond(http::Response::new(body));
    let (unanswered, _seen) = (anteroom.begin("/"), app.next().await);
    assert_eq!(unanswered.await.unwrap().status, 504);
    sender.send_data("late".into()).await.unwrap();
    drop(sender);
    assert_eq!(streaming.await.unwrap().said(), "200 late");
}
