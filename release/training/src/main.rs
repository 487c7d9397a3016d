//! Sends a pod's usual traffic through an instrumented anteroom, so that the compiler learns which code is hot.
//!
//! Whatever does not run here is compiled for size. Every answer is checked, so this is a smoke test of a build too.

mod app;
mod traffic;

use std::{
    ffi::OsStr,
    net::{Ipv4Addr, SocketAddr},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    net::{TcpSocket, TcpStream},
    process::Command,
    time::{sleep, timeout},
};

const SERVING_PORT: u16 = 8012;
/// Lets the prober run at full speed, as in a cold start.
const APP_START: Duration = Duration::from_millis(300);
/// Enough for a builder that emulates another architecture.
const PATIENCE: Duration = Duration::from_secs(1800);

type Variables = &'static [(&'static str, &'static str)];

const DEFAULT_INSTALL: Variables = &[
    ("SERVING_NAMESPACE", "default"),
    ("SERVING_CONFIGURATION", "training"),
    ("SERVING_REVISION", "training-00001"),
    ("SERVING_POD", "training"),
    ("SERVING_POD_IP", "127.0.0.1"),
    ("SERVING_LOGGING_CONFIG", ""),
    ("SERVING_LOGGING_LEVEL", ""),
    ("QUEUE_SERVING_TLS_PORT", "8112"),
    ("CONTAINER_CONCURRENCY", "0"),
    ("REVISION_TIMEOUT_SECONDS", "300"),
];

/// How each run differs from a default install.
const INSTALLS: [Variables; 4] = [
    &[],
    &[("CONTAINER_CONCURRENCY", "20"), ("REVISION_RESPONSE_START_TIMEOUT_SECONDS", "300")],
    &[("OBSERVABILITY_CONFIG", r#"{"requestMetrics":{"protocol":"prometheus"}}"#)],
    &[("OBSERVABILITY_CONFIG", r#"{"enableRequestLog":true,"tracing":{"protocol":"stdout","samplingRate":0.01}}"#)],
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let binary = std::env::args_os().nth(1).context("usage: training ANTEROOM")?;
    for install in INSTALLS {
        timeout(PATIENCE, train(&binary, install)).await.context("the training hangs")??;
    }
    Ok(())
}

async fn train(binary: &OsStr, install: Variables) -> anyhow::Result<()> {
    let app = TcpSocket::new_v4()?;
    app.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let app_port = app.local_addr()?.port();
    // The sidecar's ports are fixed, so it gets a loopback address that no other run has.
    let [high, low] = app_port.to_be_bytes();
    let proxy = SocketAddr::from(([127, 2, high, low], SERVING_PORT));
    let ip = proxy.ip().to_string();
    let mut sidecar = Command::new(binary)
        .args(["sidecar", "--listen", &ip, "--admin", &ip, "--drain-quiet-period", "0s"])
        .env_clear()
        .envs(DEFAULT_INSTALL.iter().chain(install).copied())
        .env("QUEUE_SERVING_PORT", SERVING_PORT.to_string())
        .env("USER_PORT", app_port.to_string())
        .env("SERVING_READINESS_PROBE", format!(r#"{{"tcpSocket":{{"port":{app_port},"host":"127.0.0.1"}}}}"#))
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot start {}", binary.display()))?;

    while TcpStream::connect(proxy).await.is_err() {
        ensure!(sidecar.try_wait()?.is_none(), "anteroom ended before it listened");
        sleep(Duration::from_millis(10)).await;
    }
    let serving = async {
        sleep(APP_START).await;
        app::serve(app.listen(1024)?).await
    };
    tokio::select! {
        served = serving => served?,
        sent = traffic::send(proxy) => sent?,
    }

    // The counters are written only at an orderly exit.
    let pid = sidecar.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).context("anteroom has ended")?;
    kill_process(pid, Signal::TERM)?;
    let status = sidecar.wait().await?;
    ensure!(status.success(), "anteroom ended with {status}");
    Ok(())
}
