//! Scaling to zero and out, and requests that bypass the limit.

use std::collections::HashSet;

use futures_util::{SinkExt, StreamExt, future::join_all};
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

async fn until_processes(anteroom: &Anteroom, count: usize) {
    until(&format!("{count} processes"), async || anteroom.apps().len() == count).await;
}

#[tokio::test]
async fn at_zero_the_app_stays_ready_and_the_next_request_starts_it() {
    let port = free_port();
    for (flags, script) in
        [(String::new(), "ok".into()), (format!("--port {port}"), "ok".into()), (String::new(), format!("port {port}"))]
    {
        let anteroom = Setup::app(&format!("--min-scale 0 --scale-down-delay 50ms {flags}"), &script).ready().await;
        let before = anteroom.status().await["conditions"].clone();
        for _ in 0..3 {
            until_processes(&anteroom, 0).await;
            assert_eq!(anteroom.send(Version::HTTP_11, post("/post", text("x"))).await.unwrap().status, 200);
        }
        until_processes(&anteroom, 0).await;
        until("the status to say so", async || anteroom.succeed("status").await.contains("ScaledToZero")).await;
        let status = anteroom.status().await;
        assert_eq!(status["revisions"][0]["scaledToZero"], true);
        assert_eq!((&status["conditions"], status["restartCount"].as_u64()), (&before, Some(0)));
        assert_eq!((anteroom.ledger("start").len(), anteroom.metric("exits_total").await), (4, 0.));
    }
}

#[tokio::test]
async fn at_zero_a_deploy_still_has_to_prove_itself_and_a_failed_wake_is_reported() {
    let anteroom = Setup::app("--min-scale 0 --scale-down-delay 0 --keep-warm 0", "ok").ready().await;
    until_processes(&anteroom, 0).await;
    anteroom.write("script", "crash");
    assert_eq!(anteroom.command("deploy").await.unwrap().0, 1);
    assert!(anteroom.get("/").await.said().starts_with("503 the app has failed: ExitCode1"));
    anteroom.until_metric("restarts_total", 2).await;
    assert_eq!(anteroom.condition("Ready").await["reason"], "ExitCode1");
    anteroom.write("script", "ok");
    anteroom.succeed("deploy").await;
    until_processes(&anteroom, 0).await;
}

#[tokio::test]
async fn waiting_requests_add_replicas_and_spare_ones_go_without_cutting_anything() {
    let flags = "--concurrency 1 --min-scale 0 --max-scale 3 --scale-down-delay 50ms --stop-timeout 1ms";
    let anteroom = Setup::app(flags, "ok").ready().await;
    let stream = tokio::net::TcpStream::connect(anteroom.address).await.unwrap();
    let (mut socket, _) = tokio_tungstenite::client_async("ws://localhost/ws", stream).await.unwrap();
    let held = [(); 9].map(|()| anteroom.begin("/hold"));
    until("two replicas to be busy", async || anteroom.ledger("holding").len() == 2).await;
    anteroom.until_metric("queue_length", 7).await;
    assert_eq!((anteroom.apps().len(), &anteroom.condition("ContainerHealthy").await["status"]), (3, &"True".into()));
    anteroom.write("release", "");
    let answers: HashSet<_> = join_all(held).await.into_iter().map(|got| got.unwrap().said()).collect();
    assert!(answers.len() == 2 && answers.iter().all(|answer| answer.starts_with("200")), "{answers:?}");

    until_processes(&anteroom, 1).await;
    socket.send(Message::text("still here")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("still here"));
    drop(socket);
    until_processes(&anteroom, 0).await;
}

#[tokio::test]
async fn an_app_that_cannot_run_twice_is_refused() {
    for (setup, words) in [
        (Setup::app("--max-scale 2 --port 3000", "ok"), "--max-scale above 1 cannot go with --port"),
        (Setup::app("--max-scale 2 --min-scale 3", "ok"), "--max-scale 2 is below --min-scale 3"),
        (
            Setup::app("--max-scale 2", &format!("port {}", free_port())),
            "--max-scale above 1 needs an app that listens on $PORT",
        ),
    ] {
        let mut anteroom = setup.spawn();
        assert!(matches!(anteroom.exit_code().await, Some(1 | 2)) && anteroom.log().contains(words), "{words}");
    }
}

#[tokio::test]
async fn a_bypass_path_is_answered_while_the_queue_is_full() {
    let anteroom = Setup::app("--concurrency 1 --queue-depth 1 --bypass /healthz", "ok").ready().await;
    let held = [(); 2].map(|()| anteroom.begin("/hold"));
    anteroom.until_metric("queue_length", 1).await;
    for (path, status) in [("/healthz", 200), ("/healthz?full", 200), ("/healthz/../hold", 503), ("/", 503)] {
        assert_eq!(anteroom.get(path).await.status, status, "{path}");
    }
    anteroom.write("release", "");
    assert!(join_all(held).await.into_iter().all(|got| got.unwrap().status == 200));
}

#[tokio::test]
async fn an_app_that_wakes_on_another_port_is_found_there() {
    let anteroom = Setup::app("--min-scale 0 --scale-down-delay 200ms", "ok").ready().await;
    for port in [free_port(), free_port()] {
        until_processes(&anteroom, 0).await;
        anteroom.write("script", &format!("port {port}"));
        assert!(anteroom.get("/").await.said().starts_with(&format!("200 {port}")));
    }
}

#[tokio::test]
async fn an_early_exit_gives_the_traffic_back_to_a_revision_that_was_at_zero() {
    let anteroom = Setup::app("--min-scale 0 --scale-down-delay 1s --keep-warm 1m", "ok first").ready().await;
    until_processes(&anteroom, 0).await;
    anteroom.succeed("deploy --env SCRIPT=ok").await;
    assert_eq!(anteroom.send(Version::HTTP_11, post("/exit?3", text(""))).await.unwrap().status, 502);
    anteroom.until_logged("revision 00001 has the traffic back from revision 00002").await;
    assert!(anteroom.get("/").await.said().starts_with("200 first"));
}

#[tokio::test]
async fn a_revision_at_zero_that_no_longer_starts_does_not_take_the_traffic_back() {
    let script = r#"[ -e gone ] && [ -z "$IS_NEW" ] && exit 9; exec "$APP""#;
    let flags = "--min-scale 0 --scale-down-delay 1s --keep-warm 1m";
    let anteroom = Setup::shell(flags, script).file("script", "ok").ready().await;
    until_processes(&anteroom, 0).await;
    anteroom.write("gone", "");
    anteroom.succeed("deploy --env IS_NEW=1").await;
    assert_eq!(anteroom.send(Version::HTTP_11, post("/exit?3", text(""))).await.unwrap().status, 502);
    anteroom.until_logged("revision 00001 failed").await;
    assert_eq!(anteroom.get("/").await.status, 200);
}

#[tokio::test]
async fn a_monitor_on_a_bypass_path_neither_keeps_the_app_up_nor_wakes_it() {
    let anteroom = Setup::app("--min-scale 0 --scale-down-delay 300ms --bypass /healthz", "ok app").ready().await;
    let monitor = async || {
        let got = anteroom.get("/healthz").await;
        assert_eq!(got.status, 200);
        got.text() == "the app is scaled to zero\n"
    };
    until("the app to be stopped", async || monitor().await && anteroom.apps().is_empty()).await;
    let posted = anteroom.send(Version::HTTP_11, post("/healthz", text("body"))).await.unwrap();
    assert_eq!(posted.said(), "503 the app is scaled to zero, and a --bypass path does not wake it\n");
    assert!(monitor().await && anteroom.revision(1).await["scaledToZero"] == true);

    let held = anteroom.begin("/hold");
    until("the request", async || !anteroom.ledger("holding").is_empty()).await;
    assert!(anteroom.get("/healthz").await.said().starts_with("200 app"));
    anteroom.write("release", "");
    assert_eq!((held.await.unwrap().status, anteroom.ledger("start").len()), (200, 2));
}
