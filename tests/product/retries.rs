//! When a request is sent again, and when it never is.

use crate::support::*;

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const DONE: &str = "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n";

/// Sends the request on a pooled connection, which the app closes once it has read it.
async fn race(
    anteroom: &Anteroom,
    app: &mut RawApp,
    request: impl Fn() -> http::Request<Body>,
) -> tokio::task::JoinHandle<Got> {
    send_on_pooled(anteroom, app, || std::future::ready(anteroom.send(Version::HTTP_11, request()))).await.0
}

/// Also returns the app's end of the pooled connection, with the request still unread.
async fn send_on_pooled<T>(anteroom: &Anteroom, app: &mut RawApp, send: impl AsyncFn() -> T) -> (T, Raw) {
    loop {
        let warm_up = anteroom.begin("/");
        let mut pooled = app.next().await;
        pooled.head().await;
        pooled.write(OK).await;
        warm_up.await.unwrap();
        let sent = send().await;
        // On a stalled machine the pooled connection expires first.
        if pooled.0.peek(&mut [0]).await.is_ok_and(|count| count > 0) {
            return (sent, pooled);
        }
        app.next().await.write(DONE).await;
    }
}

#[tokio::test]
async fn a_get_survives_a_keep_alive_race_once() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let got = race(&anteroom, &mut app, || get("/raced", &[("x-kept", "1")])).await;
    let mut fresh = app.next().await;
    let head = fresh.head().await;
    assert!(
        head.starts_with("GET /raced") && head.contains("x-kept: 1") && head.matches("127.0.0.1").count() == 1,
        "{head}"
    );
    fresh.write("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok").await;
    assert_eq!(got.await.unwrap().said(), "200 ok");

    let got = race(&anteroom, &mut app, || get("/", &[])).await;
    drop(app.next().await);
    assert_eq!(got.await.unwrap().status, 502);
    assert!(app.is_untouched());
}

#[tokio::test]
async fn a_request_that_is_sent_again_has_the_same_head_byte_for_byte() {
    let most_headers: String = (0..510).map(|number| format!("x-ODD_{number}: {}\r\n", "v".repeat(400))).collect();
    let requests = [
        "GET /?q={\"a\":1} HTTP/1.1\r\nhOST: h\r\nx-ODD_case: é\r\nEmpty:\r\nX-ODD_case: 2\r\n\r\n".to_owned(),
        "PUT /old HTTP/1.0\r\nExpect: 100-continue\r\n\r\n".into(),
        "HEAD http://h/absolute HTTP/1.1\r\nHost: h\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n".into(),
        format!("GET / HTTP/1.1\r\nHost: h\r\nX-Forwarded-Proto: https\r\n{most_headers}\r\n"),
    ];
    for setup in [Setup::upstream, Setup::sidecar] {
        let mut app = RawApp::start();
        let anteroom = setup(app.port, "").ready().await;
        for request in &requests {
            let (mut client, mut pooled) =
                send_on_pooled(&anteroom, &mut app, async || anteroom.raw(request).await).await;
            let first = pooled.head().await;
            drop(pooled);
            let mut fresh = app.next().await;
            assert_eq!(fresh.head().await, first);
            fresh.write(DONE).await;
            assert!(client.head().await.contains(" 204 "));
        }
    }
}

#[tokio::test]
async fn a_request_with_effects_is_never_sent_twice() {
    for (method, body, flags) in [("POST", "", ""), ("POST", "x", ""), ("PATCH", "x", ""), ("PUT", "x", "--buffer off")]
    {
        let mut app = RawApp::start();
        let anteroom = Setup::upstream(app.port, flags).ready().await;
        let request = || http::Request::builder().method(method).body(text(body)).unwrap();
        let got = race(&anteroom, &mut app, request).await.await.unwrap();
        assert_eq!(
            (got.status, got.headers["proxy-status"].to_str().unwrap()),
            (502, "anteroom; error=connection_terminated")
        );
        assert!(app.is_untouched());
    }
}

#[tokio::test]
async fn a_put_whose_body_is_complete_survives_a_keep_alive_race_too() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    for length in [1, 2 << 20] {
        let body = "x".repeat(length) + "!";
        let request = || http::Request::put("/").body(text(body.clone())).unwrap();
        let got = race(&anteroom, &mut app, request).await;
        let (mut fresh, mut received) = (app.next().await, vec![0; body.len()]);
        assert!(fresh.head().await.to_lowercase().contains(&format!("content-length: {}\r\n", body.len())));
        soon("the body", tokio::io::AsyncReadExt::read_exact(&mut fresh.0, &mut received)).await.unwrap();
        fresh.write(DONE).await;
        assert!(received == body.as_bytes() && got.await.unwrap().status == 204);
    }
}

#[tokio::test]
async fn a_stream_that_the_app_resets_is_not_sent_again() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let (_keeps_the_connection, _open) = (anteroom.send(Version::HTTP_2, get("/", &[])), app.next().await);
    let got = anteroom.send(Version::HTTP_2, get("/", &[]));
    drop(app.next().await);
    assert!(got.await.unwrap().status == 502 && app.is_untouched());
}

#[tokio::test]
async fn a_get_that_kills_the_app_does_not_wait_for_the_next_one() {
    let anteroom = Setup::app("", "ok first").ready().await;
    anteroom.get("/").await;
    anteroom.write("script", "gate");
    assert_eq!(anteroom.get("/exit?1").await.status, 502);
}

#[tokio::test]
async fn posts_wait_out_a_dead_app_and_each_arrives_once() {
    for version in VERSIONS {
        let mut app = App::start();
        let anteroom = Setup::sidecar(app.port, "--hold-timeout 5m").ready().await;
        let pooled = anteroom.send(version, get("/", &[]));
        app.next().await.answer(200, "");
        pooled.await.unwrap();
        let port = app.kill().await;
        anteroom.status().await;

        let posts: Vec<_> = (0..5).map(|number| anteroom.send(version, post("/", text(number.to_string())))).collect();
        anteroom.until_metric("queue_length", 5).await;
        anteroom.until_condition("ContainerHealthy", "Unreachable").await;
        let (mut app, mut bodies) = (App::on(port), Vec::new());
        for _ in 0..5 {
            let mut seen = app.next().await;
            bodies.push(seen.body().await.unwrap());
            seen.answer(200, "");
        }
        for got in posts {
            assert_eq!(got.await.unwrap().status, 200);
        }
        bodies.sort();
        assert!(bodies == ["0", "1", "2", "3", "4"] && app.is_untouched(), "{bodies:?}");
    }
}

#[tokio::test]
async fn a_broken_connection_alone_withdraws_readiness_if_the_app_is_gone() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    let got = anteroom.begin("/");
    let _seen = app.next().await;
    app.kill().await;
    assert_eq!(got.await.unwrap().status, 502);
    anteroom.until_condition("Ready", "Unreachable").await;
}

#[tokio::test]
async fn a_post_is_not_written_to_a_connection_that_the_app_ended_while_it_was_idle() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    for last_words in ["", "HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n", ""] {
        let got = anteroom.send(Version::HTTP_11, post("/", text("once")));
        let mut connection = app.next().await;
        connection.through("once").await;
        connection.write(OK).await;
        assert_eq!(got.await.unwrap().said(), "200 ok");
        connection.write(last_words).await;
        drop(connection);
        // A round trip elsewhere gives anteroom the turn to hear of it.
        anteroom.status().await;
    }
}

#[tokio::test]
async fn a_body_of_unknown_length_arrives_after_an_answer_in_http10() {
    for setup in [Setup::upstream, Setup::sidecar] {
        let mut app = RawApp::start();
        let anteroom = setup(app.port, "--buffer off").ready().await;
        let (first, mut kept) = (anteroom.begin("/"), app.next().await);
        kept.head().await;
        kept.write("HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nok").await;
        assert_eq!(first.await.unwrap().said(), "200 ok");

        let upload = "POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n";
        let _client = anteroom.raw(upload).await;
        let is_reused = kept.0.peek(&mut [0]).await.is_ok_and(|count| count > 0);
        let mut connection = if is_reused { kept } else { app.next().await };
        let head = connection.head().await.to_lowercase();
        assert!(head.starts_with("post / http/1.1") && head.contains("transfer-encoding: chunked"), "{head}");
        assert_eq!(connection.head().await, "5\r\nhello\r\n0\r\n\r\n");
    }
}

#[tokio::test]
async fn a_get_that_a_killed_app_never_read_waits_for_the_next_one() {
    use rustix::process::Signal;
    for (version, is_pooled) in VERSIONS.into_iter().flat_map(|version| [(version, true), (version, false)]) {
        let anteroom = Setup::app("", "ok").ready().await;
        if is_pooled {
            anteroom.send(version, get("/", &[])).await.unwrap();
        }
        // Frozen, it takes the request into its socket and reads nothing, as a process does that is being killed.
        let victim = anteroom.apps().remove(0);
        kill(&victim, Signal::STOP);
        until("the app to freeze", async || {
            std::fs::read_to_string(format!("/proc/{victim}/stat")).unwrap().contains(") T")
        })
        .await;
        let got = anteroom.send(version, get("/", &[]));
        anteroom.until_metric("requests_in_flight", 1).await;
        kill(&victim, Signal::KILL);
        let got = got.await.unwrap();
        assert!(got.status == 200 && !got.text().contains(&victim), "{version:?} {is_pooled}: {got:?}");
    }
}
