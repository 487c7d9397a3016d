//! Sends a pod's usual traffic through an instrumented anteroom, so that the compiler learns which code is hot.
//!
//! Whatever does not run here is compiled for size. Every answer is checked, so this is a smoke test of a build too.

mod app;
mod target;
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

use crate::target::Target;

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

#[derive(Clone, Copy)]
enum Install {
    /// With the variables in which it differs from Knative's default.
    Sidecar(Variables),
    /// `anteroom run` on a VM, where it ends TLS itself.
    Standalone,
}

const INSTALLS: [Install; 5] = [
    Install::Sidecar(&[]),
    Install::Sidecar(&[("CONTAINER_CONCURRENCY", "20"), ("REVISION_RESPONSE_START_TIMEOUT_SECONDS", "300")]),
    Install::Sidecar(&[("OBSERVABILITY_CONFIG", r#"{"requestMetrics":{"protocol":"prometheus"}}"#)]),
    Install::Sidecar(&[(
        "OBSERVABILITY_CONFIG",
        r#"{"enableRequestLog":true,"tracing":{"protocol":"stdout","samplingRate":0.01}}"#,
    )]),
    Install::Standalone,
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let binary = std::env::args_os().nth(1).context("usage: training ANTEROOM")?;
    for install in INSTALLS {
        timeout(PATIENCE, train(&binary, install)).await.context("the training hangs")??;
    }
    Ok(())
}

async fn train(binary: &OsStr, install: Install) -> anyhow::Result<()> {
    let app = TcpSocket::new_v4()?;
    app.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let app_port = app.local_addr()?.port();
    // The sidecar's ports are fixed, so it gets a loopback address that no other run has.
    let [high, low] = app_port.to_be_bytes();
    let address = SocketAddr::from(([127, 2, high, low], SERVING_PORT));
    let (ip, folder) = (address.ip().to_string(), tempfile::tempdir()?);
    let mut command = Command::new(binary);
    command.env_clear().stdout(Stdio::null()).kill_on_drop(true);
    let tls = match install {
        Install::Sidecar(variables) => {
            command
                .args(["sidecar", "--listen", &ip])
                .envs(DEFAULT_INSTALL.iter().chain(variables).copied())
                .env("QUEUE_SERVING_PORT", SERVING_PORT.to_string())
                .env("USER_PORT", app_port.to_string())
                .env("SERVING_READINESS_PROBE", format!(r#"{{"tcpSocket":{{"port":{app_port},"host":"127.0.0.1"}}}}"#));
            None
        }
        Install::Standalone => {
            let (certificate, key) = (folder.path().join("tls.crt"), folder.path().join("tls.key"));
            command.args(["run", "--listen", &address.to_string(), "--upstream", &app_port.to_string()]);
            command.arg("--tls-cert").arg(&certificate).arg("--tls-key").arg(&key);
            Some(target::issue_certificate(&certificate, &key)?)
        }
    };
    command.args(["--admin", &ip, "--drain-quiet-period", "0s"]);
    let mut anteroom = command.spawn().with_context(|| format!("cannot start {}", binary.display()))?;

    while TcpStream::connect(address).await.is_err() {
        ensure!(anteroom.try_wait()?.is_none(), "anteroom ended before it listened");
        sleep(Duration::from_millis(10)).await;
    }
    let proxy = Target { address, tls };
    let serving = async {
        sleep(APP_START).await;
        app::serve(app.listen(1024)?).await
    };
    tokio::select! {
        served = serving => served?,
        sent = traffic::send(&proxy) => sent?,
    }

    // The counters are written only at an orderly exit.
    let pid = anteroom.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).context("anteroom has ended")?;
    kill_process(pid, Signal::TERM)?;
    let status = anteroom.wait().await?;
    ensure!(status.success(), "anteroom ended with {status}");
    Ok(())
}
