//! The limits on an HTTP/1 head.

use std::time::Duration;

use http::Version;
use tokio::time::Instant;

use super::harness::*;
use crate::server::DEFAULT_HEAD_TIMEOUT;

#[tokio::test(start_paused = true)]
async fn a_head_that_is_too_large_or_too_slow_is_refused_but_idling_is_not() {
    let mut app = App::start();
    let anteroom = Setup::default().start(app.address);
    let mut idle = anteroom.client(Version::HTTP_11).await;
    app.serve(&mut idle).await;
    for (headers, status, delay) in [
        (format!("X: {}\r\n\r\n", "x".repeat(300_000)), "431", Duration::ZERO),
        ("X: x\r\n".repeat(600) + "\r\n", "431", Duration::ZERO),
        ("X: half".into(), "408", DEFAULT_HEAD_TIMEOUT),
        (format!("X: {}", "x".repeat(20_000)), "408", DEFAULT_HEAD_TIMEOUT),
    ] {
        let began = Instant::now();
        let answer = anteroom.raw(&format!("GET / HTTP/1.1\r\nHost: h\r\n{headers}")).await.rest().await;
        assert!(answer[9..].starts_with(status) && answer.contains("the request head"), "{answer}");
        assert_eq!(began.elapsed(), delay);
    }
    assert_eq!(app.serve(&mut idle).await.status(), 200);
}
