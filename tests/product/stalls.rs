//! Peers that stall, die or answer early, and the memory that they may hold.

use std::time::Duration;

use tokio::{io::AsyncWriteExt, net::TcpStream, task::JoinHandle};

use crate::support::*;

const UPLOAD: &str = "POST /stalled HTTP/1.1\r\nHost: h\r\nContent-Length: 1000000000\r\n\r\n";
static ZEROS: [u8; 8 << 20] = [0; 8 << 20];

/// Writes until every buffer on the way is full.
async fn fill(anteroom: &Anteroom, writers: &[Raw]) {
    let mut idle_turns = 0;
    while idle_turns < 20 {
        let moved = writers.iter().filter(|writer| writer.0.try_write(&ZEROS).is_ok()).count();
        idle_turns = if moved > 0 { 0 } else { idle_turns + 1 };
        anteroom.status().await;
    }
}

async fn upload_on_each_stream(anteroom: &Anteroom, count: usize) -> Vec<JoinHandle<Got>> {
    let client = anteroom.client(Version::HTTP_2).await;
    let upload =
        |mut client: Client| tokio::spawn(async move { client.fetch(post("/stalled", text(&ZEROS[..]))).await });
    (0..count).map(|_| upload(client.share())).collect()
}

async fn assert_healthy(anteroom: &Anteroom, app: &mut App, sizes: &[usize]) {
    for (version, &size) in VERSIONS.into_iter().flat_map(|version| sizes.iter().map(move |size| (version, size))) {
        let got = anteroom.send(version, post("/healthy", text(&ZEROS[..size])));
        let mut seen = app.next().await;
        assert_eq!((seen.body().await.unwrap().len(), seen.path()), (size, "/healthy"));
        seen.answer(200, "");
        assert_eq!(got.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn stalled_http1_bodies_take_no_more_than_in_haproxy() {
    for is_upload in [true, false] {
        let mut app = RawApp::start();
        let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
        let (mut clients, mut servers) = (Vec::new(), Vec::new());
        for _ in 0..150 {
            clients.push(anteroom.raw(if is_upload { UPLOAD } else { "GET / HTTP/1.1\r\nHost: h\r\n\r\n" }).await);
            let mut server = app.next().await;
            if !is_upload {
                server.write("HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n").await;
            }
            servers.push(server);
        }
        fill(&anteroom, if is_upload { &clients } else { &servers }).await;
        assert!(anteroom.metric("memory_reserved_bytes").await < f64::from(12 << 20));
        // A debug build, with what the allocator has not yet given back.
        assert!(anteroom.heap_kib() < 21 * 1024, "{} KiB", anteroom.heap_kib());
    }
}

#[tokio::test]
async fn three_connections_of_stalled_uploads_fit_in_128_mib_with_healthy_traffic_beside_them() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").through("prlimit", &["--data=134217728"]).ready().await;
    assert_eq!(anteroom.metric("memory_budget_bytes").await, f64::from(64 << 20));
    let (mut uploads, mut stalled) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        uploads.extend(upload_on_each_stream(&anteroom, 250).await);
    }
    for _ in 0..750 {
        stalled.push(app.next().await);
    }
    assert_healthy(&anteroom, &mut app, &[0, 1000]).await;
    assert!(uploads.iter().all(|upload| !upload.is_finished()));

    let too_many = futures_util::future::select_all(upload_on_each_stream(&anteroom, 250).await);
    assert_eq!(soon("a refusal", too_many).await.0.unwrap().said(), OUT_OF_MEMORY);
    assert!(anteroom.heap_kib() < 96 * 1024, "{} KiB", anteroom.heap_kib());
}

#[tokio::test]
async fn a_body_does_not_join_uploads_that_have_used_up_the_apps_connection_window() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    let (_uploads, mut stalled) = (upload_on_each_stream(&anteroom, 20).await, Vec::new());
    for _ in 0..20 {
        stalled.push(app.next().await);
    }
    // A large body takes a new connection once the others have not moved for a while, and that is all that shows it.
    until("a large upload to get through", async || {
        let got = anteroom.send(Version::HTTP_2, post("/healthy", text(&ZEROS[..100_000])));
        let mut seen = app.next().await;
        let is_whole = tokio::time::timeout(Duration::from_millis(500), seen.body()).await.is_ok();
        seen.answer(200, "");
        got.await.unwrap().status == 200 && is_whole
    })
    .await;
    assert_healthy(&anteroom, &mut app, &[1000]).await;
}

#[tokio::test]
async fn an_uploader_that_resets_frees_its_slot_though_the_app_does_not_read() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    let upgrade = "GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n";
    let switch = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n";
    for (request, response) in [(UPLOAD, ""), (upgrade, switch)] {
        let (client, mut server) = ([anteroom.raw(request).await], app.next().await);
        server.write(response).await;
        fill(&anteroom, &client).await;
        assert_eq!(anteroom.metric("requests_in_flight").await, 1.);
        client[0].0.set_zero_linger().unwrap();
        drop(client);
        anteroom.until_metric("requests_in_flight", 0).await;
    }
}

#[tokio::test]
async fn both_hops_have_tcp_keep_alive() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let (client, server) = (anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await, app.next().await);
    for Raw(far_end) in [&client, &server] {
        let ends = [far_end.peer_addr(), far_end.local_addr()].map(|it| format!(":{:04X}", it.unwrap().port()));
        until("a keep-alive timer of at most 15 s", async || {
            std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(|line| {
                let [_, local, remote, _, _, timer, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                    return false;
                };
                let hundredths = timer.strip_prefix("02:").map(|left| u32::from_str_radix(left, 16).unwrap());
                local.ends_with(&ends[0]) && remote.ends_with(&ends[1]) && hundredths.is_some_and(|left| left <= 1500)
            })
        })
        .await;
    }
}

#[tokio::test]
async fn an_answer_to_an_upload_that_the_app_does_not_read_is_passed_on() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol http1 --buffer off").ready().await;
    for (round, version) in VERSIONS.repeat(20).into_iter().enumerate() {
        let got = anteroom.send(version, post("/", text(&ZEROS[..])));
        let mut server = app.next().await;
        server.head().await;
        let framing = if round % 4 < 2 { "Content-Length: 9" } else { "Connection: close\r\nContent-Length: 9" };
        server.write(&format!("HTTP/1.1 413 Too Large\r\n{framing}\r\n\r\ntoo large")).await;
        drop(server);
        assert_eq!(got.await.unwrap().said(), "413 too large", "{version:?}");
    }

    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    for _ in 0..20 {
        let got = anteroom.send(Version::HTTP_2, post("/", text(&ZEROS[..])));
        app.next().await.answer(413, "too large");
        assert_eq!(got.await.unwrap().said(), "413 too large");
    }
}

#[tokio::test]
async fn a_client_that_reads_only_after_its_whole_upload_gets_an_early_answer() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    let mut client =
        anteroom.raw(&format!("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: {}\r\n\r\n", 4 * ZEROS.len())).await;
    let mut server = app.next().await;
    server.write("HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n").await;
    for _ in 0..4 {
        client.send_bytes(&ZEROS).await;
    }
    assert!(client.head().await.starts_with("HTTP/1.1 413"));
}

#[tokio::test]
async fn with_finish_a_client_that_half_closes_is_answered_whether_it_waits_or_runs() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--concurrency 1 --on-disconnect finish").ready().await;
    let mut clients = Vec::new();
    for rest in ["\r\n", "Content-Length: 2\r\n\r\nhi"] {
        let mut client = anteroom.raw(&format!("POST / HTTP/1.1\r\nHost: h\r\n{rest}")).await;
        client.0.shutdown().await.unwrap();
        // With that byte anteroom has asked whether it is still there.
        soon("the first byte", client.0.peek(&mut [0])).await.unwrap();
        clients.push(client);
    }
    for mut client in clients {
        app.next().await.answer(200, "late");
        let (answer, end) = client.rest().await;
        assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("late") && end.is_ok(), "{answer}");
    }
    assert_eq!(anteroom.metric(r#"requests_total{outcome="proxied"}"#).await, 2.);
}

#[tokio::test]
async fn clients_over_the_connection_limit_get_a_503_though_they_are_not_instant() {
    let app = App::start();
    let anteroom = Setup::sidecar(app.port, "").through("prlimit", &["--nofile=200"]).ready().await;
    let (_busy, mut idle) = (busy_connections(&anteroom, 91).await, Vec::new());
    until("the limit", async || anteroom.status().await["requests"]["buffering"].as_u64() > Some(80)).await;
    for _ in 0..60 {
        idle.push(anteroom.raw("").await);
    }
    let address = anteroom.address;
    let late = (0..100).map(|_| {
        tokio::spawn(async move {
            let mut client = Raw(TcpStream::connect(address).await.unwrap());
            tokio::time::sleep(Duration::from_millis(50)).await;
            client.write("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await;
            client.through("connections\n").await
        })
    });
    for answer in futures_util::future::join_all(late).await {
        assert!(answer.unwrap().starts_with("HTTP/1.1 503"));
    }
    let got = anteroom.send(Version::HTTP_2, get("/", &[])).await.unwrap();
    assert_eq!(got.said(), "503 anteroom has reached its limit of connections\n");
    // One that was closed to make room finds its answer too.
    assert!(idle[10].head().await.starts_with("HTTP/1.1 503"));
}

#[tokio::test]
async fn the_apps_last_words_pass_through_a_tunnel_whose_client_is_still_sending() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    for _ in 0..5 {
        let mut client =
            [anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n").await];
        let mut server = app.next().await;
        server.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n").await;
        client[0].head().await;
        fill(&anteroom, &client).await;
        // Both must be in the socket before anteroom next looks.
        anteroom.signal(rustix::process::Signal::STOP);
        server.write("too much").await;
        drop(server);
        anteroom.signal(rustix::process::Signal::CONT);
        assert_eq!(client[0].rest().await.0, "too much");
    }
}

#[tokio::test]
async fn a_client_that_leaves_after_a_stray_newline_frees_its_slot() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let client = anteroom.raw("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\nhi\r\n").await;
    let _seen = app.next().await;
    drop(client);
    anteroom.until_metric("requests_in_flight", 0).await;
}
