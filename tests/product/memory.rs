//! The memory budget: what it counts, who waits for it, and who is refused.

use futures_util::future::join_all;
use http_body_util::BodyExt;

use crate::support::*;

const GET: &str = "GET / HTTP/1.1\r\nHost: h\r\n\r\n";

async fn assert_served(anteroom: &Anteroom, app: &mut App) {
    let got = anteroom.begin("/");
    app.next().await.answer(200, "");
    assert_eq!(got.await.unwrap().status, 200);
}

/// A twenty-fifth of 10,000 HTTP/1 streams and of 5,000 gRPC streams, in as much of 64 MiB.
#[tokio::test]
async fn quiet_streams_hold_no_buffer_and_leave_room_for_other_requests() {
    for (version, count) in [(Version::HTTP_11, 400), (Version::HTTP_2, 200)] {
        let mut app = App::start();
        let anteroom = Setup::sidecar(app.port, "--memory-budget 2621Ki").ready().await;
        let (shared, mut streams) = (anteroom.client(version).await, Vec::new());
        for _ in 0..count {
            let mut client = if version == Version::HTTP_2 { shared.share() } else { anteroom.client(version).await };
            let ((upload, request_body), (mut download, response_body)) = (channel(), channel());
            let request = if version == Version::HTTP_2 { post("/", request_body) } else { get("/", &[]) };
            let (response, at_app) = tokio::join!(client.send(request), async {
                app.next().await.respond_early(http::Response::new(response_body))
            });
            let (mut body, mut received) = (response.unwrap().into_body(), 0);
            download.send_data(vec![0; 20_000].into()).await.unwrap();
            while received < 20_000 {
                received += body.frame().await.unwrap().unwrap().into_data().unwrap().len();
            }
            streams.push((client, upload, download, at_app, body));
        }
        assert!(anteroom.metric("memory_reserved_bytes").await < 2621. * 1024. * 0.75);
        assert_served(&anteroom, &mut app).await;
        drop((shared, streams));
        anteroom.until_metric("memory_reserved_bytes", 0).await;
    }
}

#[tokio::test]
async fn a_burst_that_does_not_fit_at_once_waits_and_is_served() {
    let anteroom = Setup::app("--memory-budget 1Mi --concurrency 4 --queue-depth 1000", "ok first").ready().await;
    let mut clients = join_all((0..200).map(|_| anteroom.raw(""))).await;
    anteroom.signal(rustix::process::Signal::STOP);
    for client in &mut clients {
        client.write(GET).await;
    }
    anteroom.signal(rustix::process::Signal::CONT);
    for client in &mut clients {
        let head = client.head().await;
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    }
}

#[tokio::test]
async fn idle_connections_are_counted_and_may_take_half_of_the_budget() {
    let app = App::start();
    let anteroom = Setup::upstream(app.port, "--memory-budget 1Mi").ready().await;
    let mut idle = Vec::new();
    for _ in 0..400 {
        idle.push(anteroom.raw("").await);
    }
    // The 342nd is the first that does not fit.
    assert_eq!(idle[400 - 342].rest().await.0, "");
    until("half of the budget", async || (523e3..525e3).contains(&anteroom.metric("memory_reserved_bytes").await))
        .await;
}

#[tokio::test]
async fn the_last_eighth_is_for_small_requests() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--memory-budget 2Mi").ready().await;
    let _held = use_memory(&anteroom, &mut app, 1792. * 1024.).await;
    for version in VERSIONS {
        let large = anteroom.send(version, get("/", &[("x", &"a".repeat(20_000))]));
        assert_eq!(large.await.unwrap().said(), OUT_OF_MEMORY);
    }
    let got = anteroom.begin("/");
    app.next().await.answer(200, &"x".repeat(100_000));
    assert_eq!(got.await.unwrap().text().len(), 100_000);
}

#[tokio::test]
async fn http2_clients_that_do_not_read_cannot_hold_more_than_the_budget() {
    use crate::support::frames::*;
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--memory-budget 2Mi").ready().await;
    let (mut client, mut seen) = (anteroom.raw("").await, Vec::new());
    client.open_http2(0).await;
    for stream in 0..100 {
        client.send_frame(HEADERS, END_HEADERS | END_STREAM, 2 * stream + 1, b"\x82\x86\x84\x01\x01h").await;
        seen.push(app.next().await);
    }
    seen.into_iter().for_each(|seen| seen.answer(200, &"x".repeat(200_000)));
    until("most to be cut", async || anteroom.metric(r#"requests_total{outcome="overloaded"}"#).await >= 20.).await;
    assert!(anteroom.metric("memory_reserved_bytes").await < 2.5e6);
}

#[tokio::test]
async fn past_the_budget_a_request_gets_a_503_and_probes_are_still_answered() {
    for version in VERSIONS {
        let mut app = App::start();
        let anteroom = Setup::sidecar(app.port, "--memory-budget 1Mi").ready().await;
        let mut open = Vec::new();
        let refusal = loop {
            let mut got = anteroom.send(version, get("/", &[("x", &"x".repeat(8000))]));
            tokio::select! {
                seen = app.next() => open.push((got, seen)),
                got = &mut got => break got.unwrap(),
            }
        };
        assert_eq!(refusal.said(), OUT_OF_MEMORY);
        // An HTTP/2 connection takes 64 KiB beside its request.
        let expected = if version == Version::HTTP_2 { 10..16 } else { 64..128 };
        assert!(expected.contains(&open.len()), "{}", open.len());
        let check = get("/", &[("user-agent", "kube-probe/1"), ("k-network-probe", "queue")]);
        assert_eq!(anteroom.send(version, check).await.unwrap().status, 200);

        for (got, seen) in open {
            seen.answer(200, "");
            assert_eq!(got.await.unwrap().status, 200);
        }
        anteroom.until_metric("memory_reserved_bytes", 0).await;
        let got = anteroom.send(version, post("/", text(vec![0; 1 << 20])));
        let mut seen = app.next().await;
        assert_eq!(seen.body().await.unwrap().len(), 1 << 20);
        seen.answer(200, "");
        assert_eq!(got.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn unfinished_heads_count_against_the_budget() {
    let anteroom = Setup::upstream(free_port(), "--memory-budget 1Mi").start().await;
    let (half, mut answers) = (format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(200_000)), Vec::new());
    for _ in 0..6 {
        let mut client = anteroom.raw(&half).await;
        answers.push(Box::pin(async move { client.head().await }));
    }
    assert!(futures_util::future::select_all(answers).await.0.starts_with("HTTP/1.1 503"));
}

#[tokio::test]
async fn a_small_ulimit_gets_a_small_budget_and_an_unfinished_head_is_charged_for_its_buffer() {
    let anteroom = Setup::upstream(free_port(), "").through("prlimit", &["--data=67108864"]).start().await;
    assert_eq!(anteroom.metric("memory_budget_bytes").await, f64::from(8 << 20));
    let _client = anteroom.raw(&format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(200_000))).await;
    until("the whole buffer", async || anteroom.metric("memory_reserved_bytes").await >= 262_144.).await;
}

#[tokio::test]
async fn connections_do_not_keep_the_buffers_that_large_requests_have_grown() {
    let anteroom = Setup::upstream(free_port(), "--memory-budget 8Mi").start().await;
    let probe = "POST / HTTP/1.1\r\nHost: h\r\nK-Network-Probe: probe\r\nK-Network-Hash: 1\r\n";
    let (request, before) = (format!("{probe}X: {}\r\n\r\n", "x".repeat(250_000)), anteroom.heap_kib());
    let mut clients = Vec::new();
    for _ in 0..100 {
        let mut client = anteroom.raw(&request).await;
        assert!(client.head().await.starts_with("HTTP/1.1 200"));
        assert!(anteroom.heap_kib() < before + 8 * 1024, "{} KiB after {}", anteroom.heap_kib(), clients.len());
        clients.push(client);
    }
    clients[99].write(&format!("{probe}\r\n")).await;
    assert!(clients[99].head().await.starts_with("HTTP/1.1 200"));
}
