//! What passes through, and how promptly.

use std::net::Ipv6Addr;

use http::{HeaderMap, Response};
use http_body_util::BodyExt;

use crate::support::*;

#[tokio::test]
async fn a_request_and_its_response_pass_unchanged() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let target = "/a%2Fb//c/../d{|}?x=%zz;y&&";
    let mut client = anteroom
        .raw(&format!(
            "PATCH {target} HTTP/1.1\r\nHost: h\r\nx-ODD_case: 1\r\nx-ODD_case: 2\r\nContent-Length: 2\r\n\r\nhi"
        ))
        .await;
    let mut server = app.next().await;
    assert_eq!(
        server.through("hi").await,
        format!(
            "PATCH {target} HTTP/1.1\r\nHost: h\r\nx-ODD_case: 1\r\nx-ODD_case: 2\r\nContent-Length: 2\r\nX-Forwarded-For: 127.0.0.1\r\n\r\nhi"
        )
    );
    let response =
        "HTTP/1.1 503 Mine\r\nETag: a\r\nSet-Cookie: 1\r\nSet-Cookie: 2\r\nDate: then\r\nContent-Length: 2\r\n\r\nno";
    server.write(response).await;
    assert_eq!(client.through("\r\nno").await, response);
}

#[tokio::test]
async fn hop_by_hop_headers_stop_and_forwarding_headers_grow() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let headers = [
        ("connection", "x-hop, host"),
        ("x-hop", "1"),
        ("keep-alive", "5"),
        ("proxy-authorization", "secret"),
        ("te", "gzip, trailers"),
        ("upgrade", "websocket"),
        ("x-forwarded-for", "1.2.3.4"),
        ("x-forwarded-for", "5.6.7.8"),
        ("x-forwarded-proto", "https"),
        ("knative-serving-revision", "r"),
        ("k-original-host", "other"),
    ];
    let got = anteroom.send(Version::HTTP_11, get("/", &headers));
    let seen = app.next().await;
    let mut lines: Vec<_> =
        seen.request.headers().iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
    lines.sort();
    assert_eq!(
        lines,
        [
            "forwarded: for=1.2.3.4;proto=https, for=5.6.7.8",
            "host: localhost",
            "k-original-host: other",
            "te: trailers",
            "x-forwarded-for: 1.2.3.4, 5.6.7.8, 127.0.0.1",
            "x-forwarded-proto: https",
        ]
    );
    seen.respond(Response::builder().header("connection", "x-hop").header("x-hop", "1").body(text("")).unwrap());
    let mut names: Vec<_> = got.await.unwrap().headers.keys().map(ToString::to_string).collect();
    names.sort();
    assert_eq!(names, ["content-length", "date"]);
}

#[tokio::test]
async fn http_10_goes_on_as_11_and_either_side_may_end_by_closing() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let mut client = anteroom.raw("GET / HTTP/1.0\r\n\r\n").await;
    let mut server = app.next().await;
    let head = server.head().await;
    assert!(
        head.starts_with("GET / HTTP/1.1\r\n") && head.contains(&format!("Host: 127.0.0.1:{}", app.port)),
        "{head}"
    );
    server
        .write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n2\r\nhi\r\n0\r\n\r\n")
        .await;
    let (rest, end) = client.rest().await;
    assert!(rest.starts_with("HTTP/1.0 200") && rest.ends_with("\r\n\r\nhi") && end.is_ok(), "{rest}");

    let got = anteroom.begin("/");
    let mut server = app.next().await;
    server.head().await;
    server.write("HTTP/1.0 200 OK\r\n\r\nold").await;
    drop(server);
    assert_eq!(got.await.unwrap().said(), "200 old");
}

#[tokio::test]
async fn both_bodies_stream_at_once_and_end_with_their_trailers() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    for version in VERSIONS {
        let ((mut upload, request_body), (mut download, response_body)) = (channel(), channel());
        let mut request = post("/", request_body);
        request.headers_mut().extend(
            [("te", "trailers"), ("trailer", "x-sum")]
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .into_iter()
                .collect::<HeaderMap>(),
        );
        let mut client = anteroom.client(version).await;
        let (response, mut at_app) = tokio::join!(client.send(request), async {
            let seen = app.next().await;
            assert_eq!(seen.request.version(), version);
            seen.respond_early(Response::builder().header("trailer", "x-sum").body(response_body).unwrap())
        });
        let mut at_client = response.unwrap().into_body();
        for (sender, receiver) in [(&mut upload, &mut at_app), (&mut download, &mut at_client)] {
            for piece in ["one", "two"] {
                sender.send_data(piece.into()).await.unwrap();
                assert_eq!(soon(piece, receiver.frame()).await.unwrap().unwrap().into_data().unwrap(), piece);
            }
        }
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 42.into())]);
        for (mut sender, receiver) in [(upload, at_app), (download, at_client)] {
            sender.send_trailers(trailers.clone()).await.unwrap();
            assert_eq!(soon("trailers", receiver.collect()).await.unwrap().trailers(), Some(&trailers));
        }
    }
}

#[tokio::test]
async fn a_sized_response_is_not_held_back_and_a_head_request_keeps_its_length() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let mut client = anteroom.raw("HEAD / HTTP/1.1\r\nHost: h\r\n\r\nGET / HTTP/1.1\r\nHost: h\r\n\r\n").await;
    let mut server = app.next().await;
    for body in ["", "abc"] {
        server.head().await;
        server.write(&format!("HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{body}")).await;
        assert!(client.head().await.contains("Content-Length: 100"));
    }
    assert_eq!(client.through("c").await, "abc");
}

#[tokio::test]
async fn the_final_status_survives_informational_ones() {
    let mut app = RawApp::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    for informational in ["100 Continue", "103 Early Hints"] {
        let got = anteroom.begin("/");
        let mut server = app.next().await;
        server.head().await;
        server
            .write(&format!(
                "HTTP/1.1 {informational}\r\n\r\nHTTP/1.1 500 Oops\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
            ))
            .await;
        let got = got.await.unwrap();
        assert_eq!((got.status, got.headers.get("proxy-status")), (500, None));
    }
}

#[tokio::test]
async fn a_client_that_expects_100_gets_it_with_or_without_the_apps() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    for apps_own in ["HTTP/1.1 100 Continue\r\n\r\n", ""] {
        let mut client =
            anteroom.raw("PUT / HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n").await;
        let mut server = app.next().await;
        assert!(server.head().await.contains("Expect: 100-continue"));
        server.write(apps_own).await;
        assert_eq!(client.head().await, "HTTP/1.1 100 Continue\r\n\r\n");
        client.write("hi").await;
        assert_eq!(server.through("hi").await, "hi");
    }
}

#[tokio::test]
async fn a_tunnel_carries_early_bytes_and_half_closes_and_holds_its_slot() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let mut client = anteroom
        .raw("GET / HTTP/1.1\r\nHost: h\r\nConnection: keep-alive, Upgrade\r\nUpgrade: echo\r\n\r\nearly")
        .await;
    let mut server = app.next().await;
    assert!(server.head().await.contains("Connection: Upgrade\r\n"));
    server.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\nhello").await;
    assert!(client.through("\r\n\r\nhello").await.starts_with("HTTP/1.1 101"));
    assert_eq!(server.through("early").await, "early");
    assert_eq!(anteroom.metric("requests_in_flight").await, 1.);

    tokio::io::AsyncWriteExt::shutdown(&mut client.0).await.unwrap();
    assert_eq!(server.rest().await.0, "");
    server.write("bye").await;
    drop(server);
    assert_eq!(client.rest().await.0, "bye");
    anteroom.until_metric("requests_in_flight", 0).await;
}

#[tokio::test]
async fn an_offer_of_h2c_is_declined() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let got = anteroom.send(
        Version::HTTP_11,
        get("/", &[("connection", "Upgrade, HTTP2-Settings"), ("upgrade", "h2c"), ("http2-settings", "")]),
    );
    let seen = app.next().await;
    assert_eq!((seen.header("upgrade"), seen.header("http2-settings")), (None, None));
    seen.answer(200, "plain");
    assert_eq!(got.await.unwrap().said(), "200 plain");
}

#[tokio::test]
async fn an_app_on_ipv6_loopback_alone_is_reached_in_both_modes() {
    let mut app = App::at(Ipv6Addr::LOCALHOST.into(), free_port());
    for setup in [Setup::upstream(app.port, ""), Setup::sidecar(app.port, "")] {
        let anteroom = setup.ready().await;
        let got = anteroom.begin("/");
        app.next().await.answer(200, "six");
        assert_eq!(got.await.unwrap().said(), "200 six");
    }
}

#[tokio::test]
async fn many_pipelined_requests_are_all_answered_in_order() {
    let anteroom = Setup::sidecar(free_port(), "").start().await;
    let probe =
        |number| format!("GET / HTTP/1.1\r\nHost: h\r\nK-Network-Probe: probe\r\nK-Network-Hash: <{number}>\r\n\r\n");
    let mut client = anteroom.raw(&(0..300).map(probe).collect::<String>()).await;
    for number in 0..300 {
        assert!(client.head().await.contains(&format!("<{number}>")));
    }
}

#[tokio::test]
async fn a_head_or_a_preface_may_come_a_byte_at_a_time() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let trickle = async |text: &str| {
        let mut client = anteroom.raw("").await;
        for character in text.chars() {
            client.write(&character.to_string()).await;
            // A round trip elsewhere gives anteroom the turn to read this byte alone.
            anteroom.status().await;
        }
        client
    };
    let mut client = trickle("PUT /x HTTP/1.1\r\nHost: h\r\n\r\n").await;
    app.next().await.answer(200, "");
    assert!(client.head().await.starts_with("HTTP/1.1 200"));
    let mut client = trickle("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
    assert!(client.through("\x04\0\0\0\0\0").await.len() == 9, "expected a SETTINGS frame");
}

#[tokio::test]
async fn an_upload_goes_on_while_its_client_does_not_read_the_response() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--buffer off").ready().await;
    let mut client = anteroom.raw("POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\nhead").await;
    let mut connection = app.next().await;
    connection.through("head").await;
    connection.write("HTTP/1.1 200 OK\r\n\r\n").await;
    client.head().await;
    // Until every buffer on the way to the client is full, and anteroom has stopped reading the response.
    let mut idle_turns = 0;
    while idle_turns < 20 {
        idle_turns = if connection.0.try_write(&vec![0; 1 << 20]).is_ok() { 0 } else { idle_turns + 1 };
        anteroom.status().await;
    }
    client.write("+tail").await;
    connection.through("+tail").await;
}

#[tokio::test]
async fn a_response_of_very_many_small_chunks_arrives_whole() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let got = anteroom.begin("/");
    let mut connection = app.next().await;
    connection.head().await;
    let chunks = "1\r\nx\r\n".repeat(50_000);
    connection.write(&format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}0\r\n\r\n")).await;
    assert_eq!(got.await.unwrap().text(), "x".repeat(50_000));
}

#[tokio::test]
async fn a_target_passes_byte_for_byte() {
    use tokio::io::AsyncReadExt;
    let mut app = RawApp::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    let (mut client, line) = (anteroom.raw("").await, b"GET /`<\xe9>?q={\"a\":1}#b HTTP/1.1\r\n");
    client.send_bytes(&[&line[..], b"Host: h\r\n\r\n"].concat()).await;
    let mut seen = [0; 32];
    app.next().await.0.read_exact(&mut seen).await.unwrap();
    assert_eq!(&seen, line);
}

#[tokio::test]
async fn early_hints_come_ahead_of_the_response_where_the_client_can_take_them() {
    let mut app = RawApp::start();
    let hints = "HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n";
    for flags in ["--upstream-protocol http1", "--upstream-protocol http1 --on-disconnect finish"] {
        let anteroom = Setup::upstream(app.port, flags).ready().await;
        let (mut client, mut server) = (anteroom.raw("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await, app.next().await);
        for _ in 0..2 {
            server.write(&hints.replace("Link", "Content-Length: 5\r\nConnection: close\r\nLink")).await;
            assert_eq!(client.head().await, hints);
        }

        let (mut client, mut server) = (anteroom.raw("GET / HTTP/1.0\r\n\r\n").await, app.next().await);
        server.write(&format!("{hints}HTTP/1.0 204 No Content\r\n\r\n")).await;
        assert!(client.head().await.starts_with("HTTP/1.0 204"));

        // A second anteroom is both an HTTP/2 client of the first, and shows that hints pass from an h2c app.
        let outer = Setup::upstream(anteroom.address.port(), "--upstream-protocol h2c").ready().await;
        let (mut client, mut server) = (outer.raw("GET / HTTP/1.1\r\nHost: h\r\n\r\n").await, app.next().await);
        server.write(hints).await;
        assert_eq!(client.head().await, hints);
    }
}
