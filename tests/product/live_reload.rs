//! `--live-reload`, without a browser. `tests/external/dev` has Chromium.

use futures_util::StreamExt;
use http_body_util::BodyExt;
use rustix::process::Signal;
use tokio::net::TcpStream;
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::support::*;

const NAVIGATE: (&str, &str) = ("sec-fetch-mode", "navigate");
const HTML: (&str, &str) = ("content-type", "text/html; charset=utf-8");
const PAGE: &str = "<p>a page</p>";

async fn mirror(anteroom: &Anteroom, version: Version, status: &str, body: &str, headers: &[(&str, &str)]) -> Got {
    let headers = [headers, &[("x-status", status), ("x-body", body)]].concat();
    anteroom.send(version, get("/mirror", &headers)).await.unwrap()
}

/// The version in a page's script tag.
async fn open_page(anteroom: &Anteroom) -> String {
    let page = mirror(anteroom, Version::HTTP_11, "200", PAGE, &[NAVIGATE, HTML]).await.text();
    page.split('"').nth(3).unwrap().into()
}

async fn listen(anteroom: &Anteroom, version: &str) -> WebSocketStream<TcpStream> {
    let stream = TcpStream::connect(anteroom.address).await.unwrap();
    client_async(format!("ws://localhost/.anteroom/reload?{version}"), stream).await.unwrap().0
}

async fn until_told(mut socket: WebSocketStream<TcpStream>) {
    assert_eq!(soon("the message", socket.next()).await.unwrap().unwrap(), "reload".into());
}

/// A close is answered with a close, after any message that was due by then.
async fn assert_untold(mut socket: WebSocketStream<TcpStream>) {
    socket.close(None).await.unwrap();
    assert!(soon("the close", socket.next()).await.unwrap().unwrap().is_close());
}

#[tokio::test]
async fn only_a_page_that_a_browser_navigates_to_gets_the_script() {
    let anteroom = Setup::app("--live-reload", "ok").ready().await;
    for version in VERSIONS {
        for (status, body, headers, has_script) in [
            ("200", PAGE, &[NAVIGATE, HTML][..], true),
            ("500", "", &[NAVIGATE, ("content-type", "TEXT/HTML")], true),
            ("200", PAGE, &[("accept", "text/html,*/*"), HTML], true),
            ("200", PAGE, &[NAVIGATE], true),
            ("200", "plain <p>", &[NAVIGATE], false),
            ("200", "", &[NAVIGATE], false),
            ("200", PAGE, &[NAVIGATE, ("x-content-type-options", "nosniff")], false),
            ("200", PAGE, &[HTML], false),
            ("200", PAGE, &[("sec-fetch-mode", "cors"), ("accept", "text/html"), HTML], false),
            ("200", PAGE, &[NAVIGATE, ("content-type", "application/json")], false),
            ("200", PAGE, &[NAVIGATE, HTML, ("content-disposition", "attachment; filename=a.html")], false),
            ("200", PAGE, &[NAVIGATE, HTML, ("content-encoding", "br")], false),
            ("206", PAGE, &[NAVIGATE, HTML], false),
            ("302", PAGE, &[NAVIGATE, HTML], false),
        ] {
            let got = mirror(&anteroom, version, status, body, &[headers, &[("etag", "\"1\"")]].concat()).await;
            let added = got.text().strip_prefix(body).unwrap().to_owned();
            let is_script = added.starts_with(r#"<script src="/.anteroom/reload.js""#) && added.ends_with("></script>");
            assert!(if has_script { is_script } else { added.is_empty() }, "{headers:?}: {got:?}");
            let stated = got.headers.get("content-length").map_or("0", |length| length.to_str().unwrap());
            assert_eq!(stated, got.bytes.len().to_string(), "{headers:?}");
            assert_eq!(got.headers.contains_key("etag"), !has_script, "{headers:?}");
        }
    }
}

#[tokio::test]
async fn only_a_navigation_is_kept_from_compression_and_from_the_cache() {
    let anteroom = Setup::app("--live-reload", "ok").ready().await;
    for (mode, encoding, is_conditional) in [("navigate", "identity", false), ("cors", "gzip, br", true)] {
        let headers = [("sec-fetch-mode", mode), ("accept-encoding", "gzip, br"), ("if-none-match", "\"1\""), HTML];
        let seen = mirror(&anteroom, Version::HTTP_11, "200", PAGE, &headers).await.headers;
        assert_eq!((seen["accept-encoding"] == encoding, seen.contains_key("if-none-match")), (true, is_conditional));
    }
}

#[tokio::test]
async fn without_the_flag_pages_and_paths_are_the_apps() {
    let anteroom = Setup::app("--watch script", "ok app").ready().await;
    assert_eq!(mirror(&anteroom, Version::HTTP_11, "200", PAGE, &[NAVIGATE, HTML]).await.text(), PAGE);
    assert!(anteroom.get("/.anteroom/reload.js").await.said().starts_with("200 app"));
}

#[tokio::test]
async fn a_streamed_page_streams() {
    let anteroom = Setup::app("--live-reload", "ok").ready().await;
    let mut client = anteroom.client(Version::HTTP_11).await;
    let mut page = client.send(get("/slow-page", &[NAVIGATE])).await.unwrap();
    let first = soon("the first piece", page.frame()).await.unwrap().unwrap();
    assert_eq!(first.into_data().unwrap(), "<html><body></bo");
    anteroom.write("release", "");
    assert!(Got::read(page).await.unwrap().text().starts_with("dy></html><script "));
}

#[tokio::test]
async fn a_page_is_told_of_a_new_revision_a_failed_save_and_a_new_anteroom() {
    let mut anteroom = Setup::app("--live-reload --watch script", "ok first").ready().await;
    let first = open_page(&anteroom).await;
    assert_untold(listen(&anteroom, &first).await).await;
    let socket = listen(&anteroom, &first).await;
    anteroom.write("script", "ok second");
    until_told(socket).await;
    assert_eq!(anteroom.serving().await, "second");
    // The save came while this one was still loading.
    until_told(listen(&anteroom, &first).await).await;

    let socket = listen(&anteroom, &open_page(&anteroom).await).await;
    anteroom.write("script", "crash");
    until_told(socket).await;

    anteroom.end(Signal::TERM).await;
    anteroom.write("script", "ok");
    anteroom.start_again().await;
    until_told(listen(&anteroom, &first).await).await;
    assert_eq!(anteroom.get("/.anteroom/reload?nonsense").await.status, 400);
}

#[tokio::test]
async fn a_failed_deploy_and_a_canary_leave_a_page_alone() {
    let anteroom = Setup::releases("--live-reload --dir one").ready().await;
    let socket = listen(&anteroom, &open_page(&anteroom).await).await;
    anteroom.fail("deploy --dir bad", "ExitCode1").await;
    anteroom.succeed("deploy --dir two --no-traffic").await;
    anteroom.succeed("traffic 3=90").await;
    assert_untold(socket).await;
}

#[tokio::test]
async fn open_pages_take_no_slot_keep_no_app_up_and_delay_no_exit() {
    let flags = "--live-reload --concurrency 1 --queue-depth 0 --min-scale 0 --scale-down-delay 50ms --stop-timeout 1h";
    let mut anteroom = Setup::app(flags, "ok").ready().await;
    let (version, mut sockets) = (open_page(&anteroom).await, Vec::new());
    for _ in 0..10 {
        sockets.push(listen(&anteroom, &version).await);
    }
    assert_eq!(anteroom.get("/").await.status, 200);
    until("the app to be stopped", async || anteroom.apps().is_empty()).await;
    let starts = anteroom.ledger("start").len();
    assert_eq!(anteroom.get("/.anteroom/reload.js").await.status, 200);
    assert_untold(sockets.remove(0)).await;
    anteroom.signal(Signal::TERM);
    assert_eq!((anteroom.exit_code().await, anteroom.ledger("start").len()), (Some(0), starts));
    assert!(
        !matches!(sockets[0].next().await, Some(Ok(message)) if message.is_text()),
        "a stop is no reason to reload"
    );
}
