//! Deploys and rollbacks.

use std::{
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::process::Signal;

use crate::support::*;

/// The name and the process id of whatever serves now.
async fn serving(anteroom: &Anteroom) -> (String, String) {
    let got = anteroom.get("/").await;
    assert_eq!(got.status, 200, "{got:?}");
    got.text().split_once(' ').map(|(name, pid)| (name.into(), pid.into())).unwrap()
}

async fn deploy(anteroom: &Anteroom, script: &str) -> (i32, String) {
    anteroom.write("script", script);
    anteroom.command("deploy").await.unwrap()
}

/// Its percent, its ready replicas, and the reason or else the status of Ready.
async fn revision(anteroom: &Anteroom, index: usize) -> String {
    let revision = &anteroom.status().await["revisions"][index];
    let ready = &revision["conditions"][1];
    let word = ready["reason"].as_str().or(ready["status"].as_str()).unwrap_or_default();
    format!("{}% {} {word}", revision["percent"], revision["readyReplicas"])
}

async fn until_revision(anteroom: &Anteroom, index: usize, expected: &str) {
    until(expected, async || revision(anteroom, index).await == expected).await;
}

#[tokio::test]
async fn a_revision_that_fails_to_start_gets_no_traffic() {
    let anteroom = Setup::app("", "ok first").ready().await;
    let before = serving(&anteroom).await;
    let (code, printed) = deploy(&anteroom, "crash").await;
    assert!(code == 1 && printed.contains("ExitCode1") && printed.contains("Unexpected token"), "{printed}");
    assert_eq!(serving(&anteroom).await, before);
    assert_eq!([revision(&anteroom, 0).await, revision(&anteroom, 1).await], ["100% 1 True", "0% 0 ExitCode1"]);
    let (code, printed) = anteroom.command("status").await.unwrap();
    assert!(code == 0 && printed.contains("ExitCode1") && printed.contains("Unexpected token"), "{printed}");
    anteroom.until_logged("revision 00002: ExitCode1").await;
}

#[tokio::test]
async fn while_the_old_revision_is_warm_an_exit_or_a_rollback_returns_to_it() {
    let anteroom = Setup::app("--keep-warm 1h", "ok first").ready().await;
    let before = serving(&anteroom).await;
    assert_eq!(deploy(&anteroom, "ok second").await.0, 0);
    assert_eq!(serving(&anteroom).await.0, "second");
    kill(&serving(&anteroom).await.1, Signal::KILL);
    until_revision(&anteroom, 1, "0% 0 ExitCode137").await;
    assert_eq!(serving(&anteroom).await, before);

    assert_eq!(deploy(&anteroom, "ok third").await.0, 0);
    let (code, printed) = anteroom.command("rollback").await.unwrap();
    assert!(code == 0 && printed.starts_with("Revision 00001 has the traffic\n"), "{printed}");
    assert!(printed.contains("shares its folder with revision 00003, so the files may have changed"), "{printed}");
    assert_eq!(serving(&anteroom).await, before);
    until("the others to stop", async || anteroom.apps().len() == 1).await;
}

#[tokio::test]
async fn ready_means_min_scale_and_a_routed_revision_serves_from_what_it_has() {
    let anteroom = Setup::app("--min-scale 3 --keep-warm 0 --concurrency 1", "ok first").ready().await;
    anteroom.write("script", "gate second");
    let deploying = anteroom.command("deploy");
    for ready in 1..3 {
        anteroom.write("open", "");
        until_revision(&anteroom, 1, &format!("0% {ready} Deploying")).await;
        assert_eq!(
            (revision(&anteroom, 0).await.as_str(), serving(&anteroom).await.0.as_str()),
            ("100% 3 True", "first")
        );
    }
    anteroom.write("open", "");
    assert_eq!(deploying.await.unwrap().0, 0);
    until("the old replicas to stop", async || anteroom.apps().len() == 3).await;

    kill(&serving(&anteroom).await.1, Signal::KILL);
    anteroom.until_condition("ContainerHealthy", "ExitCode137").await;
    assert_eq!(revision(&anteroom, 1).await, "100% 2 True");
    let held = [(); 3].map(|()| anteroom.begin("/hold"));
    anteroom.until_metric("queue_length", 1).await;
    anteroom.write("open", "");
    until("one request at each replica", async || anteroom.ledger("holding").len() == 3).await;
    anteroom.write("release", "");
    let mut answers = std::collections::HashSet::new();
    for got in held {
        answers.insert(got.await.unwrap().said());
    }
    assert_eq!(answers.len(), 3);
}

#[tokio::test]
async fn an_old_revision_finishes_its_requests_but_not_its_streams() {
    let anteroom = Setup::app("--keep-warm 0 --stop-timeout 100ms", "ok first").ready().await;
    let (held, _endless) =
        (anteroom.begin("/hold"), anteroom.raw("GET /kibibytes?900000000 HTTP/1.1\r\nHost: h\r\n\r\n").await);
    anteroom.until_metric("requests_in_flight", 2).await;
    assert_eq!(deploy(&anteroom, "ok second").await.0, 0);
    anteroom.write("release", "");
    assert!(held.await.unwrap().said().starts_with("200 first"));
    until("the old revision to stop", async || anteroom.apps().len() == 1).await;
}

#[tokio::test]
async fn of_overlapping_deploys_the_newest_wins() {
    let anteroom = Setup::app("--keep-warm 0", "ok first").ready().await;
    anteroom.write("script", "gate");
    let older = anteroom.command("deploy");
    until("it to start", async || anteroom.ledger("start").len() == 2).await;
    assert_eq!(deploy(&anteroom, "ok third").await.0, 0);
    let (code, printed) = older.await.unwrap();
    assert!(code == 1 && printed.contains("starting gate") && printed.contains("Superseded"), "{printed}");
    assert_eq!(serving(&anteroom).await.0, "third");
    assert!(!anteroom.succeed("status").await.contains("Deploying"));
    until("the others to stop", async || anteroom.apps().len() == 1).await;
}

#[cfg_attr(not(target_os = "linux"), ignore = "only Linux refuses to run a file that is being written")]
#[tokio::test]
async fn a_program_that_is_being_written_is_retried_and_a_missing_one_is_not() {
    let setup = Setup::run("--keep-warm 0 -- ./app").file("app", &format!("#!/bin/sh\nexec {}\n", test_app()));
    let program = setup.folder.path().join("app");
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    let anteroom = setup.ready().await;

    let writer = std::fs::OpenOptions::new().append(true).open(&program).unwrap();
    let deploying = anteroom.command("deploy");
    until_revision(&anteroom, 1, "0% 0 RevisionCreationRetrying").await;
    assert_eq!(anteroom.status().await["revisions"][1]["conditions"][0]["status"], "Unknown");
    drop(writer);
    assert_eq!(deploying.await.unwrap().0, 0);

    std::fs::remove_file(program).unwrap();
    let (code, printed) = anteroom.command("deploy").await.unwrap();
    assert!(code == 1 && printed.contains("RevisionFailed"), "{printed}");
    assert_eq!(anteroom.get("/").await.status, 200);
}

#[tokio::test]
async fn never_becoming_ready_fails_at_the_deadline() {
    let anteroom = Setup::app("--progress-deadline 300ms", "gate").start().await;
    anteroom.until_condition("ContainerHealthy", "ProgressDeadlineExceeded").await;
    assert!(anteroom.get("/").await.said().starts_with("503 the app has failed: ProgressDeadlineExceeded"));
    anteroom.write("open", "");
    anteroom.until_condition("Ready", "True").await;
    let (code, printed) = deploy(&anteroom, "gate").await;
    assert!(code == 1 && printed.contains("ProgressDeadlineExceeded"), "{printed}");
    until("the candidate to stop", async || anteroom.apps().len() == 1).await;
}

#[tokio::test]
async fn with_a_fixed_port_requests_wait_across_the_restart() {
    let anteroom = Setup::app(&format!("--port {}", free_port()), "ok first").ready().await;
    anteroom.write("script", "gate second");
    let deploying = anteroom.command("deploy");
    until("the new process", async || anteroom.ledger("start").len() == 2).await;
    assert_eq!(anteroom.apps().len(), 1);
    let held = anteroom.begin("/");
    anteroom.until_metric("queue_length", 1).await;
    anteroom.write("open", "");
    assert!(held.await.unwrap().said().starts_with("200 second"));
    assert!(deploying.await.unwrap().1.contains("the old version cannot be kept"));
}

#[tokio::test]
async fn a_candidate_with_a_port_of_its_own_endangers_nothing() {
    let anteroom = Setup::shell("--min-scale 2", r#""$APP"; grep -q port script && sleep 600"#).ready().await;
    anteroom.write("script", &format!("port {}", free_port()));
    let stuck = anteroom.command("deploy");
    anteroom.until_logged("ignores $PORT").await;
    let (code, printed) = deploy(&anteroom, "crash").await;
    assert!(code == 1 && !printed.contains("cannot be kept"), "{printed}");
    assert_eq!((stuck.await.unwrap().0, serving(&anteroom).await.0.as_str()), (1, "first"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_request_fails_across_100_deploys_under_load() {
    let anteroom = Setup::app("--keep-warm 20ms", "ok 0").ready().await;
    let done = Arc::new(AtomicBool::new(false));
    let load = [VERSIONS, VERSIONS].concat().into_iter().map(|version| {
        let (address, done) = (anteroom.address, Arc::clone(&done));
        tokio::spawn(async move {
            let (mut client, mut names) = (Client::connect(address, version).await, std::collections::HashSet::new());
            while !done.load(Relaxed) {
                let got = client.fetch(post("/post", text("x"))).await;
                assert_eq!(got.status, 200, "{got:?}");
                names.insert(got.text());
            }
            names.len()
        })
    });
    let load: Vec<_> = load.collect();
    for number in 1..=100 {
        let is_broken = number % 3 == 0;
        assert_eq!(
            deploy(&anteroom, &if is_broken { "crash".into() } else { format!("ok {number}") }).await.0,
            i32::from(is_broken)
        );
    }
    done.store(true, Relaxed);
    for client in load {
        assert!(client.await.unwrap() > 10);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_thousand_deploys_leak_nothing() {
    let anteroom = Setup::app("--keep-warm 0", "ok").ready().await;
    let mut admin = Client::connect(anteroom.admin, Version::HTTP_11).await;
    let mut use_after = async |deploys: usize| {
        for number in 0..deploys {
            anteroom.write("script", ["ok", "crash"][number % 2]);
            assert_eq!(admin.fetch(post("/deploy", text(""))).await.status, [200, 422][number % 2]);
        }
        let revisions = async || anteroom.status().await["revisions"].as_array().map_or(0, Vec::len);
        until("the old revisions to go", async || revisions().await == 11).await;
        (anteroom.descriptors(), anteroom.metric("tasks").await, anteroom.heap_kib())
    };
    let (descriptors, tasks, heap) = use_after(50).await;
    use_after(950).await;
    until("everything to be given back", async || {
        anteroom.descriptors() <= descriptors
            && anteroom.metric("tasks").await <= tasks
            && anteroom.heap_kib() <= heap + 1024
    })
    .await;
    assert_eq!(anteroom.children().len(), 2, "one app and the watchdog");
}
