//! The prober, against an app that answers each probe as the test says.

use std::time::{Duration, Instant};

use http::{HeaderMap, Response};

use crate::support::*;

fn redirect(location: &str) -> Response<Body> {
    Response::builder().status(302).header("location", location).body(text("")).unwrap()
}

#[tokio::test]
async fn an_http_probe_sends_its_headers_and_passes_from_200_to_399() {
    let mut app = App::start();
    let probe = "  readinessProbe:\r\n    httpGet:\r\n      path: healthz?a=1\r\n      port: http\r\n      httpHeaders:\r\n      \
                 - {name: Host, value: app.test}\r\n      - {name: User-Agent, value: mine}\r\n";
    let anteroom = Setup::upstream(app.port, "--probe-file probe.yaml").file("probe.yaml", probe).start().await;
    let seen = app.next().await;
    assert_eq!(
        (seen.request.uri().to_string().as_str(), seen.header("host"), seen.header("user-agent")),
        ("/healthz?a=1", Some("app.test"), Some("mine"))
    );
    seen.answer(400, "secret");
    let seen = app.next().await;
    assert_eq!(anteroom.until_condition("Ready", "Deploying").await, "the HTTP probe answered 400");
    seen.answer(399, "");
    anteroom.until_condition("Ready", "True").await;
}

#[tokio::test]
async fn redirects_are_followed_on_the_same_host_only() {
    let (mut app, other) = (App::start(), App::at([127, 0, 0, 2].into(), free_port()));
    let anteroom = Setup::upstream(app.port, "--probe http:/a/b").start().await;
    for (path, location) in [
        ("/a/b", "c".into()),
        ("/a/c", format!("http://127.0.0.1:{}/d", app.port)),
        ("/d", format!("http://127.0.0.2:{}/", other.port)),
    ] {
        let seen = app.next().await;
        assert_eq!(seen.path(), path);
        assert_eq!(anteroom.condition("Ready").await["status"], "Unknown");
        seen.respond(redirect(&location));
    }
    anteroom.until_condition("Ready", "True").await;
    assert!(other.is_untouched());
}

#[tokio::test]
async fn a_slow_health_endpoint_passes_with_one_attempt_in_flight() {
    let mut app = App::start();
    let probe = format!(r#"{{"httpGet":{{"path":"/healthz","port":{}}}}}"#, app.port);
    let anteroom = Setup::sidecar(app.port, "").env("SERVING_READINESS_PROBE", &probe).start().await;
    let seen = app.next().await;
    // The slowness under test.
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(app.is_untouched());
    seen.answer(200, "");
    anteroom.until_condition("Ready", "True").await;
}

#[tokio::test]
async fn a_body_that_is_cut_or_late_fails_the_probe_and_a_long_one_does_not() {
    let mut app = RawApp::start();
    let probe = "{httpGet: {path: /}, timeoutSeconds: 1}";
    let anteroom = Setup::upstream(app.port, "--probe-file probe").file("probe", probe).start().await;
    let says = async |words: &str| {
        until(words, async || anteroom.until_condition("Ready", "Deploying").await.contains(words)).await;
    };
    let mut answer = async |bytes: usize| {
        let mut connection = app.next().await;
        connection.head().await;
        connection.write(&format!("HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n{}", "x".repeat(bytes))).await;
        connection
    };
    drop(answer(5).await);
    says("answer was cut").await;
    let _late = answer(5).await;
    says("no answer within 1s").await;
    let _long = answer(10 * 1024).await;
    anteroom.until_condition("Ready", "True").await;
}

#[tokio::test]
async fn a_redirect_to_https_is_named_with_its_fix() {
    let mut app = App::start();
    for port in [app.port, free_port()] {
        let anteroom = Setup::upstream(app.port, "--probe http:/healthz").start().await;
        let location = format!("https://127.0.0.1:{port}/healthz");
        app.next().await.respond(Response::builder().status(301).header("location", location).body(text("")).unwrap());
        let _next_attempt = app.next().await;
        let message = anteroom.until_condition("Ready", "Deploying").await;
        assert!(message.contains("301 to https") && message.contains("X-Forwarded-Proto: https"), "{message}");
    }
}

#[tokio::test]
async fn a_probes_own_port_is_used_when_the_app_listens_there_and_never_when_a_stranger_does() {
    let probe = |port: u16| format!("httpGet: {{path: /, port: {port}}}");
    let (management, stranger) = (free_port(), App::start());
    let script = format!(
        r#"mkdir side; (cd side; SCRIPT='upgrade {management}' exec "$APP") & until [ -e go ]; do sleep 0.01; done; exec "$APP""#
    );
    let anteroom = Setup::shell("--probe-file probe", &script).file("probe", &probe(management)).start().await;
    until("the side port", async || tokio::net::TcpStream::connect(("127.0.0.1", management)).await.is_ok()).await;
    anteroom.write("go", "");
    until("its answer", async || anteroom.until_condition("Ready", "Deploying").await.contains("answered 426")).await;
    assert!(!anteroom.log().contains("is ready"));

    let anteroom = Setup::app("--probe-file probe", "ok").file("probe", &probe(stranger.port)).ready().await;
    let port = anteroom.get("/variable?PORT").await.text();
    anteroom.until_logged(&format!("the probe's port {}, so the probe goes to port {port}", stranger.port)).await;
    assert!(stranger.is_untouched());
}

/// An app that answers 200 on `$PORT`, and opens the probe's port only once it can remove the file `go`.
fn with_late_management_port(verb: &str) -> Setup {
    let port = free_port();
    let script = format!(
        r#"mkdir -p side; (until rm go 2>/dev/null; do sleep 0.01; done; cd side; SCRIPT='{verb} {port}' exec "$APP") & exec "$APP""#
    );
    let probe =
        format!("{{httpGet: {{path: /, port: {port}}}, periodSeconds: 3600, timeoutSeconds: 30, failureThreshold: 9}}");
    Setup::shell("--probe-file probe", &script).file("probe", &probe)
}

#[tokio::test]
async fn a_pass_on_the_serving_port_is_withdrawn_without_period_or_threshold_when_the_probes_port_opens() {
    let anteroom = with_late_management_port("upgrade").ready().await;
    anteroom.write("go", "");
    assert!(anteroom.until_condition("Ready", "ProbeFailed").await.contains("answered 426"));
}

#[tokio::test]
async fn once_the_probes_port_was_seen_a_deploy_makes_room_and_later_processes_wait_for_it() {
    let anteroom = with_late_management_port("port").ready().await;
    anteroom.write("go", "");
    anteroom.until_logged("so the probe goes there").await;
    let waiting = "has not opened the probe's port";

    let deploying = anteroom.command("deploy");
    until("the wait", async || anteroom.condition("Ready").await["message"].to_string().contains(waiting)).await;
    anteroom.write("go", "");
    let (code, printed) = deploying.await.unwrap();
    assert!(code == 0 && printed.contains("cannot be kept"), "{printed}");

    anteroom.get("/exit?1").await;
    // The condition keeps the exit as its news, so only the log says what the new process lacks.
    anteroom.until_logged(waiting).await;
    assert_ne!(anteroom.condition("Ready").await["status"], "True");
    anteroom.write("go", "");
    anteroom.until_condition("Ready", "True").await;
}

#[tokio::test]
async fn a_rollback_to_a_revision_from_before_the_probes_port_does_not_wait_for_it() {
    let port = free_port();
    let script = format!(r#"[ -d side ] && (cd side; SCRIPT='port {port}' exec "$APP") & exec "$APP""#);
    let probe = format!("httpGet: {{path: /, port: {port}}}");
    let anteroom = Setup::shell("--probe-file probe --keep-warm 0", &script).file("probe", &probe).ready().await;
    let side = anteroom.folder.path().join("side");
    std::fs::create_dir(&side).unwrap();
    assert!(!anteroom.succeed("deploy").await.contains("cannot be kept"));
    until("a probe of the side port", async || anteroom.read("side/ledger").contains("unprobed")).await;
    // The side app still writes its ledger there.
    std::fs::rename(&side, side.with_file_name("moved")).unwrap();
    anteroom.succeed("rollback").await;
}

#[tokio::test]
async fn only_serving_passes_a_grpc_probe() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "--probe grpc:shop").start().await;
    for (message, code, expected) in [(2, 0, "NOT_SERVING"), (1, 5, "gRPC status 5"), (1, 0, "")] {
        let mut seen = app.next().await;
        assert_eq!(
            (seen.path().to_owned(), seen.body().await.unwrap()),
            ("/grpc.health.v1.Health/Check".into(), "\0\0\0\0\x06\n\x04shop".into())
        );
        let (mut response, body) = channel();
        seen.respond(Response::new(body));
        response.send_data(vec![0, 0, 0, 0, 2, 8, message].into()).await.unwrap();
        response.send_trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())])).await.unwrap();
        until(expected, async || match anteroom.condition("Ready").await["message"].as_str() {
            Some(message) => !expected.is_empty() && message.ends_with(expected),
            None => expected.is_empty(),
        })
        .await;
    }
}

#[tokio::test]
async fn standard_mode_honours_delay_period_timeout_and_both_thresholds() {
    let mut app = App::start();
    let probe = "{httpGet: {path: /healthz}, initialDelaySeconds: 1, periodSeconds: 1, timeoutSeconds: 2, successThreshold: 2, failureThreshold: 2}";
    let mut earliest = Instant::now() + Duration::from_secs(1);
    let anteroom = Setup::upstream(app.port, "--probe-file probe").file("probe", probe).start().await;
    for (before, answer) in [("Unknown", Some(200)), ("Unknown", Some(200)), ("True", Some(500)), ("True", None)] {
        let seen = app.next().await;
        assert!(Instant::now() >= earliest);
        assert_eq!(anteroom.condition("Ready").await["status"], before);
        earliest = Instant::now() + Duration::from_secs(1);
        match answer {
            Some(status) => seen.answer(status, ""),
            None => seen.cancelled().await,
        }
    }
    assert!(anteroom.until_condition("Ready", "ProbeFailed").await.contains("no answer within 2s"));
    assert_eq!(anteroom.condition("ContainerHealthy").await["status"], "True");
    let _held = anteroom.begin("/");
    anteroom.until_metric("queue_length", 1).await;
}

#[tokio::test]
async fn an_open_port_that_accepts_nothing_passes_tcp_but_not_accept() {
    let port = free_port();
    let _backlog_only = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    let accept = Setup::upstream(port, "--hold-timeout 300ms").start().await;
    let _tcp = Setup::upstream(port, "--probe tcp").ready().await;
    assert_eq!(accept.get("/").await.status, 503);
}

#[tokio::test]
async fn an_app_that_listens_and_dies_never_becomes_ready() {
    for flags in ["", "--probe tcp --settle 30s"] {
        let anteroom = Setup::app(flags, "doomed").start().await;
        until("three deaths", async || anteroom.metric("exits_total").await >= 3.).await;
        anteroom.until_condition("ContainerHealthy", "ExitCode3").await;
        assert!(!anteroom.log().contains("is ready"), "{flags}");
    }
}

#[tokio::test]
async fn a_probe_that_is_rejected_slows_down_and_says_so_once_and_a_header_mends_it() {
    let anteroom = Setup::app("--probe http:/shop", "ok").start().await;
    anteroom.until_logged("the HTTP probe answered 400, and is slowed down").await;
    let attempts = anteroom.ledger("rejected").len();
    // The pauses double from 10 ms, and the line comes after half a second. A slow machine makes fewer attempts.
    assert!(attempts <= 9, "{attempts}");
    until("a further attempt", async || anteroom.ledger("rejected").len() > attempts).await;
    assert_eq!(anteroom.log().matches("--probe-header 'Host: NAME'").count(), 1);

    let setup = Setup::run("--probe http:/shop --liveness-probe http:/shop --probe-header");
    let anteroom = setup.args(&[" host :shop.example ", "--", &test_app()]).ready().await;
    let probes = anteroom.metric("probe").await;
    until("two more periods", async || anteroom.metric("probe").await >= probes + 2.0).await;
    assert_eq!(anteroom.ledger("rejected").len(), 0);
}
