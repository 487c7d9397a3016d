//! The admin port, and who may see and do what.

use crate::support::*;

#[tokio::test]
async fn only_a_local_caller_of_the_admin_port_sees_output_or_gives_commands() {
    let anteroom = Setup::app("", "crash").start().await;
    anteroom.until_condition("ContainerHealthy", "ExitCode1").await;
    let local = [127, 0, 0, 1];
    for (source, header, is_local) in [
        (local, ("host", "localhost:1"), true),
        (local, ("host", "rebound.test"), false),
        (local, ("x-forwarded-for", "127.0.0.1"), false),
        (local, ("forwarded", "for=x"), false),
        ([127, 0, 0, 6], ("host", "localhost"), false),
    ] {
        let ask = async |address, request| {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.bind((source, 0).into()).unwrap();
            Client::over(socket.connect(address).await.unwrap(), Version::HTTP_11).await.unwrap().fetch(request).await
        };
        for (address, accept) in [(anteroom.admin, "*/*"), (anteroom.address, "*/*"), (anteroom.address, "text/html")] {
            let text = ask(address, get("/status", &[header, ("accept", accept)])).await.text();
            let sees_output = is_local && address == anteroom.admin;
            assert!(text.contains("ExitCode1") && text.contains("SyntaxError") == sees_output, "{header:?}: {text}");
        }
        let mut rollback = get("/rollback", &[header]);
        *rollback.method_mut() = http::Method::POST;
        assert_eq!(ask(anteroom.admin, rollback).await.status, if is_local { 409 } else { 403 });
    }
    let mut from_a_page = post("/deploy", text(""));
    from_a_page.headers_mut().insert("origin", "http://localhost".parse().unwrap());
    assert_eq!(anteroom.ask_admin(from_a_page).await.status, 403);
    assert_eq!(anteroom.ask_admin(get("/deploy", &[])).await.status, 405);
    let check = get("/", &[("user-agent", "kube-probe/1"), ("k-network-probe", "queue")]);
    for never in [anteroom.ask_admin(get("/metrics", &[])).await, anteroom.send(Version::HTTP_11, check).await.unwrap()]
    {
        assert!(!never.text().contains("SyntaxError"));
    }
}

#[tokio::test]
async fn the_serving_port_carries_output_only_on_request() {
    for (flags, is_shown) in [("", false), ("--show-output", true)] {
        let anteroom = Setup::app(flags, "crash").start().await;
        anteroom.until_condition("ContainerHealthy", "ExitCode1").await;
        for header in [("accept", "*/*"), ("accept", "text/html"), ("anteroom-poll", "1"), ("via", "1.1 nginx")] {
            for version in VERSIONS {
                let text = anteroom.send(version, get("/", &[header])).await.unwrap().text();
                assert!(text.contains("ExitCode1") && text.contains("SyntaxError") == is_shown, "{header:?}: {text}");
            }
        }
    }
}

#[tokio::test]
async fn a_visitor_is_told_nothing_of_the_command_and_the_log_none_of_its_secrets() {
    for (command, name) in [
        (&["DATABASE_URL=hunter2", "app"][..], "DATABASE_URL=…"),
        (&["server --password hunter2"], "server …"),
        (&["./internal-name"], "./internal-name"),
    ] {
        let anteroom = Setup::run("--show-output --").args(command).start().await;
        let named = format!("cannot start {name}: ");
        assert!(anteroom.until_condition("Ready", "RevisionFailed").await.starts_with(&named));
        anteroom.until_logged(&named).await;
        assert!(!anteroom.log().contains("hunter2"));
        let mut public = vec![anteroom.ask_admin(get("/status", &[("via", "1.1 nginx")])).await];
        let check = [("user-agent", "kube-probe/1"), ("k-network-probe", "queue")];
        for headers in [&[][..], &[("accept", "text/html")], &[("anteroom-poll", "1")], &check] {
            public.push(anteroom.send(Version::HTTP_11, get("/", headers)).await.unwrap());
        }
        for text in public.iter().map(Got::text) {
            assert!(text.contains("cannot start the app: ") && !text.contains(&name[..7]), "{text}");
        }
    }
}

#[tokio::test]
async fn no_log_holds_the_credentials_of_a_url() {
    let mut mistaken = Setup::run("--upstream https://me:hunter2@h:1").spawn();
    assert_eq!(mistaken.exit_code().await, Some(2));
    assert!(mistaken.log().contains("https://***@h:1") && !mistaken.log().contains("hunter2"));

    let (app, mut collector) = (App::start(), App::start());
    let endpoint = format!("http://me:hunter2@127.0.0.1:{}?key=hunter2", collector.port);
    let setup = Setup::sidecar(app.port, "--log-level debug").env("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", &endpoint);
    let config = r#"{"requestMetrics":{"protocol":"http/protobuf","exportInterval":100000000}}"#;
    let anteroom = setup.env("OBSERVABILITY_CONFIG", config).ready().await;
    let export = collector.next().await;
    assert_eq!(export.request.uri(), "/?key=hunter2");
    assert_eq!(export.header("authorization"), Some("Basic bWU6aHVudGVyMg=="));
    export.answer(401, "");
    anteroom.until_logged(&format!("cannot export to http://127.0.0.1:{}/,", collector.port)).await;
    assert!(!anteroom.log().contains("hunter2"));
}

#[tokio::test]
async fn only_the_error_page_on_a_loopback_origin_reads_output_from_the_admin_port() {
    let anteroom = Setup::app("", "crash").start().await;
    anteroom.until_condition("ContainerHealthy", "ExitCode1").await;
    let page = anteroom.send(Version::HTTP_11, get("/", &[("accept", "text/html")])).await.unwrap().text();
    let (_, rest) = page.split_once(&format!("data-output=\"http://{}", anteroom.admin)).unwrap();
    let (keyed, port) = (rest.split('"').next().unwrap(), anteroom.address.port());
    for (path, origin, host, is_allowed) in [
        (keyed, format!("http://localhost:{port}"), "localhost", true),
        (keyed, format!("http://127.0.0.1:{port}"), "localhost", true),
        (keyed, format!("http://localhost:{}", port + 1), "localhost", false),
        (keyed, format!("http://localhost.example.com:{port}"), "localhost", false),
        (keyed, "null".into(), "localhost", false),
        (keyed, format!("http://localhost:{port}"), "rebound.test", false),
        ("/output", format!("http://localhost:{port}"), "localhost", false),
    ] {
        let got = anteroom.ask_admin(get(path, &[("origin", &origin), ("host", host)])).await;
        assert_eq!(got.text().contains("SyntaxError"), is_allowed, "{path} {origin} {host}");
        let reader = got.headers.get("access-control-allow-origin").map(|value| value.to_str().unwrap());
        assert_eq!(reader, is_allowed.then_some(origin.as_str()));
    }
    let status = anteroom.ask_admin(get("/status", &[("origin", &format!("http://localhost:{port}"))])).await;
    assert!(!status.headers.contains_key("access-control-allow-origin"));
}

#[tokio::test]
async fn series_exist_from_the_start_and_clients_add_none() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let series = async || {
        let text = anteroom.ask_admin(get("/metrics", &[])).await.text();
        text.lines().map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect::<Vec<_>>()
    };
    let before = series().await;
    let got =
        anteroom.send(Version::HTTP_11, http::Request::builder().method("ODD").uri("/odd").body(text("")).unwrap());
    app.next().await.answer(777, "");
    assert_eq!(got.await.unwrap().status, 777);
    anteroom.until_metric(r#"requests_total{outcome="proxied"}"#, 1).await;
    assert_eq!(series().await, before);
    for series in [
        "requests_total",
        "request_duration_seconds_count",
        "request_wait_seconds_count",
        r#"condition{status="True",type="Ready"}"#,
    ] {
        assert_eq!(anteroom.metric(series).await, 1., "{series}");
    }
}

#[tokio::test]
async fn run_forwards_a_plain_kube_probe_and_reserves_no_path() {
    let mut app = App::start();
    let anteroom = Setup::upstream(app.port, "").ready().await;
    let got = anteroom.send(Version::HTTP_11, get("/status", &[("user-agent", "kube-probe/1.34")]));
    app.next().await.answer(200, "the app's");
    assert_eq!(got.await.unwrap().said(), "200 the app's");
}

#[tokio::test]
async fn logs_are_json_on_request() {
    let anteroom = Setup::shell("--log-format json", "exit 1").start().await;
    anteroom.until_logged("ExitCode1").await;
    let lines: Vec<serde_json::Value> =
        anteroom.log().lines().take(2).map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!([&lines[0]["level"], &lines[1]["level"], &lines[1]["reason"]], ["INFO", "WARN", "ExitCode1"]);
}

#[tokio::test]
async fn the_debug_log_names_the_peer_and_the_cause_and_warnings_are_rate_limited() {
    let mut app = RawApp::start();
    let anteroom = Setup::upstream(app.port, "--log-level debug").ready().await;
    for (request, cause) in
        [("nonsense\r\n\r\n", "the request is not valid HTTP"), ("GET / HTTP/1.1\r\n\r\n", "missing required Host")]
    {
        let client = anteroom.raw(request).await;
        anteroom.until_logged(&format!("{}: answering 400: {cause}", client.0.local_addr().unwrap())).await;
    }
    for _ in 0..50 {
        let got = anteroom.begin("/");
        drop(app.next().await);
        assert_eq!(got.await.unwrap().status, 502);
    }
    until("a line for each", async || anteroom.log().matches("answering 502").count() == 50).await;
    assert!(anteroom.log().contains(&format!("a connection to the app at 127.0.0.1:{} has", app.port)));
    assert!((20..50).contains(&anteroom.log().matches("warning: 502").count()));
}
