//! The request timeout, the response start timeout and the idle timeout.

use std::time::Duration;

use http::Version;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};

use super::harness::*;
use crate::{
    proxy::{
        BufferMode,
        OnDisconnect::{Cancel, Finish},
        Timeouts,
    },
    telemetry::metrics::Outcome,
};

const LIMIT: Duration = seconds(20);
const NONE: Timeouts = Timeouts { total: None, response_start: None, idle: None };
const TOTAL: Timeouts = Timeouts { total: Some(LIMIT), ..NONE };
const RESPONSE_START: Timeouts = Timeouts { response_start: Some(LIMIT), ..NONE };
const IDLE: Timeouts = Timeouts { idle: Some(LIMIT), ..NONE };

#[tokio::test(start_paused = true)]
async fn before_the_head_each_gives_504_and_cancels_the_request() {
    for (timeouts, on_disconnect) in [(TOTAL, Cancel), (RESPONSE_START, Cancel), (IDLE, Cancel), (TOTAL, Finish)] {
        let mut app = App::start();
        let setup = Setup { timeouts, on_disconnect, ..Setup::default() };
        let anteroom = setup.start(app.address);
        for version in VERSIONS {
            let began = Instant::now();
            let response = anteroom.begin(version, get()).await;
            let seen = app.next().await;
            let response = eventually(response).await.unwrap();
            assert_eq!(began.elapsed(), LIMIT, "{setup:?} {version:?}");
            assert_eq!(response.headers()["proxy-status"], "anteroom; error=http_response_timeout");
            assert_eq!(said(response).await, "504 request timeout");
            seen.cancelled().await;
            instantly(anteroom.idle()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_informational_response_counts_as_the_start() {
    for on_disconnect in [Cancel, Finish] {
        let app = RawApp::start();
        let anteroom = Setup { timeouts: RESPONSE_START, on_disconnect, ..Setup::default() }.start(app.address);
        let mut hinted = anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await;
        let mut server = app.next().await;
        server.write("HTTP/1.1 103 Early Hints\r\n\r\n").await;
        assert!(hinted.head().await.starts_with("HTTP/1.1 103"));

        let silent = anteroom.begin(Version::HTTP_11, get()).await;
        let _silent_server = app.next().await;
        assert_eq!(eventually(silent).await.unwrap().status(), 504);
        sleep(LIMIT).await;
        server.write("HTTP/1.1 204 No Content\r\n\r\n").await;
        assert!(hinted.head().await.starts_with("HTTP/1.1 204"), "{on_disconnect:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_body_a_timeout_aborts_and_appends_nothing() {
    const PAUSE: Duration = seconds(5);
    // A piece of the body restarts the idle timeout alone.
    for (timeouts, on_disconnect, cut_after) in [(TOTAL, Cancel, LIMIT), (IDLE, Finish, PAUSE + LIMIT)] {
        let mut app = App::start();
        let anteroom =
            Setup { timeouts, on_disconnect, buffer: BufferMode::Small, ..Setup::default() }.start(app.address);
        for version in VERSIONS {
            let began = Instant::now();
            let (mut download, body) = channel();
            let response = anteroom.begin(version, get()).await;
            app.next().await.respond(body);
            let mut body = instantly(response).await.unwrap().into_body();
            sleep(PAUSE).await;
            download.send_data("part".into()).await.unwrap();
            assert_eq!(instantly(body.frame()).await.unwrap().unwrap().into_data().unwrap(), "part");
            assert!(eventually(body.frame()).await.unwrap().is_err());
            assert_eq!(began.elapsed(), cut_after, "{timeouts:?} {version:?}");
            instantly(anteroom.idle()).await;
        }
        assert_eq!(anteroom.outcomes(), [Outcome::Timeout; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_tunnel_stays_open_and_a_silent_one_is_closed() {
    let app = RawApp::start();
    let timeouts = Timeouts { total: Some(seconds(300)), response_start: Some(LIMIT), idle: Some(LIMIT) };
    let anteroom = Setup { timeouts, ..Setup::default() }.start(app.address);
    let (mut client, mut server) = anteroom.tunnel(&app).await;
    // Only the client speaks, for longer than either timeout.
    for _ in 0..3 {
        sleep(LIMIT - seconds(1)).await;
        client.write("x").await;
        server.through("x").await;
    }
    let last_byte = Instant::now();
    assert_eq!(client.rest().await, "");
    assert_eq!(last_byte.elapsed(), LIMIT);
}
