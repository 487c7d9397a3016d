//! What `run` offers to the open internet: TLS and the access log.

use std::{ops::Range, sync::Arc, time::Duration};

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider, pki_types::CertificateDer};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;

use crate::{
    forwarding::{CLAIMS, lines},
    support::*,
};

struct Pair {
    der: CertificateDer<'static>,
    certificate: String,
    key: String,
}

fn pair() -> Pair {
    pair_for(2000..3000)
}

fn pair_for(years: Range<i32>) -> Pair {
    let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::new(["localhost".to_owned()]).unwrap());
    (params.not_before, params.not_after) = (date_time_ymd(years.start, 1, 1), date_time_ymd(years.end, 1, 1));
    let made = params.self_signed(&key).unwrap();
    Pair { der: made.der().clone(), certificate: made.pem(), key: key.serialize_pem() }
}

fn secured(flags: &str, certificate: &str, key: &str) -> Setup {
    Setup::app(&format!("--tls-cert crt --tls-key key {flags}"), "ok").file("crt", certificate).file("key", key)
}

fn secured_upstream(app: &App, flags: &str, pair: &Pair) -> Setup {
    let flags = format!("--tls-cert crt --tls-key key {flags}");
    Setup::upstream(app.port, &flags).file("crt", &pair.certificate).file("key", &pair.key)
}

/// `None` if the server does not show this certificate.
async fn connect(anteroom: &Anteroom, trusted: &Pair, version: Version) -> Option<Client> {
    Client::handshake(secure(anteroom, trusted, version).await?, version).await.ok()
}

async fn secure(anteroom: &Anteroom, trusted: &Pair, version: Version) -> Option<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.der.clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(default_provider().into());
    // The old clients have the old TLS.
    let (tls, name) = if version == Version::HTTP_2 {
        (&rustls::version::TLS13, "h2")
    } else {
        (&rustls::version::TLS12, "http/1.1")
    };
    let mut config =
        builder.with_protocol_versions(&[tls]).unwrap().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![name.into()];
    let stream = TcpStream::connect(anteroom.address).await.unwrap();
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect("localhost".try_into().unwrap(), stream)
        .await
        .ok()?;
    assert_eq!(stream.get_ref().1.alpn_protocol(), Some(name.as_bytes()));
    Some(stream)
}

#[tokio::test]
async fn the_app_is_told_of_https_and_gets_http2_only_for_grpc_or_on_request() {
    let pair = pair();
    for (flags, version, media_type, expected) in [
        ("", Version::HTTP_11, "text/plain", "HTTP/1.1"),
        ("", Version::HTTP_2, "text/plain", "HTTP/1.1"),
        ("", Version::HTTP_2, "application/grpc-web", "HTTP/1.1"),
        ("", Version::HTTP_2, "application/grpc+proto", "HTTP/2.0"),
        ("--upstream-protocol h2c", Version::HTTP_11, "text/plain", "HTTP/2.0"),
        ("--upstream-protocol http1", Version::HTTP_2, "application/grpc", "HTTP/1.1"),
    ] {
        let anteroom = secured(flags, &pair.certificate, &pair.key).ready().await;
        let request = get("/header?x-forwarded-proto", &[("content-type", media_type), ("x-forwarded-proto", "http")]);
        let got = connect(&anteroom, &pair, version).await.unwrap().fetch(request).await;
        assert_eq!(got.text(), format!(r#"{expected} Some("https")"#), "{flags} {media_type}");
        assert_eq!(anteroom.status().await["url"], format!("https://localhost:{}", anteroom.address.port()));
    }
}

#[tokio::test]
async fn a_tls_client_can_neither_forge_nor_remove_the_forwarding_headers() {
    let (pair, mut app) = (pair(), App::start());
    let anteroom = secured_upstream(&app, "", &pair).ready().await;
    let removal = [("connection", "X-Forwarded-Proto, X-Forwarded-For, Forwarded")];
    for (version, headers) in
        [(Version::HTTP_11, &CLAIMS[..]), (Version::HTTP_2, &CLAIMS), (Version::HTTP_11, &removal)]
    {
        let (mut client, request) = (connect(&anteroom, &pair, version).await.unwrap(), get("/", headers));
        tokio::spawn(async move { client.send(request).await });
        assert_eq!(
            lines(app.next().await.request.headers()),
            ["forwarded: for=127.0.0.1;proto=https", "x-forwarded-for: 127.0.0.1", "x-forwarded-proto: https"]
        );
    }
    let anteroom = secured_upstream(&app, "--trusted-proxy 127.0.0.1", &pair).ready().await;
    let mut client = connect(&anteroom, &pair, Version::HTTP_11).await.unwrap();
    tokio::spawn(async move { client.send(get("/", &CLAIMS[..1])).await });
    let seen = app.next().await;
    assert_eq!(seen.header("x-forwarded-for"), Some("6.6.6.6, 203.0.113.7, 127.0.0.1"));
    assert_eq!(seen.header("x-forwarded-proto"), Some("https"));
}

#[tokio::test]
async fn plain_http_is_told_that_the_port_takes_https() {
    let pair = pair();
    let anteroom = secured("", &pair.certificate, &pair.key).ready().await;
    for body in [String::new(), "x".repeat(4 << 20)] {
        let mut client = Raw::connect(anteroom.address).await;
        client.write(&format!("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len())).await;
        let (answer, end) = client.rest().await;
        assert!(answer.starts_with("HTTP/1.1 400 ") && end.is_ok(), "{answer} {end:?}");
        assert!(answer.ends_with("\r\n\r\nthis port takes HTTPS, not plain HTTP\n"), "{answer}");
    }
}

#[tokio::test]
async fn an_app_that_answers_with_a_tls_alert_is_said_to_speak_tls() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let (got, mut connection) = (anteroom.begin("/"), app.next().await);
    connection.write("\x15\x03\x03\x00\x02\x02\x32").await;
    assert!(got.await.unwrap().said().starts_with("502 the app's response is not usable: the app speaks TLS"));
}

#[tokio::test]
async fn a_renewal_is_picked_up_once_its_key_matches() {
    let (old, new) = (pair(), pair());
    let anteroom = secured("", &old.certificate, &old.key).ready().await;
    anteroom.write("crt", &new.certificate);
    anteroom.until_logged("keeping the old TLS certificate").await;
    assert!(connect(&anteroom, &old, Version::HTTP_2).await.is_some());
    anteroom.write("key", &new.key);
    until("the new certificate", async || connect(&anteroom, &new, Version::HTTP_2).await.is_some()).await;

    let mut mismatched = secured("", &old.certificate, &new.key).spawn();
    assert_eq!((mismatched.exit_code().await, mismatched.ledger("start").len()), (Some(1), 0));
    assert!(mismatched.log().contains("crt and key are not a usable pair"));
}

#[tokio::test]
async fn a_renewal_that_is_out_of_date_or_cut_off_is_named_and_not_served() {
    let mut cut = pair();
    cut.certificate.truncate(200);
    let renewals = [
        (pair_for(2010..2020), "crt has expired"),
        (pair_for(2900..3000), "crt is not valid yet"),
        (cut, "it is cut off"),
    ];
    let renew = async |(bad, words): (Pair, &str)| {
        let old = pair();
        let anteroom = secured("", &old.certificate, &old.key).ready().await;
        anteroom.write("crt", &bad.certificate);
        anteroom.write("key", &bad.key);
        anteroom.until_logged(words).await;
        assert!(connect(&anteroom, &old, Version::HTTP_2).await.is_some());
    };
    futures_util::future::join_all(renewals.map(renew)).await;

    let expired = pair_for(2010..2020);
    let anteroom = secured("", &expired.certificate, &expired.key).ready().await;
    anteroom.until_logged("clients will refuse TLS: crt has expired").await;
    anteroom.until_logged("keeping the old TLS certificate: crt has expired").await;
    anteroom.write("crt", &pair().certificate);
    anteroom.until_logged("crt and key are not a usable pair").await;
}

#[tokio::test]
async fn stalled_handshakes_and_idle_connections_are_charged_and_give_way_when_memory_is_short() {
    let pair = pair();
    let anteroom = secured("--memory-budget 1Mi", &pair.certificate, &pair.key).ready().await;
    // The budget has room for 14 handshakes, or 35 connections.
    let (mut stalled, mut idle) = (Vec::new(), Vec::new());
    for _ in 0..20 {
        stalled.push(anteroom.raw("\x16\x03\x01\x3e\x00\x01\x00").await);
    }
    until("the handshakes", async || anteroom.metric("memory_reserved_bytes").await >= f64::from(14 << 16)).await;
    for _ in 0..50 {
        idle.push(soon("a handshake", secure(&anteroom, &pair, Version::HTTP_11)).await.unwrap());
    }
    assert_eq!(stalled[0].rest().await.0, "");
    assert_eq!(soon("the close", idle[0].read(&mut [0])).await.unwrap(), 0);
    drop((stalled, idle));
    anteroom.until_metric("memory_reserved_bytes", 0).await;
    assert_eq!(connect(&anteroom, &pair, Version::HTTP_11).await.unwrap().fetch(get("/", &[])).await.status, 200);
}

#[tokio::test]
async fn connections_that_went_idle_while_memory_was_ample_give_way_later() {
    let (pair, mut app) = (pair(), App::start());
    let anteroom = secured_upstream(&app, "--memory-budget 1Mi", &pair).ready().await;
    let mut silent = secure(&anteroom, &pair, Version::HTTP_11).await.unwrap();
    let mut half_sent = secure(&anteroom, &pair, Version::HTTP_11).await.unwrap();
    half_sent.write_all(b"G").await.unwrap();
    let multiplexed = connect(&anteroom, &pair, Version::HTTP_2).await.unwrap();
    // The idle time is the input here: it has to be over the second after which they are first looked at.
    tokio::time::sleep(Duration::from_millis(1500)).await;
    assert!(!multiplexed.is_closed());

    let mut held = Vec::new();
    for _ in 0..30 {
        let mut client = secure(&anteroom, &pair, Version::HTTP_11).await.unwrap();
        client.write_all(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n").await.unwrap();
        held.push((client, app.next().await));
    }
    assert_eq!(soon("the close", silent.read(&mut [0])).await.unwrap(), 0);
    let mut answer = String::new();
    soon("the answer", half_sent.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 503") && answer.ends_with("memory for buffers\n"), "{answer}");
    until("the GOAWAY", async || multiplexed.is_closed()).await;
}

#[tokio::test]
async fn new_clients_are_served_beside_stalled_uploads_and_told_when_the_budget_is_full() {
    let (pair, mut app) = (pair(), App::start());
    let anteroom = secured_upstream(&app, "--memory-budget 2Mi --buffer off", &pair).ready().await;
    let (mut held, mut small) = (Vec::new(), Vec::new());
    let mut hold = async |app: &mut App, head: &str| {
        let mut client = soon("a handshake", secure(&anteroom, &pair, Version::HTTP_11)).await.unwrap();
        client.write_all(head.as_bytes()).await.unwrap();
        let mut status = [0; 12];
        tokio::select! {
            seen = app.next() => held.push((client, seen)),
            _ = client.read_exact(&mut status) => return Some(status),
        }
        None
    };
    while anteroom.metric("memory_reserved_bytes").await < 1792. * 1024. {
        assert_eq!(hold(&mut app, "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 1000000000\r\n\r\n").await, None);
    }
    for version in [Version::HTTP_11, Version::HTTP_2, Version::HTTP_11] {
        let mut client = soon("a handshake", connect(&anteroom, &pair, version)).await.unwrap();
        let got = tokio::spawn(async move { client.fetch(get("/", &[])).await });
        small.push((got, app.next().await));
    }
    let refusal = loop {
        if let Some(status) = hold(&mut app, "GET / HTTP/1.1\r\nHost: h\r\n\r\n").await {
            break status;
        }
    };
    assert_eq!(&refusal, b"HTTP/1.1 503");
    for (got, seen) in small {
        seen.answer(200, "");
        assert_eq!(got.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn a_closing_connection_gives_up_the_memory_of_tls_while_it_waits_for_its_client() {
    let pair = pair();
    let anteroom = secured("", &pair.certificate, &pair.key).ready().await;
    let mut client = secure(&anteroom, &pair, Version::HTTP_11).await.unwrap();
    until("the charge", async || anteroom.metric("memory_reserved_bytes").await > 24e3).await;
    client.write_all(b"POST / HTTP/1.1\r\nContent-Length: 1000000000\r\n\r\n").await.unwrap();
    until("the memory to be given back during the upload", async || {
        client.write_all(&[0; 1000]).await.unwrap();
        anteroom.metric("memory_reserved_bytes").await < 2048.
    })
    .await;
    client.write_all(&vec![0; 8 << 20]).await.unwrap();
    let mut answer = String::new();
    soon("the answer", client.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
}

#[tokio::test]
async fn a_client_that_is_evicted_over_the_connection_limit_finds_its_503() {
    let pair = pair();
    let anteroom = secured("", &pair.certificate, &pair.key).through("prlimit", &["--nofile=200"]).ready().await;
    let mut clients = Vec::new();
    for opening in [[BODY_TO_COME; 100].as_slice(), &[""; 50]].concat() {
        let mut client = secure(&anteroom, &pair, Version::HTTP_11).await.unwrap();
        client.write_all(opening.as_bytes()).await.unwrap();
        clients.push(client);
    }
    let mut answer = String::new();
    clients[100].write_all(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n").await.unwrap();
    soon("the answer", clients[100].read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 503") && answer.ends_with("limit of connections\n"), "{answer}");
}

#[tokio::test]
async fn the_access_log_has_a_line_for_each_request() {
    for flags in ["--access-log", "--access-log json", "--access-log --log-format json"] {
        let anteroom = Setup::app(flags, "gate").start().await;
        let held = anteroom.begin("/kibibytes?2");
        anteroom.until_metric("queue_length", 1).await;
        anteroom.write("open", "");
        held.await.unwrap();
        until("the line", async || anteroom.read("stdout.log").contains("kibibytes")).await;
        let log = anteroom.read("stdout.log");
        let line = log.lines().find(|line| line.contains("kibibytes")).unwrap();
        if !flags.contains("json") {
            assert!(
                line.contains(r#" 127.0.0.1 "GET /kibibytes?2 HTTP/1.1" 200 bytes=2048 revision=00001 queued="#),
                "{line}"
            );
            continue;
        }
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(json!([line["status"], line["bytes"], line["revision"]]), json!([200, 2048, "00001"]));
        assert!(line["queuedMs"].as_f64() > Some(0.) && line["appMs"].as_f64() > Some(0.), "{line}");
    }
}
