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
        (Setup::run(""), "nothing to proxy to"),
        (without_port, "required key USER_PORT missing value"),
        (sidecar().env("CONTAINER_CONCURRENCY", ""), "CONTAINER_CONCURRENCY"),
        (sidecar().env("QUEUE_SERVING_TLS_PORT", "99999"), "QUEUE_SERVING_TLS_PORT"),
        (sidecar().env("ENABLE_HTTP_FULL_DUPLEX", "maybe"), "ENABLE_HTTP_FULL_DUPLEX"),
        (sidecar().env("SERVING_READINESS_PROBE", "[]"), "SERVING_READINESS_PROBE: expected a JSON object"),
        (sidecar().env("SERVING_READINESS_PROBE", &"[".repeat(60_000)), "SERVING_READINESS_PROBE: recursion limit"),
        (
            sidecar().env("OBSERVABILITY_CONFIG", r#"{"tracing":{"protocol":"zipkin"}}"#),
            "OBSERVABILITY_CONFIG: tracing.protocol",
        ),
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
    for command in ["status", "status --wait 50ms", "deploy", "rollback"] {
        let (code, printed) = anteroom.command(command).await.unwrap();
        assert!(code == 2 && printed.contains("no anteroom answers at"), "{printed}");
    }
}

#[test]
fn completions_name_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let output = std::process::Command::new(binary()).args(["completions", shell]).output().unwrap();
        assert!(String::from_utf8(output.stdout).unwrap().contains("queue-depth"), "{shell}");
    }
}
