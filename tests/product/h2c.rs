//! What is particular to HTTP/2: streams that the app did not process, small frames, and the limits.

use std::{
    error::Error,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use crate::support::{frames::*, *};

const LARGE_WINDOW: u32 = 1 << 24;
const REFUSED_STREAM: [u8; 4] = [0, 0, 0, 7];

async fn accept(app: &mut RawApp, window: u32) -> Raw {
    let mut connection = app.next().await;
    connection.accept_http2(window).await;
    connection
}

#[tokio::test]
async fn a_stream_that_the_app_did_not_process_is_sent_again_whole() {
    for (version, size, turn_away) in [
        (Version::HTTP_2, 100, GOAWAY),
        (Version::HTTP_2, 100, RST_STREAM),
        (Version::HTTP_2, 1 << 20, GOAWAY),
        (Version::HTTP_11, 60_000, GOAWAY),
    ] {
        let mut app = RawApp::start();
        let anteroom = Setup::upstream(app.port, "--upstream-protocol h2c --buffer off").ready().await;
        let got = anteroom.send(version, post("/", text(vec![1; size])));
        let mut connection = accept(&mut app, 65_535).await;
        let mut stream = 0;
        for _ in 0..3 {
            stream = connection.frame_of(HEADERS).await.stream;
            while connection.frame_of(DATA).await.stream != stream {}
            if turn_away == GOAWAY {
                connection.send_frame(GOAWAY, 0, 0, &[0; 8]).await;
                connection = accept(&mut app, 65_535).await;
            } else {
                connection.send_frame(RST_STREAM, 0, stream, &REFUSED_STREAM).await;
            }
        }
        let last = connection.frame_of(HEADERS).await.stream;
        assert!(turn_away == GOAWAY || last > stream);
        connection.send_frame(WINDOW_UPDATE, 0, last, &LARGE_WINDOW.to_be_bytes()).await;
        assert_eq!(connection.body_length().await, size);
        connection.send_frame(HEADERS, END_HEADERS | END_STREAM, last, OK).await;
        assert_eq!(got.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn past_the_copys_bound_the_client_is_told_that_it_may_retry() {
    for version in VERSIONS {
        let mut app = RawApp::start();
        let anteroom = Setup::upstream(app.port, "--upstream-protocol h2c --buffer off").ready().await;
        let mut client = anteroom.client(version).await;
        let (response, _connection) = tokio::join!(client.send(post("/", text(vec![1; 200_000]))), async {
            let mut connection = accept(&mut app, LARGE_WINDOW).await;
            connection.body_length().await;
            connection.send_frame(GOAWAY, 0, 0, &[0; 8]).await;
            connection
        });
        if version == Version::HTTP_2 {
            let reason = response.unwrap_err().source().unwrap().downcast_ref::<h2::Error>().unwrap().reason();
            assert_eq!(reason, Some(h2::Reason::REFUSED_STREAM));
        } else {
            let got = Got::read(response.unwrap()).await.unwrap();
            assert_eq!((got.status, got.headers["retry-after"].as_bytes()), (503, &b"0"[..]));
        }
        assert!(app.is_untouched());
    }
}

#[tokio::test]
async fn a_stream_that_a_goaway_names_may_have_been_processed_and_is_not_sent_again() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let got = anteroom.send(Version::HTTP_2, post("/", text("once")));
    let mut connection = accept(&mut app, LARGE_WINDOW).await;
    connection.body_length().await;
    connection.send_frame(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 2]).await;
    drop(connection);
    assert!(got.await.unwrap().status == 502 && app.is_untouched());
}

#[tokio::test]
async fn killing_the_app_fails_no_request_that_was_only_waiting() {
    for version in VERSIONS.repeat(3) {
        let anteroom = Setup::app("--concurrency 1", "ok").ready().await;
        let running = anteroom.send(version, post("/hold", text("x")));
        until("the request", async || !anteroom.ledger("holding").is_empty()).await;
        let waiting: Vec<_> = (0..5).map(|_| anteroom.send(version, post("/post", text("x")))).collect();
        anteroom.until_metric("queue_length", 5).await;
        kill(&anteroom.ledger("start")[0], Signal::KILL);
        assert_eq!(running.await.unwrap().status, 502);
        for got in waiting {
            assert_eq!(got.await.unwrap().status, 200, "{version:?}");
        }
    }
}

/// Together these are past h2's allowance for small frames that nobody has read.
const PAUSED_STREAMS: [u32; 3] = [3, 5, 7];
const MESSAGES: usize = 50_000;

fn messages() -> Vec<u8> {
    PAUSED_STREAMS.map(|stream| frame(DATA, 0, stream, b"m").repeat(MESSAGES)).concat()
}

#[tokio::test]
async fn small_messages_to_paused_clients_harm_nobody() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let quiet = anteroom.send(Version::HTTP_2, get("/", &[]));
    let mut connection = accept(&mut app, LARGE_WINDOW).await;
    connection.frame_of(HEADERS).await;
    let mut clients = Vec::new();
    for stream in PAUSED_STREAMS {
        let mut client = anteroom.raw("").await;
        client.open_http2(0).await;
        client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, GET).await;
        assert_eq!(connection.frame_of(HEADERS).await.stream, stream);
        connection.send_frame(HEADERS, END_HEADERS, stream, OK).await;
        clients.push(client);
    }
    connection.send_bytes(&messages()).await;
    connection.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, OK).await;
    assert_eq!(quiet.await.unwrap().status, 200);
    assert!(anteroom.heap_kib() < 12 * 1024, "{}", anteroom.heap_kib());
    for (mut client, stream) in clients.into_iter().zip(PAUSED_STREAMS) {
        connection.send_frame(DATA, END_STREAM, stream, &[]).await;
        client.send_frame(WINDOW_UPDATE, 0, 1, &LARGE_WINDOW.to_be_bytes()).await;
        assert_eq!(client.body_length().await, MESSAGES);
    }
}

#[tokio::test]
async fn small_messages_of_waiting_requests_harm_nobody() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--concurrency 1").ready().await;
    let mut client = anteroom.raw("").await;
    client.open_http2(LARGE_WINDOW).await;
    client.frame_of(WINDOW_UPDATE).await;
    client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, GET).await;
    let running = app.next().await;
    client.send_bytes(&PAUSED_STREAMS.map(|stream| frame(HEADERS, END_HEADERS, stream, POST)).concat()).await;
    client.send_bytes(&messages()).await;
    client.send_bytes(&PAUSED_STREAMS.map(|stream| frame(DATA, END_STREAM, stream, &[])).concat()).await;
    client.ping().await;
    assert!(anteroom.heap_kib() < 12 * 1024, "{}", anteroom.heap_kib());
    running.answer(200, "");
    for _ in PAUSED_STREAMS {
        let mut seen = app.next().await;
        assert_eq!(seen.body().await.unwrap().len(), MESSAGES);
        seen.answer(200, "");
    }
    for _ in 0..4 {
        assert!(client.frame_of(HEADERS).await.payload.starts_with(OK));
    }
}

#[tokio::test]
async fn a_head_that_is_too_large_fails_its_own_stream_alone() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let (mut client, large) = (anteroom.client(Version::HTTP_2).await, "X".repeat(300_000));
    let mut neighbour = client.share();
    let (neighbour, waiting) = (tokio::spawn(async move { neighbour.fetch(get("/", &[])).await }), app.next().await);

    let got = client.fetch(get("/", &[("x", &large)])).await;
    assert_eq!(got.said(), "431 the request head is too large\n");
    let response = http::Response::builder().header("x", &large).body(text("")).unwrap();
    let (got, ()) = tokio::join!(client.fetch(get("/", &[])), async { app.next().await.respond(response) });
    assert_eq!(
        (got.status, got.headers["proxy-status"].as_bytes()),
        (502, &b"anteroom; error=http_protocol_error"[..])
    );
    waiting.answer(200, "");
    assert_eq!(neighbour.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_head_that_is_too_slow_ends_its_connection_but_idling_and_a_slow_body_do_not() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--head-timeout 1s").ready().await;
    let mut patient = anteroom.raw("").await;
    patient.open_http2(LARGE_WINDOW).await;
    let upload = [frame(HEADERS, END_HEADERS, 1, POST), frame(DATA, END_STREAM, 1, b"slow")].concat();
    let (first, last) = upload.split_at(upload.len() - 2);
    patient.send_bytes(first).await;

    let whole = frame(HEADERS, END_HEADERS, 1, GET);
    for unfinished in [&whole[..4], &whole[..11], &frame(HEADERS, 0, 1, GET)] {
        let mut client = anteroom.raw("").await;
        client.open_http2(LARGE_WINDOW).await;
        client.ping().await;
        client.send_bytes(unfinished).await;
        assert_eq!(client.frame_of(GOAWAY).await.payload[4..8], 0xb_u32.to_be_bytes());
        assert!(client.frame().await.is_none());
    }
    assert!(anteroom.raw("PRI * HTTP/2").await.head().await.starts_with("HTTP/1.1 408"));
    patient.send_bytes(last).await;
    assert_eq!(app.next().await.body().await.unwrap(), "slow");
}

#[tokio::test]
async fn a_stream_past_the_limit_is_refused_for_a_retry() {
    let anteroom = Setup::upstream(free_port(), "").start().await;
    let mut client = anteroom.raw("").await;
    client.open_http2(LARGE_WINDOW).await;
    client.ping().await;
    for number in 0..251 {
        client.send_frame(HEADERS, END_HEADERS | END_STREAM, 2 * number + 1, GET).await;
    }
    let reset = client.frame_of(RST_STREAM).await;
    assert_eq!((reset.stream, &reset.payload[..]), (501, &REFUSED_STREAM[..]));
    anteroom.until_metric("queue_length", 250).await;
}

#[tokio::test]
async fn run_serves_h2c_clients_from_an_app_that_speaks_only_http1() {
    for answer_to_preface in ["HTTP/1.1 400 Bad Request\r\n\r\n", "<!DOCTYPE HTML>\n", ""] {
        let mut app = RawApp::start();
        let anteroom = Setup::upstream(app.port, "").ready().await;
        for is_first in [true, false] {
            let got = anteroom.send(Version::HTTP_2, post("/a?b", text("hello")));
            if is_first {
                let mut connection = app.next().await;
                connection.through("SM\r\n\r\n").await;
                connection.write(answer_to_preface).await;
            }
            let mut connection = app.next().await;
            let request = connection.through("hello").await;
            assert!(
                request.starts_with("POST /a?b HTTP/1.1\r\n") && request.contains("Host: localhost\r\n"),
                "{request}"
            );
            connection.write("HTTP/1.0 200 OK\r\n\r\nserved").await;
            drop(connection);
            assert_eq!(got.await.unwrap().said(), "200 served");
        }
    }
}

#[tokio::test]
async fn an_app_that_speaks_only_http1_gives_a_502_to_grpc_and_in_a_sidecar() {
    for (setup, media_type) in
        [(Setup::upstream as fn(u16, &str) -> Setup, "application/grpc"), (Setup::sidecar, "text/plain")]
    {
        let mut app = RawApp::start();
        let anteroom = setup(app.port, "").ready().await;
        let got = anteroom.send(Version::HTTP_2, get("/", &[("content-type", media_type)]));
        let mut connection = app.next().await;
        connection.write("HTTP/1.1 400 Bad Request\r\n\r\n").await;
        assert!(got.await.unwrap().said().starts_with("502 the app's response is not usable: it is not HTTP/2"));
    }
}

#[tokio::test]
async fn either_protocol_can_be_sent_on_as_the_other() {
    let mut app = App::start();
    for (protocol, client, expected) in
        [("http1", Version::HTTP_2, Version::HTTP_11), ("h2c", Version::HTTP_11, Version::HTTP_2)]
    {
        let anteroom = Setup::upstream(app.port, &format!("--upstream-protocol {protocol} --buffer off")).ready().await;
        let (mut upload, body) = channel();
        let got = anteroom.send(client, post("/path?query", body));
        let mut seen = app.next().await;
        let host = seen.header("host").or(seen.request.uri().host());
        assert_eq!(
            (seen.request.version(), host, seen.request.uri().query()),
            (expected, Some("localhost"), Some("query"))
        );
        let sending = async move { upload.send_data(vec![1; 1 << 20].into()).await.unwrap() };
        assert_eq!(tokio::join!(sending, seen.body()).1.unwrap().len(), 1 << 20);
        seen.answer(200, &"x".repeat(1 << 20));
        assert_eq!(got.await.unwrap().bytes.len(), 1 << 20);
    }
}

#[tokio::test]
async fn an_empty_length_does_not_reach_an_http1_app() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol http1").ready().await;
    let mut client = anteroom.raw("").await;
    client.open_http2(1000).await;
    // Entry 28 of the static table is content-length.
    client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, &[GET, b"\x0f\x0d\0"].concat()).await;
    let head = app.next().await.head().await;
    assert!(head.contains("Content-Length: 0\r\n"), "{head}");
}

/// A header from the static table takes one byte on the wire.
fn with_headers(count: usize) -> Vec<u8> {
    [GET, &vec![0x90; count]].concat()
}

#[tokio::test]
async fn heads_that_are_large_only_once_decoded_are_limited_and_charged() {
    let anteroom = Setup::upstream(free_port(), "--memory-budget 2Mi").start().await;
    let mut client = anteroom.raw("").await;
    client.open_http2(LARGE_WINDOW).await;
    client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, &with_headers(513)).await;
    assert_eq!(client.frame_of(DATA).await.payload, b"the request head is too large\n");
    let heads = (1..100).map(|number| frame(HEADERS, END_HEADERS | END_STREAM, 2 * number + 1, &with_headers(500)));
    client.send_bytes(&heads.collect::<Vec<_>>().concat()).await;
    assert_eq!(client.frame_of(DATA).await.payload, b"anteroom has reached its limit of memory for buffers\n");

    let mut unfinished = anteroom.raw("").await;
    unfinished.open_http2(LARGE_WINDOW).await;
    unfinished.ping().await;
    unfinished.send_frame(HEADERS, 0, 1, &with_headers(16_000)).await;
    assert_eq!(unfinished.frame_of(GOAWAY).await.payload[4..8], 0xb_u32.to_be_bytes());
}

#[tokio::test]
async fn idle_connections_are_sent_away_before_they_take_the_memory_that_requests_need() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--memory-budget 2Mi").ready().await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        let mut client = anteroom.raw("").await;
        client.open_http2(LARGE_WINDOW).await;
        idle.push(client);
    }
    assert_eq!(idle[0].frame_of(GOAWAY).await.payload, [0; 8]);
    until("room", async || anteroom.metric("memory_reserved_bytes").await < 1792. * 1024.).await;
    let got = anteroom.begin("/");
    app.next().await.answer(200, "");
    assert_eq!(got.await.unwrap().status, 200);
}

#[tokio::test]
async fn while_memory_is_short_the_idle_time_counts_from_the_last_response() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--memory-budget 2Mi").ready().await;
    let _unanswered = use_memory(&anteroom, &mut app, 1792. * 1024.).await;
    let mut client = anteroom.raw("").await;
    client.open_http2(LARGE_WINDOW).await;
    client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, GET).await;
    let request = app.next().await;
    // The app's slowness is the input here.
    tokio::time::sleep(Duration::from_millis(500)).await;
    let answered = Instant::now();
    request.answer(200, "");
    client.frame_of(GOAWAY).await;
    assert!(answered.elapsed() >= Duration::from_secs(1), "{:?}", answered.elapsed());
}

#[tokio::test]
async fn what_the_app_said_before_it_closed_on_an_upload_counts() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol h2c").ready().await;
    for version in VERSIONS.repeat(20) {
        let got = anteroom.send(version, post("/", text(vec![1; 8 << 20])));
        let mut connection = accept(&mut app, LARGE_WINDOW).await;
        connection.frame_of(DATA).await;
        connection.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, b"\x08\x03413").await;
        drop(connection);
        assert_eq!(got.await.unwrap().status, 413, "{version:?}");
    }
}

#[tokio::test]
async fn a_timeout_ends_a_response_whose_last_bytes_wait_for_window() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--timeout 2s").ready().await;
    let mut client = anteroom.raw("").await;
    client.open_http2(0).await;
    client.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, GET).await;
    app.next().await.answer(200, "hi");
    assert_eq!(client.frame_of(RST_STREAM).await.stream, 1);
}

#[tokio::test]
async fn a_connection_on_which_the_app_stays_silent_holds_up_only_its_own_request() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let (_first, _silent) = (anteroom.send(Version::HTTP_2, get("/", &[])), app.next().await);
    let second = anteroom.send(Version::HTTP_2, get("/", &[]));
    let mut connection = accept(&mut app, LARGE_WINDOW).await;
    connection.frame_of(HEADERS).await;
    connection.send_frame(HEADERS, END_HEADERS | END_STREAM, 1, OK).await;
    assert_eq!(second.await.unwrap().status, 200);
}

#[tokio::test]
async fn the_window_of_an_upload_grows_while_the_app_reads_and_shrinks_afterwards() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol http1 --buffer off").ready().await;
    let (mut sender, connection) = h2::client::handshake(Raw::connect(anteroom.address).await.0).await.unwrap();
    tokio::spawn(connection);
    let mut open = async || {
        let (response, mut upload) =
            sender.send_request(http::Request::post("http://h/").body(()).unwrap(), false).unwrap();
        upload.reserve_capacity(8 << 20);
        (response, upload, app.next().await)
    };
    let (_response, mut upload, mut seen) = open().await;
    let reading = tokio::spawn(async move { (seen.body().await.unwrap().len(), seen) });
    upload.send_data(vec![0; 200_000].into(), false).unwrap();
    until("a larger window", async || upload.capacity() > 300_000).await;
    upload.send_data(bytes::Bytes::new(), true).unwrap();
    let (length, seen) = reading.await.unwrap();
    assert_eq!(length, 200_000);
    seen.answer(200, "");
    let (_response, unused, _seen) = open().await;
    until("the usual window", async || unused.capacity() == 65_535).await;
}

#[tokio::test]
async fn an_app_that_is_going_away_gets_window_only_when_it_needs_it() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol h2c").ready().await;
    let mut client = anteroom.raw("GET / HTTP/1.0\r\n\r\n").await;
    let mut connection = accept(&mut app, 65_535).await;
    connection.frame_of(HEADERS).await;
    connection.send_frame(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]).await;
    connection.send_frame(HEADERS, END_HEADERS, 1, OK).await;
    client.head().await;
    // The first time it uses all of its window, and the second time it wants more though some is left.
    for pieces in [5, 4] {
        let began = Instant::now();
        for _ in 0..pieces {
            connection.send_frame(DATA, 0, 1, &[0; 13_107]).await;
            tokio::io::AsyncReadExt::read_exact(&mut client.0, &mut [0; 13_107]).await.unwrap();
        }
        let update = loop {
            let frame = connection.frame_of(WINDOW_UPDATE).await;
            if frame.stream == 1 {
                break frame.payload;
            }
        };
        assert!(update == 65_535u32.to_be_bytes() || began.elapsed() >= Duration::from_millis(50), "{update:?}");
    }
}
