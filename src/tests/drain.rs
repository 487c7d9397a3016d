//! The drain and the preStop hook, behind Knative's probe answers.

use std::time::Duration;

use http::Version;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::harness::*;

/// What a sidecar does at SIGTERM. The task ends when the sidecar would close its port.
fn terminate(anteroom: &Anteroom) -> JoinHandle<()> {
    let Anteroom { server, drain, .. } = *anteroom;
    drain.signal();
    server.begin_draining();
    tokio::spawn(drain.serve_until_quiet(|| server.discourage_reuse()))
}

async fn health_check(anteroom: &Anteroom) -> String {
    let mut request = get();
    request.headers_mut().insert("user-agent", "kube-probe/1".parse().unwrap());
    request.headers_mut().insert("k-network-probe", "queue".parse().unwrap());
    let response = anteroom.begin(Version::HTTP_11, request).await;
    said(instantly(response).await.unwrap()).await
}

#[tokio::test(start_paused = true)]
async fn a_client_that_keeps_calling_on_one_connection_cannot_keep_the_pod() {
    let mut app = App::start();
    let anteroom = Setup::default().start(app.address);
    let mut plain = anteroom.client(Version::HTTP_11).await;
    let mut multiplexed = anteroom.client(Version::HTTP_2).await;
    app.serve(&mut multiplexed).await;
    let quiet = terminate(&anteroom);
    // The cluster gets ten seconds to stop routing to the pod. The last of these calls comes half a second later.
    for _ in 0..7 {
        assert!(!app.serve(&mut plain).await.headers().contains_key("connection"));
        assert!(!multiplexed.is_closed());
        sleep(Duration::from_millis(1500)).await;
    }
    assert_eq!(app.serve(&mut plain).await.headers()["connection"], "close");
    assert!(multiplexed.is_closed());

    let fresh = app.serve(&mut anteroom.client(Version::HTTP_11).await).await;
    assert!(!fresh.headers().contains_key("connection"), "a new connection is served as usual");
    let last_request = Instant::now();
    eventually(quiet).await.unwrap();
    assert_eq!(last_request.elapsed(), QUIET_PERIOD);
    anteroom.server.close();
    eventually(anteroom.disconnected()).await;
}

#[tokio::test(start_paused = true)]
async fn health_checks_fail_from_the_signal_on_and_do_not_restart_the_quiet_period() {
    let anteroom = Setup::default().start(RawApp::start().address);
    assert_eq!(health_check(&anteroom).await, "200 queue");
    let began = Instant::now();
    let quiet = terminate(&anteroom);
    for _ in 0..2 {
        assert_eq!(health_check(&anteroom).await, "503 shutting down\n");
        sleep(seconds(1)).await;
    }
    eventually(quiet).await.unwrap();
    assert_eq!(began.elapsed(), QUIET_PERIOD);
}

#[tokio::test(start_paused = true)]
async fn a_hung_request_holds_the_hook_only_after_a_signal_and_until_the_drain_timeout() {
    let mut app = App::start();
    let anteroom = Setup::default().start(app.address);
    let _hung = anteroom.begin(Version::HTTP_11, get()).await;
    let _seen = app.next().await;

    let began = Instant::now();
    eventually(anteroom.drain.hook()).await;
    assert_eq!(began.elapsed(), seconds(1));
    assert_eq!(health_check(&anteroom).await, "200 queue");

    let began = Instant::now();
    terminate(&anteroom);
    eventually(anteroom.drain.hook()).await;
    assert_eq!(began.elapsed(), QUIET_PERIOD + DRAIN_TIMEOUT);
}
