//! Liveness and startup probes.

use rustix::process::Signal;

use crate::support::*;

const LIVENESS: &str =
    "livenessProbe:\n  httpGet: {path: /healthz, port: 8080}\n  periodSeconds: 1\n  failureThreshold: 2\n";

#[tokio::test]
async fn a_stopped_app_is_replaced_and_the_new_process_serves_what_waited() {
    let anteroom = Setup::app("--probe-file probes", "ok first").file("probes", LIVENESS).ready().await;
    let before = anteroom.get("/").await.text();
    anteroom.write("script", "gate second");
    // It is at the app when that stops, and the next goes to a connection that nobody accepts.
    let running = anteroom.begin("/hold");
    until("the request", async || !anteroom.ledger("holding").is_empty()).await;
    kill(before.split_once(' ').unwrap().1, Signal::STOP);
    let unaccepted = anteroom.begin("/hold");
    let message = anteroom.until_condition("ContainerHealthy", "LivenessProbeFailed").await;
    assert!(message.contains("2 time(s) in a row") && message.contains("starting ok first"), "{message}");
    let late = anteroom.send(Version::HTTP_11, post("/post", text("once")));
    anteroom.until_metric("queue_length", 3).await;
    anteroom.write("release", "");
    anteroom.write("open", "");
    for got in [running, unaccepted, late] {
        assert!(got.await.unwrap().said().starts_with("200 second"));
    }
    assert_eq!(anteroom.status().await["restartCount"], 1);
}

#[tokio::test]
async fn the_short_form_waits_for_readiness_and_under_restart_never_ends_the_run() {
    let mut anteroom = Setup::app("--liveness-probe tcp --restart never", "ok").ready().await;
    anteroom.get("/close").await;
    assert_eq!(anteroom.exit_code().await, Some(143));
    assert!(anteroom.log().contains("LivenessProbeFailed"));
}

#[tokio::test]
async fn a_startup_probe_holds_liveness_back_and_has_a_deadline() {
    let probes = "startupProbe: {tcpSocket: {}, periodSeconds: 1, failureThreshold: 3}\n\
                  livenessProbe: {tcpSocket: {}, periodSeconds: 1, failureThreshold: 1}";
    let anteroom = Setup::app("--probe-file probes", "gate").file("probes", probes).start().await;
    anteroom.until_condition("ContainerHealthy", "StartupProbeFailed").await;
    assert!(!anteroom.log().contains("Liveness"));
    anteroom.until_metric("restarts_total", 1).await;
    anteroom.write("open", "");
    anteroom.until_condition("Ready", "True").await;
}
