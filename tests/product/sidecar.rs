//! Knative's contract: probe answers, headers, tuning and stats.

use std::time::{Duration, Instant};

use crate::support::*;

fn check(anteroom: &Anteroom) -> tokio::task::JoinHandle<Got> {
    anteroom.send(
        Version::HTTP_11,
        get("/healthz", &[("user-agent", "Knative-Activator-Probe"), ("k-network-probe", "queue")]),
    )
}

fn with_probe(port: u16, probe: &str) -> Setup {
    let is_list = probe.starts_with('[').to_string();
    let setup = Setup::sidecar(port, "").env("ENABLE_MULTI_CONTAINER_PROBES", &is_list);
    setup.env("SERVING_READINESS_PROBE", &probe.replace("PORT", &port.to_string()))
}

#[tokio::test]
async fn probes_get_their_exact_answers_and_everything_else_is_traffic() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    for (agent, probe, hash, expected) in [
        ("kube-probe/1.34", "queue", "", "200 queue"),
        ("Knative-Autoscaling-Probe", "activator", "", "400 unexpected probe header value: activator\n"),
        ("kube-probe/1.34", "", "", "400 unexpected probe header value: \n"),
        ("Knative-Ingress-Probe", "probe", "override", "200 "),
        (
            "Knative-Ingress-Probe",
            "probe",
            "",
            "400 a probe request must contain a non-empty \"K-Network-Hash\" header\n",
        ),
    ] {
        let request = get("/any", &[("user-agent", agent), ("k-network-probe", probe), ("k-network-hash", hash)]);
        let got = anteroom.send(Version::HTTP_2, request).await.unwrap();
        assert_eq!(got.said(), expected);
        assert_eq!(got.headers.get("k-network-hash").map_or("", |hash| hash.to_str().unwrap()), hash);
    }
    for header in [("k-network-probe", "queue"), ("k-kubelet-probe", "queue")] {
        let got = anteroom.send(Version::HTTP_11, get("/", &[header]));
        app.next().await.answer(200, "app");
        assert_eq!(got.await.unwrap().said(), "200 app");
    }
    anteroom.until_metric("requests_total", 2).await;
}

#[tokio::test]
async fn an_aggressive_check_stays_open_until_the_app_listens() {
    let port = free_port();
    let anteroom = Setup::sidecar(port, "").start().await;
    let open = check(&anteroom);
    let before = anteroom.metric("probes_total").await;
    until("more attempts", async || anteroom.metric("probes_total").await > before + 20.).await;
    assert!(!open.is_finished());
    let _app = App::on(port);
    assert_eq!(open.await.unwrap().said(), "200 queue");
}

#[tokio::test]
async fn each_check_is_a_fresh_attempt_and_a_failing_probe_stops_no_traffic() {
    let mut app = App::start();
    let started = Instant::now();
    let probe = r#"{"httpGet":{"path":"/ready","port":PORT},"initialDelaySeconds":2,"periodSeconds":9,"timeoutSeconds":60,"failureThreshold":3}"#;
    let anteroom = with_probe(app.port, probe).start().await;
    app.next().await.answer(200, "");
    assert!(started.elapsed() >= Duration::from_secs(2));
    anteroom.until_condition("Ready", "True").await;
    for (status, expected) in [(200, "200 queue"), (500, "503 ProbeFailed: the HTTP probe answered 500\n")] {
        let got = check(&anteroom);
        app.next().await.answer(status, "secret");
        assert_eq!(got.await.unwrap().said(), expected);
    }
    let _traffic = anteroom.begin("/traffic");
    assert_eq!(app.next().await.path(), "/traffic");

    app.kill().await;
    assert!(check(&anteroom).await.unwrap().said().starts_with("503 Unreachable: "));
}

#[tokio::test]
async fn every_containers_probe_must_pass() {
    let (app, helper) = (App::start(), free_port());
    let probe = |port: &str| format!(r#"{{"tcpSocket":{{"port":{port}}},"periodSeconds":1}}"#);
    let anteroom =
        with_probe(app.port, &format!("[null,{},{}]", probe("PORT"), probe(&helper.to_string()))).start().await;
    assert!(check(&anteroom).await.unwrap().text().contains(&format!("port {helper}")));
    let _helper = App::on(helper);
    until("both to pass", async || check(&anteroom).await.unwrap().status == 200).await;
}

#[tokio::test]
async fn odd_probes_mean_what_they_do_in_knative() {
    for (probe, expected) in [
        ("", "200 queue"),
        ("[]", "200 queue"),
        ("[null]", "200 queue"),
        (r#"{"periodSeconds":1}"#, "503 Deploying: no probe found\n"),
    ] {
        let anteroom = with_probe(free_port(), probe).start().await;
        assert_eq!(check(&anteroom).await.unwrap().said(), expected, "{probe}");
    }
}

#[tokio::test]
async fn auto_detection_tries_h2c_first_and_keeps_the_headers() {
    let mut app = RawApp::start();
    let probe = r#"{"httpGet":{"port":PORT,"httpHeaders":[{"name":"X-A","value":"1"}]}}"#;
    let anteroom = with_probe(app.port, probe).env("ENABLE_HTTP2_AUTO_DETECTION", "true").start().await;
    assert!(app.next().await.head().await.starts_with("PRI * HTTP/2.0"));
    let mut second = app.next().await;
    assert!(second.head().await.contains("X-A: 1"));
    second.write("HTTP/1.1 204 No Content\r\n\r\n").await;
    anteroom.until_condition("Ready", "True").await;
}

#[tokio::test]
async fn the_original_host_is_restored() {
    let mut app = App::start();
    let anteroom = Setup::sidecar(app.port, "").ready().await;
    for version in VERSIONS {
        let _got =
            anteroom.send(version, get("/", &[("k-original-host", "shop.test"), ("knative-serving-namespace", "n")]));
        let seen = app.next().await;
        assert_eq!(seen.header("host").or(seen.request.uri().host()), Some("shop.test"));
        assert_eq!((seen.header("k-original-host"), seen.header("knative-serving-namespace")), (None, None));
    }
}

#[tokio::test]
async fn flags_win_over_annotations_and_those_over_variables() {
    let annotation = "anteroom/hold-limit=\"2\"\nanteroom/listen=\"1\"\n";
    for (flags, annotations, variable, limit) in
        [("--hold-limit 1", annotation, "3", 1), ("", annotation, "3", 2), ("", "", "3", 3), ("", "", "", 11)]
    {
        let setup = Setup::sidecar(free_port(), &format!("--hold-timeout 1h {flags}")).file("annotations", annotations);
        let anteroom = setup.env("ANTEROOM_HOLD_LIMIT", variable).env("CONTAINER_CONCURRENCY", "1").start().await;
        let _held: Vec<_> = (0..limit).map(|_| anteroom.begin("/")).collect();
        anteroom.until_metric("queue_length", limit).await;
        assert_eq!(anteroom.get("/").await.status, 503);
        anteroom.until_logged("Starting queue-proxy").await;
        assert_eq!(anteroom.log().contains("the annotation anteroom/listen is ignored"), !annotations.is_empty());
    }
}

#[tokio::test]
async fn an_outage_that_outlasts_the_hold_gives_503_until_the_app_is_back() {
    let app = App::start();
    let anteroom = Setup::sidecar(app.port, "--hold-timeout 300ms").ready().await;
    let port = app.kill().await;
    assert_eq!(anteroom.get("/").await.said(), "503 the app did not become ready in time: Unreachable\n");
    let mut app = App::on(port);
    anteroom.until_condition("Ready", "True").await;
    let got = anteroom.begin("/");
    app.next().await.answer(200, "");
    assert_eq!(got.await.unwrap().status, 200);
}

#[tokio::test]
async fn stats_count_requests_that_wait_for_readiness() {
    let anteroom = Setup::sidecar(free_port(), "--hold-timeout 1h").start().await;
    let _held = [anteroom.begin("/"), anteroom.send(Version::HTTP_11, get("/", &[("k-proxy-request", "activator")]))];
    let expected = [&b"\x0a\x09hello-pod\x11"[..], &2f64.to_le_bytes(), b"\x19", &1f64.to_le_bytes(), b"\x31"].concat();
    let mut scraper = Client::connect(anteroom.port(9090), Version::HTTP_11).await;
    until("a whole window", async || {
        let got = scraper.fetch(get("/metrics", &[])).await;
        assert_eq!(got.headers["content-type"], "application/protobuf");
        got.bytes.starts_with(&expected)
    })
    .await;
    assert_eq!(scraper.fetch(get("/", &[])).await.status, 404);
}

#[tokio::test]
async fn a_taken_admin_port_only_warns() {
    let app = App::start();
    let taken = App::start();
    let anteroom = Setup::sidecar(app.port, &format!("--admin {}", taken.port)).spawn();
    anteroom.until_logged("Starting queue-proxy").await;
    assert!(anteroom.log().contains("there is no admin port"));
    assert_eq!(check(&anteroom).await.unwrap().said(), "200 queue");
}

#[tokio::test]
async fn it_says_why_the_app_is_not_ready_in_its_log_its_status_and_to_the_controller() {
    let port = free_port();
    let probe = format!(r#"{{"httpGet":{{"port":{port},"path":"/ready"}},"periodSeconds":1,"timeoutSeconds":1}}"#);
    let anteroom = Setup::sidecar(port, "").env("SERVING_READINESS_PROBE", &probe).start().await;
    let ask = async || {
        let got =
            Client::connect(anteroom.port(8022), Version::HTTP_11).await.fetch(get("/anteroom/unready", &[])).await;
        serde_json::from_slice::<serde_json::Value>(&got.bytes).unwrap()
    };
    // Other tests listen on this machine too, so only the start of the hint is certain.
    let (_elsewhere, closed) =
        (App::start(), format!("nothing is listening on port {port} (connection refused); something listens on "));
    anteroom.until_logged(&format!("the app is not ready: {closed}")).await;
    assert!(anteroom.until_condition("Ready", "Deploying").await.starts_with(&closed));
    assert_eq!(ask().await["reason"], "PortClosed");

    let mut app = App::on(port);
    let status = std::sync::Arc::new(std::sync::atomic::AtomicU16::new(404));
    let answer = std::sync::Arc::clone(&status);
    tokio::spawn(async move {
        let mut unanswered = Vec::new();
        loop {
            let seen = app.next().await;
            match answer.load(std::sync::atomic::Ordering::SeqCst) {
                0 => unanswered.push(seen),
                status => seen.answer(status, "hunter2"),
            }
        }
    });
    for (answer, reason, words) in
        [(404, "ProbeFailed", "the HTTP probe answered 404"), (0, "ProbeTimeout", "the port is open, but")]
    {
        status.store(answer, std::sync::atomic::Ordering::SeqCst);
        anteroom.until_logged(&format!("the app is not ready: {words}")).await;
        let cause = ask().await;
        assert!(cause["reason"] == reason && cause["message"].as_str().unwrap().starts_with(words), "{cause}");
    }
    status.store(200, std::sync::atomic::Ordering::SeqCst);
    until("no cause", async || ask().await.is_null()).await;
    assert!(
        anteroom.log().matches("answered 404").count() == 1 && !anteroom.log().contains("hunter2"),
        "{}",
        anteroom.log()
    );
}
