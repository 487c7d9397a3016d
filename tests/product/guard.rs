//! Revisions that are judged by their answers.

use tokio::task::JoinSet;

use crate::support::*;

/// A client for each path, which asks for it over and over until this is dropped.
fn visitors(anteroom: &Anteroom, paths: &[&'static str]) -> JoinSet<()> {
    let visit = |&path: &&'static str| {
        let address = anteroom.address;
        async move {
            let mut client = Client::connect(address, Version::HTTP_11).await;
            loop {
                client.fetch(get(path, &[])).await;
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            }
        }
    };
    paths.iter().map(visit).collect()
}

const PAGES: &[&str] = &["/a", "/b", "/c"];

#[tokio::test]
async fn a_release_that_answers_500_loses_its_traffic_even_if_the_earlier_one_has_to_start_again() {
    for flags in ["--keep-warm 1h".into(), "--keep-warm 0".into(), format!("--port {}", free_port())] {
        let anteroom = Setup::releases(&format!("--dir current {flags}")).ready().await;
        anteroom.switch("broken");
        let printed = anteroom.succeed("deploy").await;
        assert!(printed.contains("The guard is watching revision 00002 for "), "{printed}");
        until("a cold start", async || flags.contains("1h") || anteroom.revision(1).await["pids"][0].is_null()).await;
        let _visitors = visitors(&anteroom, PAGES);
        anteroom.until_traffic("1 100%").await;
        assert_eq!(anteroom.serving().await, "one");
        let conditions = anteroom.revision(2).await["conditions"].take();
        assert!([0, 1].iter().all(|index| conditions[index]["reason"] == "ErrorRateExceeded"), "{conditions}");
        anteroom.fail("deploy", "was rolled back").await;
        anteroom.fail("deploy --dir broken --wait-guard", "Revision 00003 gets no traffic: ErrorRateExceeded: ").await;
        assert_eq!(anteroom.serving().await, "one");
    }
}

#[tokio::test]
async fn one_client_on_one_path_fails_a_release_only_if_it_serves_nobody_else() {
    let anteroom = Setup::releases("--dir one --guard 4s --bypass /healthz").ready().await;
    let _hammer_and_monitor = visitors(&anteroom, &["/status?500", "/status?503", "/status?500", "/healthz"]);
    let others = visitors(&anteroom, &["/"]);
    anteroom.succeed("deploy --dir two --wait-guard").await;
    drop((others, _hammer_and_monitor));

    let anteroom = Setup::releases("--dir one --guard 4s --bypass /healthz").ready().await;
    let _visitor_and_monitor = visitors(&anteroom, &["/", "/healthz"]);
    anteroom.fail("deploy --dir broken --wait-guard", "ErrorRateExceeded").await;
}

#[tokio::test]
async fn a_release_keeps_its_traffic_if_the_earlier_one_was_no_better_or_cannot_start() {
    let anteroom = Setup::releases("--dir broken --guard 500ms").ready().await;
    let visiting = visitors(&anteroom, PAGES);
    until("some answers", async || anteroom.metric("responses_total").await > 50.0).await;
    anteroom.succeed("deploy --wait-guard").await;
    drop(visiting);

    let anteroom = Setup::releases("--dir one --keep-warm 0").ready().await;
    anteroom.write("one/script", "crash");
    let deploying = anteroom.command("deploy --dir broken --wait-guard");
    until("the first to stop", async || anteroom.revision(1).await["pids"][0].is_null()).await;
    let _visitors = visitors(&anteroom, PAGES);
    let (code, printed) = deploying.await.unwrap();
    assert!(
        code == 1 && printed.contains("it keeps the traffic, since the earlier revision did not start"),
        "{printed}"
    );
    assert_eq!(anteroom.traffic().await, "2 100%");
}

#[tokio::test]
async fn refusals_clients_that_leave_and_a_testers_requests_do_not_count() {
    let anteroom = Setup::releases("--dir one --guard 2s --concurrency 1 --queue-depth 0").ready().await;
    anteroom.succeed("deploy --dir broken --no-traffic").await;
    let mut tester = Client::connect(crate::traffic::private_address(&anteroom, 2).await, Version::HTTP_11).await;
    let moving = anteroom.command("traffic 2=100 --wait-guard");
    anteroom.until_traffic("2 100%").await;
    for number in 0..20 {
        assert_eq!(tester.fetch(get(&format!("/{number}"), &[])).await.status, 500);
        anteroom.until_metric("requests_in_flight", 0).await;
    }
    let held = anteroom.raw("GET /hold HTTP/1.1\r\nHost: h\r\n\r\n").await;
    anteroom.until_metric("requests_in_flight", 1).await;
    for number in 0..20 {
        assert_eq!(anteroom.get(&format!("/{number}")).await.status, 503);
    }
    drop(held);
    assert_eq!(moving.await.unwrap().0, 0);
    anteroom.until_logged("0 of its 0 answers were 5xx").await;
}

#[tokio::test]
async fn a_canary_gains_its_shares_step_by_step_and_one_that_fails_ends_the_deploy() {
    let anteroom = Setup::releases("--dir one --guard 300ms").ready().await;
    let printed = anteroom.succeed("deploy --dir two --canary 10%,50").await;
    let unjudged = printed.matches("Revision 00002 gave too few answers to be judged: 0 of its 0").count();
    assert!(unjudged == 3 && printed.contains("Revision 00002 has the traffic"), "{printed}");
    let log = anteroom.log();
    let steps =
        ["00001 90%, 00002 10%", "00001 50%, 00002 50%", "revision 00002 has the traffic"].map(|it| log.find(it));
    assert!(steps[0].is_some() && steps.is_sorted(), "{log}");

    let anteroom = Setup::releases("--dir one --guard 1h").ready().await;
    let mut canary = anteroom.launch(&["deploy", "--dir", "two", "--canary", "10"]);
    anteroom.until_printed("Revision 00002 has 10% of the traffic, and is watched for ").await;
    anteroom.succeed("traffic 2=5").await;
    assert_eq!(soon("the deploy", canary.wait()).await.unwrap().code(), Some(1));
    anteroom.until_printed("Revision 00002 has 5% of the traffic: Superseded: the canary stops here").await;
    anteroom.succeed("rollback").await;
    let _visitors = visitors(&anteroom, PAGES);
    anteroom.fail("deploy --dir broken --canary 20,50", "gets no traffic: ErrorRateExceeded").await;
    assert_eq!(anteroom.traffic().await, "1 100%");
}

#[tokio::test]
async fn there_is_no_guard_after_a_rollback_under_watch_or_when_it_is_off() {
    for (flags, command) in [("--guard 0", "deploy"), ("--watch two", "deploy"), ("", "rollback")] {
        let anteroom = Setup::releases(&format!("--dir one {flags}")).ready().await;
        anteroom.succeed("deploy").await;
        assert!(
            !anteroom.succeed(command).await.contains("guard")
                && !anteroom.status().await.to_string().contains("guard")
        );
    }
}

#[tokio::test]
async fn a_canary_that_fails_its_probe_takes_no_further_step() {
    let anteroom = Setup::releases("--dir one --guard 2s").ready().await;
    let deploying = anteroom.command("deploy --dir two --canary 10,50");
    until("its share", async || anteroom.revision(2).await["percent"] == 10).await;
    until("its port to close", async || anteroom.get("/close?two").await.text().starts_with("two")).await;
    let (code, printed) = deploying.await.unwrap();
    assert!(code == 1 && printed.contains("gets no traffic: ProbeFailed"), "{printed}");
    assert_eq!(anteroom.serving().await, "one");
}

#[tokio::test]
async fn a_second_bad_release_does_not_hide_behind_the_first() {
    let anteroom = Setup::releases("--dir one").ready().await;
    anteroom.succeed("deploy --dir broken").await;
    // Too few for a verdict.
    for _ in 0..9 {
        anteroom.get("/").await;
    }
    anteroom.succeed("deploy").await;
    let _visitors = visitors(&anteroom, PAGES);
    anteroom.until_traffic("1 100%").await;
}
