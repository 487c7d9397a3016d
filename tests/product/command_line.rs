//! Mistakes at the command line.

use crate::support::*;

#[tokio::test]
async fn a_mistake_gives_one_line_before_the_app_is_started() {
    let taken = App::start();
    let touch = |flags: &str| Setup::shell(flags, "touch started");
    let sidecar = || Setup::sidecar(free_port(), "");
    let mut without_port = sidecar();
    without_port.command.env_remove("USER_PORT");
    for (setup, words) in [
        (touch("--concurency 1"), "similar argument exists: '--concurrency'"),
        (touch("--timeout 30"), "such as 250ms, 30s or 5m"),
        (touch("--probe /healthz"), "http:/path"),
        (touch("").env("ANTEROOM_QUEUE_DEPTH", "many"), "ANTEROOM_QUEUE_DEPTH: invalid value 'many'"),
        (touch(&format!("--listen {}", taken.port)), "(--listen): the address is already in use"),
        (touch(&format!("--admin {}", taken.port)), "(--admin): the address is already in use"),
        (touch(&format!("--port {}", taken.port)), "(--port) is already in use"),
        (touch("--port 3000 --min-scale 2"), "--min-scale above 1 cannot go with --port"),
        (touch("--upstream 3000"), "not both"),
        (touch("--watch nowhere"), "--watch nowhere: No such file"),
        (touch("--probe-file nowhere"), "--probe-file nowhere: No such file"),
        (touch("--probe-file probe").file("probe", "tcpSocket: {}\nperiod: 1\n"), "line 2"),
        (touch("--probe-file probe").file("probe", &"[".repeat(60_000)), "--probe-file probe"),
        (touch("--probe-file /dev/zero"), "larger than 64 KiB"),
        (touch("--dir nowhere"), "nowhere: No such file"),
        (touch("--tls-cert crt"), "--tls-cert and --tls-key go together"),
        (touch("--poll"), "--poll needs --watch"),
        (touch("--probe-header Host:shop"), "needs an HTTP probe"),
        (touch("--probe http:/ --probe-header Host=shop"), "such as 'Host: shop.example'"),
        (touch("--bypass healthz"), "such as /healthz"),
        (Setup::upstream(taken.port, "--liveness-probe tcp"), "needs a command to start"),
        (Setup::run(""), "nothing to proxy to"),
        (without_port, "required key USER_PORT missing value"),
        (sidecar().env("CONTAINER_CONCURRENCY", ""), "CONTAINER_CONCURRENCY"),
        (sidecar().env("QUEUE_SERVING_TLS_PORT", "99999"), "QUEUE_SERVING_TLS_PORT"),
        (sidecar().env("ENABLE_HTTP_FULL_DUPLEX", "maybe"), "ENABLE_HTTP_FULL_DUPLEX"),
        (sidecar().env("SERVING_READINESS_PROBE", "[]"), "SERVING_READINESS_PROBE: expected a JSON object"),
        (sidecar().env("SERVING_READINESS_PROBE", &"[".repeat(60_000)), "SERVING_READINESS_PROBE: recursion limit"),
    ] {
        let mut anteroom = setup.spawn();
        assert!(matches!(anteroom.exit_code().await, Some(1 | 2)), "{words}");
        let log = anteroom.log();
        assert!(log.lines().count() == 1 && log.contains(words), "{words}: {log}");
        assert!(!anteroom.folder.path().join("started").exists());
    }
}

#[tokio::test]
async fn a_command_with_no_proxy_there_exits_2() {
    let mut anteroom = Setup::run("").spawn();
    anteroom.exit_code().await;
    for command in ["status", "status --wait 50ms", "deploy", "rollback", "stop"] {
        let (code, printed) = anteroom.command(command).await.unwrap();
        assert!(code == 2 && printed.contains("no anteroom answers at"), "{printed}");
    }
}

fn printed(arguments: &[&str]) -> String {
    String::from_utf8(std::process::Command::new(binary()).args(arguments).output().unwrap().stdout).unwrap()
}

#[test]
fn each_help_has_an_example_and_only_its_own_defaults() {
    for command in ["run", "sidecar", "status", "deploy", "rollback", "stop", "list", "completions"] {
        let help = printed(&[command, "--help"]);
        assert!(help.split_once("Examples:").unwrap().1.contains(&format!("anteroom {command}")), "{help}");
        assert_eq!(help.contains("for each outage"), command == "sidecar");
    }
    assert!(!printed(&["run", "--help"]).contains("sidecar"));
    assert!(printed(&["--version"]).starts_with(concat!("anteroom ", env!("CARGO_PKG_VERSION"), " (")));
}

#[test]
fn the_man_page_has_every_command_with_its_flags_and_examples() {
    let page = printed(&["man"]).replace(r"\-", "-");
    for words in [".TH anteroom 1", "ANTEROOM RUN", "ANTEROOM ROLLBACK", "--queue-depth", "anteroom rollback 00003"] {
        assert!(page.contains(words), "{words}: {page}");
    }
}

#[test]
fn completions_name_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(printed(&["completions", shell]).contains("queue-depth"), "{shell}");
    }
}

#[tokio::test]
async fn a_mistake_in_telemetry_gives_one_warning_and_traffic_is_served() {
    let (mut app, taken) = (App::start(), RawApp::start());
    let prometheus =
        |port: u16| format!(r#"{{"requestMetrics":{{"protocol":"prometheus","endpoint":"127.0.0.1:{port}"}}}}"#);
    let (config, tracing) = ("OBSERVABILITY_CONFIG", r#"{"tracing":{"protocol":"stdout"}}"#);
    for (variables, words) in [
        (vec![(config, "{")], "OBSERVABILITY_CONFIG: EOF"),
        (vec![(config, r#"{"tracing":{"protocol":"zipkin"}}"#)], "traces are off"),
        (vec![(config, r#"{"tracing":{"protocol":"grpc","endpoint":"a b"}}"#)], "is not host:port"),
        (vec![(config, r#"{"requestMetrics":{"protocol":"x"}}"#)], "request metrics are off"),
        (vec![(config, &prometheus(taken.port))], "already in use"),
        (vec![(config, &prometheus(app.port))], "needed for traffic"),
        (vec![(config, &prometheus(9091)), ("METRICS_PROMETHEUS_TLS_CERT", "/none")], "must both be set"),
        (vec![(config, tracing), ("OTEL_TRACES_SAMPLER", "parentbased_jaeger_remote")], "parentbased_jaeger_remote"),
        (vec![(config, tracing), ("OTEL_BSP_SCHEDULE_DELAY", "1s")], "OTEL_BSP_SCHEDULE_DELAY"),
        (vec![("SERVING_REQUEST_METRICS_BACKEND", "opencensus")], "lacks the opencensus back end"),
        (vec![("TRACING_CONFIG_BACKEND", "zipkin")], "lacks the zipkin back end"),
        (vec![("SERVING_ENABLE_REQUEST_LOG", "yes")], "not true or false"),
        (vec![("AGGREGATE_PROMETHEUS_METRICS_PORT", "http")], "merged metrics are off"),
    ] {
        let setup = variables.iter().fold(Setup::sidecar(app.port, ""), |setup, (name, value)| setup.env(name, value));
        let anteroom = setup.ready().await;
        let got = anteroom.begin("/");
        app.next().await.answer(200, "");
        assert_eq!(got.await.unwrap().status, 200);
        anteroom.until_logged("Starting queue-proxy").await;
        let log = anteroom.log();
        assert!(log.matches("WARNING").count() == 1 && log.contains(words), "{words}: {log}");
    }
}

#[tokio::test]
async fn the_variable_that_kubernetes_sets_for_a_service_named_anteroom_is_ignored() {
    let app = App::start();
    for setup in [Setup::sidecar(app.port, ""), Setup::app("", "ok")] {
        let anteroom = setup.env("ANTEROOM_PORT", "tcp://10.0.0.1:80").ready().await;
        assert_eq!(anteroom.condition("Ready").await["status"], "True");
    }
}
