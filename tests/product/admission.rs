//! Waiting for readiness and for a slot.

use http::Response;

use crate::support::*;

#[tokio::test]
async fn held_requests_go_in_order_and_are_never_refused_as_queue_full() {
    let port = free_port();
    let anteroom = Setup::upstream(port, "--concurrency 1 --queue-depth 1 --hold-limit 5").start().await;
    let mut held = Vec::new();
    for number in 0..5 {
        held.push(anteroom.send(VERSIONS[number % 2], post(&format!("/{number}"), text(number.to_string()))));
        anteroom.until_metric("queue_length", number + 1).await;
    }
    assert_eq!(anteroom.get("/").await.said(), "503 too many requests are waiting for the app: Deploying\n\nnothing is listening on port PORT (connection refused)\n".replace("PORT", &port.to_string()));

    let mut app = App::on(port);
    for (number, got) in held.into_iter().enumerate() {
        let mut seen = app.next().await;
        assert_eq!(
            (seen.path().to_owned(), seen.body().await.unwrap()),
            (format!("/{number}"), number.to_string().into())
        );
        assert_eq!(anteroom.metric("queue_length").await, (4 - number) as f64);
        seen.answer(200, "");
        assert_eq!(got.await.unwrap().status, 200);
    }
    anteroom.until_metric("requests_total", 6).await;
}

#[tokio::test]
async fn a_slot_lasts_until_the_body_ends_and_a_full_queue_is_refused() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").env("CONTAINER_CONCURRENCY", "1").ready().await;
    let first = anteroom.begin("/first");
    let (mut download, body) = channel();
    app.next().await.respond(Response::new(body));
    download.send_data("a".into()).await.unwrap();
    let waiting: Vec<_> = (0..10).map(|_| anteroom.begin("/")).collect();
    anteroom.until_metric("queue_length", 10).await;

    let refused = anteroom.send(Version::HTTP_11, post("/", text(vec![0; 100_000]))).await.unwrap();
    assert_eq!(refused.said(), "503 pending request queue full\n");
    assert_eq!(refused.headers["proxy-status"], "anteroom; error=connection_limit_reached");
    assert!(app.is_untouched());
    drop(download);
    assert_eq!(first.await.unwrap().said(), "200 a");
    for _ in 0..10 {
        app.next().await.answer(200, "");
    }
    for got in waiting {
        assert_eq!(got.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn a_waiter_that_leaves_never_reaches_the_app() {
    let port = free_port();
    let anteroom = Setup::upstream(port, "").start().await;
    let large = format!("Content-Length: 50000\r\n\r\n{}", "x".repeat(50_000));
    for rest in ["\r\n", "Content-Length: 2\r\n\r\nhi", "Content-Length: 2\r\nExpect: 100-continue\r\n\r\n", &large] {
        let client = anteroom.raw(&format!("POST /left HTTP/1.1\r\nHost: h\r\n{rest}")).await;
        let gauge = if rest.contains("Expect") { "requests_buffering" } else { "queue_length" };
        anteroom.until_metric(gauge, 1).await;
        drop(client);
        anteroom.until_metric(gauge, 0).await;
    }
    let cancelled = anteroom.send(Version::HTTP_2, post("/left", text(vec![0; 100_000])));
    anteroom.until_metric("queue_length", 1).await;
    cancelled.abort();
    anteroom.until_metric(r#"requests_total{outcome="client_left"}"#, 5).await;

    let (mut app, _stayed) = (App::on(port), anteroom.begin("/stayed"));
    assert_eq!(app.next().await.path(), "/stayed");
}

#[tokio::test]
async fn by_default_a_client_that_leaves_cancels_its_request() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--concurrency 1").ready().await;
    for version in VERSIONS {
        let leaving = anteroom.send(version, get("/", &[]));
        let seen = app.next().await;
        leaving.abort();
        seen.cancelled().await;
        anteroom.until_metric("requests_in_flight", 0).await;
    }
}

#[tokio::test]
async fn with_finish_the_slot_is_kept_until_the_app_is_done() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "--concurrency 1 --on-disconnect finish").ready().await;
    for (round, version) in VERSIONS.into_iter().enumerate() {
        let leaving = anteroom.send(version, get("/", &[]));
        let seen = app.next().await;
        leaving.abort();
        anteroom.until_metric(r#"requests_total{outcome="client_left"}"#, round + 1).await;
        let next = anteroom.begin("/next");
        anteroom.until_metric("queue_length", 1).await;

        let (mut download, body) = channel();
        seen.respond(Response::new(body));
        for _ in 0..100 {
            download.send_data(vec![0; 100_000].into()).await.unwrap();
        }
        assert!(app.is_untouched());
        drop(download);
        app.next().await.answer(200, "");
        assert_eq!(next.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn with_finish_an_event_stream_still_ends_with_its_client() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--on-disconnect finish").ready().await;
    let mut client = anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await;
    let (_events, body) = channel();
    app.next().await.respond(Response::builder().header("content-type", "text/event-stream").body(body).unwrap());
    client.head().await;
    drop(client);
    anteroom.until_metric("requests_in_flight", 0).await;
}

#[tokio::test]
async fn the_hold_ends_with_a_503_that_names_the_reason() {
    let anteroom = Setup::upstream(free_port(), "--hold-timeout 100ms").start().await;
    let got = anteroom.get("/").await;
    assert!(got.said().starts_with("503 the app did not become ready in time: Deploying\n"), "{got:?}");
    assert_eq!(got.headers["proxy-status"], r#"anteroom; error=destination_unavailable; details="Deploying""#);
}

#[tokio::test]
async fn overload_is_in_the_log_and_the_status_and_not_in_the_latency() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--concurrency 1 --queue-depth 1").ready().await;
    let (running, seen, _queued) = (anteroom.begin("/"), app.next().await, anteroom.begin("/"));
    anteroom.until_metric("queue_length", 1).await;
    for _ in 0..30 {
        assert_eq!(anteroom.get("/").await.status, 503);
    }
    let printed = anteroom.succeed("status").await;
    assert!(printed.contains("1 in flight, 1 queued") && printed.contains("30, the last at"), "{printed}");
    anteroom.until_logged("request(s) with 503 in the last 1s, since the queue was full").await;
    assert!(anteroom.log().matches("overloaded").count() < 5);

    seen.answer(200, "");
    running.await.unwrap();
    anteroom.until_metric("requests_total", 31).await;
    for histogram in ["request_duration_seconds_count", "request_wait_seconds_count"] {
        anteroom.until_metric(histogram, 1).await;
    }
}

#[tokio::test]
async fn a_request_waits_for_a_place_in_the_apps_backlog_for_the_hold_timeout() {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], free_port()).into()).unwrap();
    let listener = socket.listen(1).unwrap();
    let start = |flags| Setup::upstream(listener.local_addr().unwrap().port(), flags).args(&["--probe", "tcp"]).ready();
    let (patient, hasty) = tokio::join!(start("--hold-timeout 1h"), start("--hold-timeout 100ms"));
    let mut posts: Vec<_> = (0..8).map(|_| patient.send(Version::HTTP_11, post("/", text("once")))).collect();
    patient.until_metric("requests_in_flight", 8).await;
    assert_eq!(hasty.get("/").await.said(), "503 the app did not take the connection\n");

    let serving = async {
        loop {
            let mut server = Raw(listener.accept().await.unwrap().0);
            if server.0.peek(&mut [0]).await.is_ok_and(|count| count > 0) {
                server.through("once").await;
                server.write("HTTP/1.0 204 No Content\r\n\r\n").await;
            }
        }
    };
    tokio::select! {
        answers = futures_util::future::join_all(&mut posts) => assert!(answers.into_iter().all(|got| got.unwrap().status == 204)),
        () = serving => {}
    }
}
