//! The harness: the binary, a scripted app, clients, and waiting for conditions.

mod anteroom;
mod app;
mod client;
pub mod frames;
mod raw;

use std::{net::UdpSocket, time::Duration};

pub use anteroom::{Anteroom, Setup, binary, is_portable, test_app};
pub use app::{App, RawApp};
pub use client::{Body, Client, Got, Sender, channel, get, post, text};
pub use http::Version;
pub use raw::Raw;

/// Far longer than anything takes, so that it fails only what would never happen.
const TIMEOUT: Duration = Duration::from_secs(60);

pub const OUT_OF_MEMORY: &str = "503 anteroom has reached its limit of memory for buffers\n";
pub const BODY_TO_COME: &str = "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\n";
pub const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    soon(what, waiting).await;
}

/// A port below those that the kernel and anteroom hand out, claimed against other tests until this process ends.
pub fn free_port() -> u16 {
    let is_ours = |port: &u16| {
        UdpSocket::bind(("127.0.0.1", *port)).map(std::mem::forget).is_ok()
            && std::net::TcpStream::connect(("127.0.0.1", *port)).is_err()
    };
    std::iter::repeat_with(|| fastrand::u16(14_000..20_000)).find(is_ours).unwrap()
}

fn to_pid(text: &str) -> rustix::process::Pid {
    rustix::process::Pid::from_raw(text.trim().parse().unwrap()).unwrap()
}

/// A zombie counts, since it has not been reaped.
pub fn is_alive(pid: &str) -> bool {
    rustix::process::test_kill_process(to_pid(pid)).is_ok()
}

/// For a process whose reaping is the business of the machine's init.
pub fn has_ended(pid: &str) -> bool {
    let state = std::process::Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap().stdout;
    state.trim_ascii().first().is_none_or(|&state| state == b'Z')
}

pub fn kill(pid: &str, signal: rustix::process::Signal) {
    rustix::process::kill_process(to_pid(pid), signal).unwrap();
}

/// Runs one of anteroom's commands, and gives the exit code and all output.
pub async fn finish(mut command: tokio::process::Command) -> (i32, String) {
    let output = soon("the command", command.output()).await.unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Holds requests at the app, each with a large head, until this much of the memory budget is used.
pub async fn use_memory(anteroom: &Anteroom, app: &mut App, bytes: f64) -> Vec<impl Sized + use<>> {
    let mut unanswered = Vec::new();
    while anteroom.metric("memory_reserved_bytes").await < bytes {
        let got = anteroom.send(Version::HTTP_11, get("/", &[("x", &"x".repeat(8000))]));
        unanswered.push((got, app.next().await));
    }
    unanswered
}

/// Connections that each have a request, and take no connection to the app. Those over the limit are refused.
pub async fn busy_connections(anteroom: &Anteroom, count: usize) -> Vec<Raw> {
    let mut busy = Vec::new();
    for _ in 0..count {
        busy.push(anteroom.raw(BODY_TO_COME).await);
    }
    busy
}
