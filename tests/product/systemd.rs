//! systemd's protocols: notification and socket activation.

use std::{os::fd::OwnedFd, process::Stdio};

use rustix::process::Signal;
use tokio::net::UnixDatagram;

use crate::support::*;

/// Everything up to the first message that holds these words.
async fn messages_until(socket: &UnixDatagram, words: &str) -> String {
    let (mut all, mut message) = (String::new(), [0; 4096]);
    while !all.contains(words) {
        let length = soon(words, socket.recv(&mut message)).await.unwrap();
        all += str::from_utf8(&message[..length]).unwrap();
    }
    all
}

#[tokio::test]
async fn systemd_hears_of_failure_readiness_and_the_stop_and_the_app_cannot_speak_for_it() {
    let setup = Setup::app("", "crash");
    let path = setup.folder.path().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    let anteroom = setup.env("NOTIFY_SOCKET", path.to_str().unwrap()).start().await;
    let told = messages_until(&socket, "STATUS=ExitCode1: the app exited with code 1\n").await;
    assert!(!told.contains("READY") && !told.contains("SyntaxError"), "{told}");
    anteroom.write("script", "ok");
    messages_until(&socket, "READY=1").await;
    assert_eq!(anteroom.get("/variable?NOTIFY_SOCKET").await.text(), "unset");
    anteroom.signal(Signal::TERM);
    messages_until(&socket, "STOPPING=1").await;
}

#[tokio::test]
async fn the_watchdog_is_fed_again_and_again_even_while_the_app_is_down() {
    let setup = Setup::app("", "crash").env("WATCHDOG_USEC", "300000");
    let path = setup.folder.path().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    let _anteroom = setup.env("NOTIFY_SOCKET", path.to_str().unwrap()).start().await;
    messages_until(&socket, "STATUS=ExitCode1").await;
    for _ in 0..3 {
        messages_until(&socket, "WATCHDOG=1\n").await;
    }
}

#[tokio::test]
async fn an_activated_socket_keeps_its_connections_for_the_next_anteroom() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for name in ["first", "second"] {
        let mut client = Client::connect(listener.local_addr().unwrap(), Version::HTTP_11).await;
        let activate = r#"LISTEN_FDS=1 LISTEN_PID=$$ exec "$0" "$@" 3<&0 </dev/null"#;
        let mut setup = Setup::app("", &format!("ok {name}")).through("sh", &["-c", activate]);
        setup.command.stdin(Stdio::from(OwnedFd::from(listener.try_clone().unwrap())));
        let mut anteroom = setup.spawn();
        assert!(client.fetch(get("/", &[])).await.text().starts_with(name));
        assert_eq!(client.fetch(get("/variable?LISTEN_FDS", &[])).await.text(), "unset");
        anteroom.succeed("stop").await;
        assert_eq!(anteroom.exit_code().await, Some(0));
    }
}
