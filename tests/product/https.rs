//! What `run` offers to the open internet: TLS and the access log.

use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider, pki_types::CertificateDer};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::support::*;

struct Pair {
    der: CertificateDer<'static>,
    certificate: String,
    key: String,
}

fn pair() -> Pair {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    Pair { der: made.cert.der().clone(), certificate: made.cert.pem(), key: made.signing_key.serialize_pem() }
}

fn secured(flags: &str, certificate: &str, key: &str) -> Setup {
    Setup::app(&format!("--tls-cert crt --tls-key key {flags}"), "ok").file("crt", certificate).file("key", key)
}

/// `None` if the server does not show this certificate.
async fn connect(anteroom: &Anteroom, trusted: &Pair, version: Version) -> Option<Client> {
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
    Client::handshake(stream, version).await.ok()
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
