//! The stated limits, and staying responsive at them.

use std::os::fd::OwnedFd;

use http_body_util::BodyExt;
use rustix::process::{Pid, Resource, Rlimit};

use crate::support::*;

const CHECK: [(&str, &str); 2] = [("user-agent", "kube-probe/1.34"), ("k-network-probe", "queue")];

#[tokio::test]
async fn a_large_cookie_and_200_headers_pass_both_ways() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    let (cookie, names) = ("c".repeat(60_000), (0..200).map(|number| format!("x-{number}")).collect::<Vec<_>>());
    let headers: Vec<_> = names.iter().map(|name| (name.as_str(), "v")).chain([("cookie", cookie.as_str())]).collect();
    for version in VERSIONS {
        let got = anteroom.send(version, get("/", &headers));
        let seen = app.next().await;
        assert_eq!((seen.header("cookie"), seen.header("x-199")), (Some(cookie.as_str()), Some("v")));
        let mut response = http::Response::new(text(""));
        *response.headers_mut() = seen.request.headers().clone();
        seen.respond(response);
        assert_eq!(got.await.unwrap().headers["cookie"], cookie);
    }
}

#[tokio::test]
async fn queued_streams_with_bodies_do_not_starve_the_running_one() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "--concurrency 1 --queue-depth 200").ready().await;
    let client = anteroom.client(Version::HTTP_2).await;
    let send = |body| {
        let mut client = client.share();
        tokio::spawn(async move { client.fetch(post("/", body)).await })
    };
    let (mut upload, body) = channel();
    let (running, mut seen) = (send(body), app.next().await);
    let queued: Vec<_> = (0..200).map(|_| send(text(vec![0; 128 * 1024]))).collect();
    anteroom.until_metric("queue_length", 200).await;

    let feeding = async move { upload.send_data(vec![1; 4 << 20].into()).await.unwrap() };
    assert_eq!(tokio::join!(feeding, seen.body()).1.unwrap().len(), 4 << 20);
    seen.answer(200, "");
    for _ in 0..200 {
        let mut seen = app.next().await;
        assert_eq!(seen.body().await.unwrap().len(), 128 * 1024);
        seen.answer(200, "");
    }
    for got in queued.into_iter().chain([running]) {
        assert_eq!(got.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn the_limits_on_waiting_and_on_sockets_hold_on_both_protocols() {
    for version in VERSIONS {
        for (flags, refusal) in [
            ("--hold-limit 0", "too many requests are waiting"),
            ("--hold-timeout 10ms", "the app did not become ready"),
        ] {
            let anteroom = Setup::upstream(free_port(), flags).start().await;
            let said = anteroom.send(version, get("/", &[])).await.unwrap().said();
            assert!(said.starts_with(&format!("503 {refusal}")), "{said}");
        }
        let mut app = App::start();
        let anteroom = Setup::upstream(app.port, "--concurrency 1 --queue-depth 0").ready().await;
        let (_running, _seen) = (anteroom.send(version, get("/", &[])), app.next().await);
        assert_eq!(anteroom.send(version, get("/", &[])).await.unwrap().said(), "503 pending request queue full\n");

        // Of 104 descriptors, clients may take 91.
        let anteroom =
            Setup::sidecar(app.port, "--upstream-protocol http1").through("prlimit", &["--nofile=200"]).ready().await;
        let (mut clients, mut running) = (Vec::new(), Vec::new());
        for _ in 0..80 {
            clients.push(anteroom.client(version).await);
        }
        let refusal = loop {
            let mut client = clients.pop().unwrap();
            let mut got = tokio::spawn(async move { client.fetch(get("/", &[])).await });
            tokio::select! {
                seen = app.next() => running.push(seen),
                got = &mut got => break got.unwrap(),
            }
        };
        assert_eq!(refusal.said(), "503 anteroom has reached its limit of sockets\n");
    }
}

#[tokio::test]
async fn a_target_that_is_too_long_is_refused_on_both_protocols() {
    use crate::support::frames::*;
    let app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let target = format!("/{}", "x".repeat(65_534));
    assert!(
        anteroom
            .raw(&format!("GET {target} HTTP/1.1\r\nHost: h\r\n\r\n"))
            .await
            .head()
            .await
            .starts_with("HTTP/1.1 431")
    );

    let mut client = anteroom.raw("").await;
    client.open_http2(65_535).await;
    // A literal `:path`, whose length of 65,535 is written in HPACK's way.
    let block = [b"\x82\x86\x01\x01h\x04\x7f\x80\xff\x03", target.as_bytes()].concat();
    for (index, piece) in block.chunks(16_384).enumerate() {
        let (kind, flags) = if index == 0 { (HEADERS, END_STREAM) } else { (CONTINUATION, 0) };
        client.send_frame(kind, flags | if piece.len() < 16_384 { END_HEADERS } else { 0 }, 1, piece).await;
    }
    assert_eq!(client.frame_of(RST_STREAM).await.stream, 1);
    client.ping().await;
    assert!(app.is_untouched());
}

#[tokio::test]
async fn a_burst_of_cancelled_streams_leaves_the_connection_open() {
    let anteroom = Setup::sidecar(free_port(), "--hold-timeout 5m").start().await;
    let mut client = anteroom.client(Version::HTTP_2).await;
    let shared = (0..240).map(|_| client.share());
    let waiting: Vec<_> =
        shared.map(|mut client| tokio::spawn(async move { client.fetch(get("/", &[])).await })).collect();
    anteroom.until_metric("queue_length", 240).await;
    waiting.iter().for_each(tokio::task::JoinHandle::abort);
    anteroom.until_metric("queue_length", 0).await;
    assert_eq!(client.fetch(get("/", &[("k-network-probe", "probe"), ("k-network-hash", "1")])).await.status, 200);
}

#[tokio::test]
async fn waiters_hold_a_bounded_number_of_bytes() {
    let anteroom = Setup::upstream(free_port(), "--memory-budget 16Mi").start().await;
    let request = format!("GET / HTTP/1.1\r\nHost: h\r\nX: {}\r\n\r\n", "x".repeat(250_000));
    let mut clients = Vec::new();
    for count in 1..=57 {
        clients.push(anteroom.raw(&request).await);
        anteroom.until_metric("queue_length", count).await;
    }
    let refusal = anteroom.raw(&request).await.through("buffers\n").await;
    assert!(refusal.starts_with("HTTP/1.1 503"), "{refusal}");
    // One or two of these still fit in what is left.
    let more = (0..8).map(|_| anteroom.send(Version::HTTP_2, get("/", &[("x", &"a".repeat(20_000))])));
    assert_eq!(futures_util::future::select_all(more).await.0.unwrap().said(), OUT_OF_MEMORY);
}

#[tokio::test]
async fn a_slow_reader_holds_the_writer_back_in_both_directions() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    for version in VERSIONS {
        let ((upload, request_body), (download, response_body)) = (channel(), channel());
        let mut client = anteroom.client(version).await;
        let (response, at_app) = tokio::join!(client.send(post("/", request_body)), async {
            app.next().await.respond_early(http::Response::new(response_body))
        });
        for (mut sender, mut receiver) in [(upload, at_app), (download, response.unwrap().into_body())] {
            let (piece, mut ahead, mut most_ahead) = (bytes::Bytes::from(vec![0; 1 << 20]), 0, 0);
            // The writer always goes first, so it is as far ahead as the buffers between them allow.
            for _ in 0..2000 {
                tokio::select! {
                    biased;
                    _ = sender.send_data(piece.clone()) => ahead += piece.len(),
                    frame = receiver.frame() => ahead -= frame.unwrap().unwrap().into_data().unwrap().len(),
                }
                most_ahead = most_ahead.max(ahead);
            }
            assert!(most_ahead < 100 << 20 && anteroom.heap_kib() < 20 * 1024, "{most_ahead} {}", anteroom.heap_kib());
        }
    }
}

#[tokio::test]
async fn with_no_descriptors_left_probes_and_scrapes_are_still_answered() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").through("prlimit", &["--nofile=200"]).ready().await;
    let mut hogs = busy_connections(&anteroom, 100).await;
    for _ in 0..300 {
        hogs.push(anteroom.raw("GET / HT").await);
    }
    assert_eq!(anteroom.send(Version::HTTP_11, get("/", &CHECK)).await.unwrap().said(), "200 queue");
    assert_eq!(
        Client::connect(anteroom.port(9090), Version::HTTP_11).await.fetch(get("/metrics", &[])).await.status,
        200
    );
    assert_eq!(anteroom.get("/").await.said(), "503 anteroom has reached its limit of connections\n");

    drop(hogs);
    until("descriptors to be closed", async || anteroom.descriptors() < 30).await;
    let got = anteroom.begin("/");
    app.next().await.answer(200, "");
    assert_eq!(got.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_passing_lack_of_descriptors_is_retried() {
    let anteroom = Setup::app("", "ok first").ready().await;
    let mut admin = Client::connect(anteroom.admin, Version::HTTP_11).await;
    let pid = Pid::from_raw(anteroom.pid().parse().unwrap());
    let mut deployer = Client::connect(anteroom.admin, Version::HTTP_11).await;
    for client in [&mut admin, &mut deployer] {
        client.fetch(get("/status", &[])).await;
    }
    let none = Rlimit { current: Some(3), ..rustix::process::getrlimit(Resource::Nofile) };
    let limit = rustix::process::prlimit(pid, Resource::Nofile, none).unwrap();
    let deploy = tokio::spawn(async move { deployer.fetch(post("/deploy", text(""))).await });
    until("the retry", async || admin.fetch(get("/status", &[])).await.text().contains("RevisionCreationRetrying"))
        .await;
    rustix::process::prlimit(pid, Resource::Nofile, limit).unwrap();
    assert_eq!(deploy.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_flood_of_output_into_a_blocked_or_closed_stdout_stops_nothing() {
    for is_closed in [false, true] {
        let (reader, writer) = std::io::pipe().unwrap();
        let _reader = (!is_closed).then_some(reader);
        let mut setup = Setup::shell("", r#"head -c 30000000 /dev/urandom | tr -d '\n'; exec "$APP""#);
        setup.command.stdout(OwnedFd::from(writer));
        let mut anteroom = setup.ready().await;
        assert_eq!(anteroom.get("/").await.status, 200);
        assert!(is_closed || anteroom.metric(r#"dropped_total{kind="app_output"}"#).await > 0.);
        assert!(anteroom.heap_kib() < 20 * 1024);
        anteroom.signal(rustix::process::Signal::TERM);
        assert_eq!(anteroom.exit_code().await, Some(0));
    }
}

#[tokio::test]
async fn a_method_and_http2_trailers_have_their_limits_and_trailers_are_counted() {
    let anteroom = Setup::upstream(free_port(), "").start().await;
    for version in VERSIONS {
        let mut request = get("/", &[]);
        *request.method_mut() = "M".repeat(257).parse().unwrap();
        assert_eq!(anteroom.send(version, request).await.unwrap().status, 431);
    }
    let send = |count: usize| {
        let (mut upload, body) = channel();
        let line = ("x".parse().unwrap(), "x".repeat(2000).parse().unwrap());
        tokio::spawn(async move { upload.send_trailers(std::iter::repeat_n(line, count).collect()).await });
        anteroom.send(Version::HTTP_2, post("/", body))
    };
    let _waiting = send(100);
    until("the charge", async || anteroom.metric("memory_reserved_bytes").await > 264e3).await;
    assert_eq!(send(200).await.unwrap().status, 400);
}
