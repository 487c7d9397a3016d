//! Whether a new revision starts beside the old one, or after it.

use crate::support::*;

const STOPS_FIRST: &str = "the old version cannot be kept";

/// Deploys, and returns whether the old process is still there, as a warm revision's is.
async fn overlaps(anteroom: &Anteroom, arguments: &str) -> bool {
    let old = anteroom.ledger("start").pop().unwrap();
    let printed = anteroom.succeed(format!("deploy {arguments}").trim()).await;
    assert_eq!(printed.contains(STOPS_FIRST), !is_alive(&old), "{printed}");
    is_alive(&old)
}

fn with_side_port(flags: &str, port: u16) -> Setup {
    Setup::app(&format!("--keep-warm 1h {flags}"), "ok").env("SIDE_PORT", &port.to_string())
}

#[tokio::test]
async fn a_strategy_that_is_named_holds_whatever_the_app_does() {
    assert!(!overlaps(&Setup::app("--keep-warm 1h --strategy restart", "ok").ready().await, "").await);
    let anteroom = with_side_port("--strategy overlap", free_port()).ready().await;
    anteroom.fail("deploy", "ExitCode98").await;
    assert_eq!(anteroom.traffic().await, "1 100%");
}

#[tokio::test]
async fn a_second_fixed_port_has_the_old_revision_stopped_first_which_is_said_once() {
    let port = free_port();
    let anteroom = with_side_port("--watch script", port).ready().await;
    assert!(!overlaps(&anteroom, "").await);
    anteroom.write("script", "ok saved");
    until("the save", async || anteroom.serving().await == "saved").await;
    anteroom.succeed("rollback").await;
    anteroom.fail("deploy --no-traffic", "cannot run twice").await;
    assert_eq!(anteroom.log().matches(STOPS_FIRST).count(), 1);
    assert!(anteroom.log().contains(&format!("it holds port {port}")) && !anteroom.log().contains("ExitCode98"));
}

#[tokio::test]
async fn a_port_that_the_kernel_chose_or_that_the_deploy_moves_does_not_count() {
    assert!(overlaps(&with_side_port("", 0).ready().await, "").await);
    let anteroom = Setup::app(&format!("--keep-warm 1h --env SIDE_PORT={}", free_port()), "ok").ready().await;
    assert!(overlaps(&anteroom, &format!("--env SIDE_PORT={}", free_port())).await);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_port_that_two_processes_can_share_does_not_count() {
    assert!(overlaps(&with_side_port("", free_port()).env("REUSES_PORT", "1").ready().await, "").await);
}

/// It is above the kernel's range on Linux, so that no connection of another test takes it.
#[tokio::test]
async fn a_high_port_counts_once_a_start_has_found_it_taken() {
    let anteroom = with_side_port("", 61_000 + free_port() % 4000).ready().await;
    anteroom.fail("deploy", "ExitCode98").await;
    for _ in 0..2 {
        assert!(anteroom.succeed("deploy").await.contains(STOPS_FIRST));
    }
}

#[tokio::test]
async fn a_save_that_finds_its_port_taken_is_deployed_again() {
    let port = free_port().to_string();
    let app = r#"SIDE_PORT=${SIDE_PORT:-$(cat default)} exec "$APP""#;
    let setup = Setup::shell("--watch script --env-file env", app).file("default", &port).file("script", "ok");
    let anteroom = setup.file("env", &format!("SIDE_PORT={port}")).ready().await;
    anteroom.write("env", "SCRIPT='ok saved'");
    until("the save", async || anteroom.serving().await == "saved").await;
    assert_eq!(anteroom.log().matches("found its port taken; deploying again").count(), 1);
}

#[tokio::test]
async fn a_port_that_opens_before_the_apps_own_is_taken_for_that_only_once() {
    let setup = Setup::app("--probe tcp", "late one").env("SIDE_PORT", &free_port().to_string());
    let anteroom = setup.start().await;
    anteroom.until_logged("ignores $PORT").await;
    anteroom.write("open", "");
    anteroom.until_logged("requests now go there").await;
    assert_eq!(anteroom.serving().await, "one");

    let mut deploy = anteroom.launch(&["deploy"]);
    // The line comes a second into the start, long after a port would have been found.
    anteroom.until_printed("Waiting: the app is not listening yet").await;
    anteroom.write("open", "");
    assert!(soon("the deploy", deploy.wait()).await.unwrap().success());
    assert_eq!(anteroom.log().matches("ignores $PORT").count(), 1);
}
