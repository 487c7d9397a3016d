//! Malformed and ambiguous messages, and bodies that are cut.

use crate::support::*;

#[tokio::test]
async fn a_request_that_could_be_read_two_ways_is_refused() {
    let app = RawApp::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    for (request, status) in [
        ("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        ("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: +1\r\n\r\na", 400),
        ("POST / HTTP/1.1\r\nHost: h\r\nContent-Length : 1\r\n\r\na", 400),
        ("POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked, identity\r\n\r\n0\r\n\r\n", 400),
        ("POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 501),
        (
            "POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            501,
        ),
        ("POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: h\r\nX: a\r\n b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: h\r\nX: a\0b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a/b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: h\r\nK-Original-Host: u@h\r\n\r\n", 400),
        ("GET /%zz HTTP/1.1\r\nHost: h\r\n\r\n", 400),
        ("GET h:80 HTTP/1.1\r\nHost: h\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: h\r\nExpect: more\r\n\r\n", 417),
        ("CONNECT h:80 HTTP/1.1\r\nHost: h\r\n\r\n", 501),
        ("\x16\x03\x01\x02\x00\x01", 400),
    ] {
        let head = anteroom.raw(request).await.head().await.to_lowercase();
        assert!(
            head[9..].starts_with(&status.to_string()) && head.contains("proxy-status: anteroom"),
            "{request:?}: {head}"
        );
    }
    assert!(app.is_untouched());
}

#[tokio::test]
async fn framing_is_made_unambiguous_for_the_app() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    for (headers, body, framing) in [
        ("Content-Length: 4\r\nTransfer-Encoding: chunked", "2\r\nhi\r\n0\r\n\r\n", "transfer-encoding: chunked"),
        ("Transfer-Encoding: chunked\r\nContent-Length: 4", "2\r\nhi\r\n0\r\n\r\n", "transfer-encoding: chunked"),
        ("Connection: content-length\r\nContent-Length: 2", "hi", "content-length: 2"),
        ("Content-Length: 2\r\nContent-Length: 2", "hi", "content-length: 2"),
    ] {
        let _client = anteroom.raw(&format!("GET / HTTP/1.1\r\nHost: h\r\n{headers}\r\n\r\n{body}")).await;
        let mut server = app.next().await;
        let head = server.head().await.to_lowercase();
        let lines =
            head.lines().filter(|line| line.starts_with("content-length") || line.starts_with("transfer-encoding"));
        assert_eq!(lines.collect::<Vec<_>>(), [framing]);
        assert_eq!(server.through(body).await, body);
    }
}

#[tokio::test]
async fn an_unread_body_is_never_taken_for_the_next_request() {
    let anteroom = Setup::sidecar(free_port(), "").start().await;
    let probe = |hash| format!("GET / HTTP/1.1\r\nHost: h\r\nK-Network-Probe: probe\r\nK-Network-Hash: {hash}\r\n");
    let hidden = probe("hidden") + "\r\n";
    let mut client = anteroom.raw(&format!("{}Content-Length: {}\r\n\r\n", probe("outer"), hidden.len())).await;
    assert!(client.head().await.contains("outer"));
    client.write(&hidden).await;
    assert_eq!(client.rest().await.0, "");
}

#[tokio::test]
async fn a_malformed_response_is_a_502() {
    let mut app = RawApp::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    let huge = format!("HTTP/1.1 200 OK\r\nX: {}\r\n\r\n", "x".repeat(300_000));
    for response in [
        "hello\r\n\r\n",
        "HTTP/1.1 20 OK\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: unasked\r\n\r\n",
        "HTTP/1.1 200 OK\r\nHalf",
        "HTTP/1.1 200 OK\r\nContent-Length 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\x01\r\n\r\n0\r\n\r\n",
        &huge,
    ] {
        let got = anteroom.begin("/");
        let mut server = app.next().await;
        server.head().await;
        let _ = tokio::io::AsyncWriteExt::write_all(&mut server.0, response.as_bytes()).await;
        drop(server);
        let got = got.await.unwrap();
        assert!(got.status == 502 && got.headers.contains_key("proxy-status"), "{response:.60}: {got:?}");
    }
}

#[tokio::test]
async fn sloppy_but_unambiguous_messages_are_tidied() {
    let mut app = RawApp::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    let mut client = anteroom.raw("GET /?q={\"a\":1}>0 HTTP/1.1\r\nHost: h\r\nExpect:\r\n\r\n").await;
    let mut server = app.next().await;
    assert!(server.head().await.starts_with("GET /?q={\"a\":1}>0 HTTP/1.1"));
    server.write("HTTP/1.1 204 No Content\r\nX-Spaced : a\r\nX-Folded: a\r\n b\r\n\r\n").await;
    assert!(client.head().await.contains("\r\nX-Spaced: a\r\nX-Folded: a b\r\n"));
}

#[tokio::test]
async fn a_stray_line_in_a_response_is_dropped_for_traffic_and_for_probes() {
    let sloppy =
        "HTTP/1.1 200 OK\r\nScript Notice: undefined index\r\nno colon\r\nX-Kept : 1\r\nContent-Length: 2\r\n\r\nok";
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--probe http:/healthz").start().await;
    let got = anteroom.begin("/");
    loop {
        let mut server = app.next().await;
        let head = server.head().await;
        server.write(sloppy).await;
        if head.starts_with("GET / ") {
            break;
        }
    }
    let got = got.await.unwrap();
    let mut names: Vec<_> = got.headers.keys().map(ToString::to_string).collect();
    names.sort();
    assert_eq!((got.said(), names.join(" ")), ("200 ok".into(), "content-length date x-kept".into()));
}

#[tokio::test]
async fn a_busy_connection_treats_each_request_as_its_first() {
    let anteroom = Setup::sidecar(free_port(), "").start().await;
    let mut client = anteroom.raw("").await;
    for split in (0..200).map(|round| round % 60) {
        let request = "GET /?a<b HTTP/1.1\r\nHost: h\r\nK-Network-Hash: a <b>\r\nK-Network-Probe: probe\r\n\r\n";
        client.write(&request[..split]).await;
        tokio::task::yield_now().await;
        client.write(&request[split..]).await;
        let head = client.head().await;
        assert!(head.starts_with("HTTP/1.1 200") && head.contains(": a <b>\r\n"), "{split}: {head}");
    }
    client.write("POST / HTTP/1.1\r\nHost: h\r\nExpect: more\r\nContent-Length: 6\r\n\r\nunread").await;
    client.through("unsupported expectation\n").await;
    client.write("nonsense\r\n\r\n").await;
    assert!(client.rest().await.0.ends_with("the request is not valid HTTP\n"));
}

#[tokio::test]
async fn a_response_with_both_framings_goes_by_its_chunks() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let got = anteroom.begin("/");
    let mut server = app.next().await;
    server
        .write("HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nwhole\r\n0\r\n\r\n")
        .await;
    assert_eq!(got.await.unwrap().said(), "200 whole");
}

#[tokio::test]
async fn a_cut_response_never_looks_complete() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    for version in VERSIONS {
        let ((download, body), mut client) = (channel(), anteroom.client(version).await);
        let (response, _) =
            tokio::join!(client.send(get("/", &[])), async { app.next().await.respond(http::Response::new(body)) });
        download.abort(std::io::ErrorKind::Other.into());
        assert!(Got::read(response.unwrap()).await.is_err());
    }
    // HTTP/1.0 has no chunks, so only a reset can say it.
    let ((download, body), mut client) = (channel(), anteroom.raw("GET / HTTP/1.0\r\n\r\n").await);
    app.next().await.respond(http::Response::new(body));
    client.head().await;
    download.abort(std::io::ErrorKind::Other.into());
    assert!(client.rest().await.1.is_err());
    anteroom.until_metric(r#"requests_total{outcome="bad_gateway"}"#, 3).await;
}

#[tokio::test]
async fn a_cut_request_never_looks_complete() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--on-disconnect finish --buffer off").ready().await;
    for ending in ["", "zz\r\n"] {
        let mut client =
            anteroom.raw("POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n").await;
        let mut seen = app.next().await;
        client.write(ending).await;
        drop(client);
        assert!(seen.body().await.is_err());
    }
    for reason in [h2::Reason::NO_ERROR, h2::Reason::CANCEL] {
        let (mut sender, connection) = h2::client::handshake(Raw::connect(anteroom.address).await.0).await.unwrap();
        tokio::spawn(connection);
        let (_response, mut upload) =
            sender.send_request(http::Request::post("http://h/").body(()).unwrap(), false).unwrap();
        upload.send_data("hi".into(), false).unwrap();
        let mut seen = app.next().await;
        upload.send_reset(reason);
        assert!(seen.body().await.is_err(), "{reason:?}");
    }
}

#[tokio::test]
async fn a_response_says_close_unless_the_next_request_will_be_read() {
    let mut app = RawApp::start();
    let anteroom = Setup::sidecar(app.port, "--buffer off").ready().await;
    let next = "GET / HTTP/1.1\r\nHost: h\r\nK-Network-Probe: probe\r\nK-Network-Hash: next\r\n\r\n";
    for (headers, status, closes) in [
        ("", Some("401 No"), true),
        ("", Some("200 OK"), false),
        ("Expect: 100-continue\r\n", Some("200 OK"), true),
        ("Expect: refused\r\n", None, true),
    ] {
        let mut client =
            anteroom.raw(&format!("POST / HTTP/1.1\r\nHost: h\r\n{headers}Content-Length: 2\r\n\r\n")).await;
        if let Some(status) = status {
            let mut server = app.next().await;
            server.head().await;
            server.write(&format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n")).await;
        }
        assert_eq!(client.head().await.contains("Connection: close\r\n"), closes, "{headers}{status:?}");
        client.write(&format!("hi{next}")).await;
        let rest = if closes { client.rest().await.0 } else { client.head().await };
        assert_eq!(rest.contains("next"), !closes, "{rest}");
    }
}

#[tokio::test]
async fn bytes_behind_an_offer_to_upgrade_go_nowhere_unless_it_is_taken() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let offer = "GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n";
    let hidden = "GET /hidden HTTP/1.1\r\nHost: h\r\n\r\n";
    for (at_once, later) in [(hidden, ""), ("", hidden)] {
        let (mut client, mut server) = (anteroom.raw(&format!("{offer}{at_once}")).await, app.next().await);
        server.head().await;
        client.write(later).await;
        server.write("HTTP/1.1 426 Other\r\nConnection: Upgrade\r\nUpgrade: a/1, b\r\nContent-Length: 0\r\n\r\n").await;
        let (answer, _) = client.rest().await;
        assert!(answer.contains("Connection: Upgrade\r\nUpgrade: a/1, b\r\nConnection: close\r\n"), "{answer}");
        assert_eq!((server.rest().await.0, app.is_untouched()), (String::new(), true));
    }
}

#[tokio::test]
async fn an_own_answer_to_head_has_a_length_and_no_body_and_the_connection_goes_on() {
    let anteroom = Setup::upstream(free_port(), "--hold-limit 0").start().await;
    let mut client = anteroom.raw(&"HEAD / HTTP/1.1\r\nHost: h\r\n\r\n".repeat(2)).await;
    for _ in 0..2 {
        let head = client.head().await;
        assert!(
            head.starts_with("HTTP/1.1 503") && head.contains("Content-Length: ") && !head.contains("Length: 0"),
            "{head}"
        );
    }
}

#[tokio::test]
async fn a_connection_with_bytes_left_over_is_not_reused() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let mut servers = Vec::new();
    for response in [
        "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\nHTTP/1.1 500 Forged\r\nContent-Length: 0\r\n\r\n",
        "HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n",
    ] {
        let (got, mut server) = (anteroom.begin("/"), app.next().await);
        server.head().await;
        server.write(response).await;
        assert!(got.await.unwrap().status < 300);
        servers.push(server);
    }
}

#[tokio::test]
async fn an_http2_client_gets_a_length_only_once_and_only_where_it_belongs() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol http1").ready().await;
    for (response, lengths, said) in [
        ("204 No Content\r\nContent-Length: 2\r\n\r\n", &[][..], "204 "),
        ("200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nhi", &["2"], "200 hi"),
        ("200 OK\r\nContent-Length: 02, 2\r\n\r\nhi", &["2"], "200 hi"),
        ("426 Other\r\nConnection: Upgrade\r\nUpgrade: a\r\nContent-Length: 0\r\n\r\n", &["0"], "426 "),
    ] {
        let (got, mut server) = (anteroom.send(Version::HTTP_2, get("/", &[])), app.next().await);
        server.head().await;
        server.write(&format!("HTTP/1.0 {response}")).await;
        let got = got.await.unwrap();
        assert_eq!(got.headers.get_all("content-length").iter().collect::<Vec<_>>(), lengths);
        assert_eq!(got.said(), said);
    }
}

#[tokio::test]
async fn nothing_from_http2_can_reframe_a_request_for_an_http1_app() {
    use crate::support::frames::*;
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--upstream-protocol http1 --buffer off").ready().await;
    let literal = |name: &str, value: &str| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let send = async |path: &str, name: &str, value: &str| {
        let mut client = anteroom.raw("").await;
        client.open_http2(65_535).await;
        let block = [b"\x83\x86\x01\x01h".to_vec(), literal(":path", path), literal(name, value)].concat();
        client.send_bytes(&[frame(HEADERS, END_HEADERS, 1, &block), frame(DATA, END_STREAM, 1, b"hi")].concat()).await;
        client
    };
    for (path, name, value) in [
        ("/", "transfer-encoding", "chunked"),
        ("/", "content-length", "1"),
        ("/", "content-length", "+2"),
        ("/", "x", "1\r\nContent-Length: 0"),
        ("/", "x: 1\r\ny", "1"),
        ("/ HTTP/1.1\r\nX:", "x", "1"),
        ("http://other/", "x", "1"),
    ] {
        let mut client = send(path, name, value).await;
        while client.frame().await.is_some_and(|frame| ![RST_STREAM, GOAWAY, HEADERS].contains(&frame.kind)) {}
        assert!(app.is_untouched(), "{path} {name} {value}");
    }
    let _client = send("/", "x", " padded\t").await;
    let request = app.next().await.through("0\r\n\r\n").await;
    assert!(
        request.contains("\r\nX: padded\r\n") && request.ends_with("chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"),
        "{request}"
    );
}

#[tokio::test]
async fn a_killed_anteroom_does_not_leave_an_http10_client_a_body_that_looks_whole() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let (mut client, mut server) = (anteroom.raw("GET / HTTP/1.0\r\n\r\n").await, app.next().await);
    server.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n").await;
    client.through("half").await;
    anteroom.signal(rustix::process::Signal::KILL);
    assert!(client.rest().await.1.is_err());
}
