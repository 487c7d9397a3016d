//! Buffered bodies: what reaches the app and when, and what happens when there is no room.

use std::os::unix::fs::PermissionsExt;

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;
use rustix::process::Signal;

use crate::support::{frames::*, *};

const MIB: usize = 1 << 20;
/// More than the sockets between anteroom and a client can hold.
const LARGE: usize = 24 * MIB;
const CHUNKED: &str = "POST /slow HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n";

/// Bytes in which no stretch could be taken for another.
fn numbered(length: usize) -> Bytes {
    // Whole words are collected, since an iterator over each byte takes seconds in a debug build.
    let words: Vec<_> = (0..length.div_ceil(8) as u64).map(u64::to_le_bytes).collect();
    Bytes::from(words.into_flattened()).slice(..length)
}

fn unknown_length(bytes: Bytes) -> Body {
    let frames = futures_util::stream::iter([Ok(hyper::body::Frame::data(bytes))]);
    BodyExt::boxed(http_body_util::StreamBody::new(frames))
}

/// Sends a body to the app and the same back, to a client that waits until anteroom has taken what it will.
async fn assert_round_trip(anteroom: &Anteroom, app: &mut App, version: Version) {
    let (sent, mut client) = (numbered(LARGE), anteroom.client(version).await);
    let (response, ()) = tokio::join!(client.send(post("/", unknown_length(sent.clone()))), async {
        let mut seen = app.next().await;
        assert!(seen.body().await.unwrap() == sent);
        seen.respond(Response::new(text(sent.clone())));
    });
    for _ in 0..20 {
        anteroom.status().await;
    }
    assert!(Got::read(response.unwrap()).await.unwrap().bytes == sent);
}

#[tokio::test]
async fn a_request_takes_its_slot_only_when_its_body_is_complete() {
    for (setup, slow) in [
        (Setup::upstream as fn(_, _) -> _, [&format!("{CHUNKED}3\r\nabc\r\n")[..], "3\r\ndef\r\n0\r\n\r\n"]),
        (Setup::sidecar, ["POST /slow HTTP/1.1\r\nHost: h\r\nContent-Length: 6\r\n\r\nabc", "def"]),
    ] {
        let mut app = App::start();
        let anteroom = setup(app.port, "--concurrency 1").ready().await;
        let mut client = anteroom.raw(slow[0]).await;
        anteroom.until_metric("requests_buffering", 1).await;
        assert_eq!(anteroom.status().await["requests"]["buffering"], 1);
        let beside = anteroom.begin("/beside");
        app.next().await.answer(200, "");
        assert_eq!(beside.await.unwrap().status, 200);

        client.write(slow[1]).await;
        let mut seen = app.next().await;
        assert_eq!((seen.header("content-length"), seen.header("transfer-encoding")), (Some("6"), None));
        assert_eq!(seen.body().await.unwrap(), "abcdef");
    }
}

#[tokio::test]
async fn a_body_of_any_size_reaches_the_app_with_its_length() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--buffer-limit off --max-body off").ready().await;
    for (version, length) in
        VERSIONS.into_iter().flat_map(|it| [0, 1, MIB, MIB + 1, 5 * MIB].map(|length| (it, length)))
    {
        let got = anteroom.send(version, post("/", unknown_length(numbered(length))));
        let mut seen = app.next().await;
        assert_eq!(seen.header("content-length"), Some(&*length.to_string()));
        assert!(seen.body().await.unwrap() == numbered(length));
        seen.answer(200, "");
        assert_eq!(got.await.unwrap().status, 200);
    }
    anteroom.until_metric("buffer_file_bytes", 0).await;
    anteroom.until_metric("memory_reserved_bytes", 0).await;
}

#[tokio::test]
async fn anteroom_says_continue_itself_and_a_body_with_trailers_keeps_its_chunks() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let mut client = anteroom.raw(&CHUNKED.replace("Host", "Expect: 100-continue\r\nTrailer: Sum\r\nHost")).await;
    assert_eq!(client.head().await, "HTTP/1.1 100 Continue\r\n\r\n");
    assert!(app.is_untouched());
    client.write("2\r\nhi\r\n0\r\nSum: 1\r\n\r\n").await;
    let mut server = app.next().await;
    let head = server.head().await;
    assert!(head.contains("chunked") && !head.contains("Expect"), "{head}");
    assert_eq!(server.head().await, "2\r\nhi\r\n0\r\nSum: 1\r\n\r\n");
}

#[tokio::test]
async fn what_may_need_both_directions_at_once_streams() {
    let run = |flags: &'static str| Box::new(move |port| Setup::upstream(port, flags)) as Box<dyn Fn(u16) -> Setup>;
    let sidecar =
        |setup: fn(Setup) -> Setup| Box::new(move |port| setup(Setup::sidecar(port, ""))) as Box<dyn Fn(u16) -> Setup>;
    for (setup, headers) in [
        (run(""), "Content-Type: application/grpc-web+proto\r\nContent-Length: 9"),
        (run(""), "Content-Type: application/connect+json\r\nTransfer-Encoding: chunked"),
        (run(""), "Connection: Upgrade\r\nUpgrade: echo\r\nContent-Length: 9"),
        (run("--stream /other --stream /x,/chat"), "Content-Length: 9"),
        (run("--buffer off"), "Content-Length: 9"),
        (sidecar(|it| it), "Content-Length: 1048577"),
        (sidecar(|it| it), "Transfer-Encoding: chunked"),
        (sidecar(|it| it), "Expect: 100-continue\r\nContent-Length: 9"),
        (sidecar(|it| it.env("ENABLE_HTTP_FULL_DUPLEX", "true")), "Content-Length: 9"),
        (sidecar(|it| it.file("annotations", "anteroom/buffer=\"off\"")), "Content-Length: 9"),
    ] {
        let mut app = RawApp::start();
        let anteroom = setup(app.port).ready().await;
        let _client = anteroom.raw(&format!("POST /chat/1 HTTP/1.1\r\nHost: h\r\n{headers}\r\n\r\n")).await;
        assert!(app.next().await.head().await.starts_with("POST /chat/1"), "{headers}");
    }
}

#[tokio::test]
async fn the_slot_is_free_when_the_app_is_done_and_the_rest_waits_in_a_private_file() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--concurrency 1").temporary_files().ready().await;
    for version in VERSIONS {
        let mut client = anteroom.client(version).await;
        let (response, ()) = tokio::join!(client.send(get("/", &[])), async {
            app.next().await.respond(Response::new(text(numbered(LARGE))))
        });
        let beside = anteroom.begin("/beside");
        app.next().await.answer(200, "");
        assert_eq!(beside.await.unwrap().status, 200);

        let descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", anteroom.pid())).unwrap().map(|it| it.unwrap().path());
        let is_unlinked =
            |path: &_| std::fs::read_link(path).is_ok_and(|it| it.to_string_lossy().ends_with("(deleted)"));
        let modes = descriptors.filter(is_unlinked).map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
        assert_eq!(modes.collect::<Vec<_>>(), [0o600]);
        assert!(anteroom.metric("memory_reserved_bytes").await < 3. * MIB as f64);
        assert!(Got::read(response.unwrap()).await.unwrap().bytes == numbered(LARGE));
        anteroom.until_metric("buffer_file_bytes", 0).await;
    }
    anteroom.until_metric(r#"requests_total{outcome="proxied"}"#, 4).await;
}

#[tokio::test]
async fn a_response_that_breaks_off_behind_a_buffer_still_looks_cut() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let (mut client, mut server) = (anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await, app.next().await);
    server.head().await;
    server.write(&format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{LARGE:x}\r\n")).await;
    server.write(&"x".repeat(LARGE)).await;
    drop(server);
    anteroom.until_metric("requests_in_flight", 0).await;
    let rest = client.rest().await.0;
    assert!(rest.matches('x').count() == LARGE && rest.ends_with("x\r\n"));
    anteroom.until_metric(r#"requests_total{outcome="bad_gateway"}"#, 1).await;
}

#[tokio::test]
async fn without_room_a_body_streams_on_and_nothing_is_lost() {
    type Limit = fn(Setup) -> Setup;
    let limits: [(Limit, &str); 6] = [
        (|it| it.args(&["--buffer-limit", "6Mi"]), "no room to buffer it"),
        (|it| it.args(&["--buffer-limit", "0"]), ""),
        (|it| it.args(&["--memory-budget", "4Mi"]).env("TMPDIR", "/dev/shm"), ""),
        (|it| it.through("prlimit", &["--fsize=3000000"]), ""),
        (|it| it.env("TMPDIR", "/missing"), "cannot be buffered in /missing"),
        (|it| it.on_a_small_disk(), "cannot be buffered in"),
    ];
    for (limit, warning) in limits {
        let mut app = App::start();
        let anteroom = limit(Setup::upstream(app.port, "")).ready().await;
        for version in VERSIONS {
            assert_round_trip(&anteroom, &mut app, version).await;
        }
        anteroom.until_logged(warning).await;
        anteroom.until_metric("buffer_file_bytes", 0).await;
    }
}

#[tokio::test]
async fn a_crowd_of_large_uploads_is_buffered_within_a_small_budget() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--memory-budget 4Mi --concurrency 1").temporary_files().ready().await;
    let mut clients = Vec::new();
    for _ in 0..40 {
        let mut client = anteroom.raw(&format!("{CHUNKED}{MIB:x}\r\n")).await;
        client.send_bytes(&numbered(MIB)).await;
        clients.push(client);
    }
    until("the files", async || anteroom.metric("buffer_file_bytes").await > 36. * MIB as f64).await;
    assert!(anteroom.metric("memory_reserved_bytes").await < 3. * MIB as f64 && app.is_untouched());
    for mut client in clients {
        client.write("\r\n0\r\n\r\n").await;
        let mut seen = app.next().await;
        assert!(seen.body().await.unwrap() == numbered(MIB));
        seen.answer(200, "");
    }
}

#[tokio::test]
async fn a_body_past_the_limit_gets_a_413_whether_it_says_so_or_not() {
    for flags in ["--max-body 1kB", "--max-body 1000 --buffer off"] {
        let mut app = App::start();
        let anteroom = Setup::upstream(app.port, flags).ready().await;
        let stated = "POST / HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 1001\r\n\r\n";
        assert!(anteroom.raw(stated).await.head().await.starts_with("HTTP/1.1 413") && app.is_untouched());
        for version in VERSIONS {
            let got = anteroom.send(version, post("/", unknown_length(numbered(1000))));
            let mut seen = app.next().await;
            assert_eq!(seen.body().await.unwrap().len(), 1000);
            seen.answer(200, "");
            assert_eq!(got.await.unwrap().status, 200);
        }
        for version in VERSIONS {
            let got = anteroom.send(version, post("/", unknown_length(numbered(1001)))).await.unwrap();
            assert_eq!(got.said(), "413 the request body is larger than --max-body\n");
        }
    }
}

#[tokio::test]
async fn a_complete_body_is_sent_again_however_much_of_it_had_gone_out() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol h2c").ready().await;
    for length in [500_000, 3 * MIB] {
        let got = anteroom.send(Version::HTTP_11, post("/", text(numbered(length))));
        for last_stream in [0, 0, 1] {
            let mut connection = app.next().await;
            connection.accept_http2(1 << 24).await;
            assert_eq!(connection.body_length().await, length);
            if last_stream == 1 {
                connection.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, OK).await;
            }
            connection.send_frame(GOAWAY, 0, 0, &[0, 0, 0, last_stream, 0, 0, 0, 0]).await;
            while connection.frame().await.is_some() {}
        }
        assert_eq!(got.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn a_request_that_is_being_buffered_is_timed_and_wakes_the_app() {
    let anteroom = Setup::app("--min-scale 0 --scale-down-delay 20ms --timeout 2s", "ok").ready().await;
    until("the app to stop", async || anteroom.apps().is_empty()).await;
    let mut client = anteroom.raw(CHUNKED).await;
    until("the app to start", async || anteroom.ledger("start").len() == 2).await;
    assert!(client.head().await.starts_with("HTTP/1.1 504"));
}

#[tokio::test]
async fn a_shutdown_waits_for_a_buffered_request_and_delivers_a_buffered_response() {
    // Each reader stalls until its turn comes, however long that takes.
    let mut anteroom = Setup::app("--stop-timeout 10m", "ok").ready().await;
    let mut readers = Vec::new();
    for version in VERSIONS {
        let mut client = anteroom.client(version).await;
        readers.push((client.send(get(&format!("/kibibytes?{}", LARGE / 1024), &[])).await.unwrap(), client));
    }
    let mut uploader = anteroom.raw(&CHUNKED.replace("/slow", "/post?late")).await;
    anteroom.until_metric("requests_buffering", 1).await;
    anteroom.until_metric("requests_in_flight", 0).await;
    anteroom.signal(Signal::TERM);
    until("new requests to be refused", async || anteroom.get("/").await.status == 503).await;
    uploader.write("2\r\nhi\r\n0\r\n\r\n").await;
    assert!(uploader.head().await.starts_with("HTTP/1.1 200"));
    until("the app to stop", async || anteroom.apps().is_empty()).await;
    for (response, _client) in readers {
        assert_eq!(Got::read(response).await.unwrap().bytes.len(), LARGE);
    }
    assert_eq!(anteroom.exit_code().await, Some(0));
}
