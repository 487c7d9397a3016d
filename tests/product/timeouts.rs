//! The three timeouts: their flags and variables, and what takes real sockets. `src/tests/timeouts.rs` has the rest.

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn each_flag_and_variable_sets_its_timeout_and_waiting_counts() {
    let flag = |name| Setup::upstream(free_port(), &format!("{name} 1s"));
    let variable = |name| Setup::sidecar(free_port(), "").env(name, "1");
    let cases = [
        (flag("--timeout"), "request"),
        (flag("--response-start-timeout"), "response start"),
        (flag("--idle-timeout"), "idle"),
        (variable("REVISION_TIMEOUT_SECONDS"), "request"),
        (variable("REVISION_RESPONSE_START_TIMEOUT_SECONDS"), "response start"),
        (variable("REVISION_IDLE_TIMEOUT_SECONDS"), "idle"),
    ];
    join_all(cases.map(async |(setup, timeout)| {
        let anteroom = setup.start().await;
        let began = std::time::Instant::now();
        assert_eq!(anteroom.get("/").await.said(), "504 request timeout");
        assert!(began.elapsed().as_secs() >= 1);
        assert_eq!(anteroom.metric("queue_length").await, 0.);
        anteroom.until_logged(&format!("ran into the {timeout} timeout")).await;
    }))
    .await;
}

#[tokio::test]
async fn a_client_that_stops_reading_cannot_outlast_the_timeout() {
    let anteroom = Setup::app("--timeout 1s", "ok").ready().await;
    let _unread = anteroom.raw("GET /kibibytes?9000000 HTTP/1.1\r\nHost: h\r\n\r\n").await;
    let _also_unread = anteroom.client(Version::HTTP_2).await.send(get("/kibibytes?9000000", &[])).await.unwrap();
    anteroom.until_metric(r#"requests_total{outcome="timeout"}"#, 2).await;
    anteroom.until_metric("requests_in_flight", 0).await;
}

#[tokio::test]
async fn before_knative_1_19_the_revision_timeout_ends_with_the_head() {
    let mut app = App::start();
    let setup = Setup::sidecar(app.port, "").env("REVISION_TIMEOUT_SECONDS", "1");
    let anteroom = setup.env("SERVING_REQUEST_METRICS_BACKEND", "").ready().await;
    let (streaming, (mut sender, body)) = (anteroom.begin("/"), channel());
    app.next().await.respond(http::Response::new(body));
    let (unanswered, _seen) = (anteroom.begin("/"), app.next().await);
    assert_eq!(unanswered.await.unwrap().status, 504);
    sender.send_data("late".into()).await.unwrap();
    drop(sender);
    assert_eq!(streaming.await.unwrap().said(), "200 late");
}
