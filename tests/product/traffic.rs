//! Revisions that share the traffic.

use std::{collections::BTreeMap, net::SocketAddr};

use rustix::process::Signal;

use crate::support::*;

/// How many of a hundred requests each release answers.
async fn hundred(anteroom: &Anteroom) -> String {
    let (mut client, mut counts) = (anteroom.client(Version::HTTP_11).await, BTreeMap::<String, usize>::new());
    for _ in 0..100 {
        *counts.entry(client.fetch(get("/", &[])).await.text().split(' ').next().unwrap().into()).or_default() += 1;
    }
    Vec::from_iter(counts.iter().map(|(name, count)| format!("{name} {count}"))).join(", ")
}

pub async fn private_address(anteroom: &Anteroom, revision: usize) -> SocketAddr {
    anteroom.revision(revision).await["url"].as_str().unwrap().replace("http://localhost", "127.0.0.1").parse().unwrap()
}

async fn ask(address: SocketAddr, path: &str) -> Got {
    Client::connect(address, Version::HTTP_11).await.fetch(get(path, &[])).await
}

fn cookie(got: &Got) -> Option<&str> {
    got.headers.get("set-cookie").map(|cookie| cookie.to_str().unwrap().split(';').next().unwrap())
}

#[tokio::test]
async fn a_revision_is_tried_privately_then_on_a_share_and_then_takes_all() {
    let anteroom = Setup::releases("--dir one --keep-warm 0").ready().await;
    let printed = anteroom.succeed("deploy --no-traffic --dir two").await;
    let private = private_address(&anteroom, 2).await;
    assert!(
        printed
            .contains(&format!("Revision 00002 is ready, with no traffic, at http://localhost:{}\n", private.port())),
        "{printed}"
    );
    assert!(ask(private, "/").await.text().starts_with("two"));
    assert_eq!([anteroom.traffic().await, hundred(&anteroom).await], ["1 100%", "one 100"]);

    assert!(anteroom.succeed("traffic 2=10").await.starts_with("00001 90%, 00002 10%\n"));
    assert_eq!(hundred(&anteroom).await, "one 90, two 10");
    anteroom.succeed("traffic 2=100").await;
    assert_eq!(hundred(&anteroom).await, "two 100");
    until("the first to stop", async || anteroom.revision(1).await["pids"][0].is_null()).await;
    assert!(anteroom.succeed("traffic 00001=25%, 2=75").await.contains("Starting revision 00001"));
    assert_eq!(hundred(&anteroom).await, "one 25, two 75");
    anteroom.succeed("rollback").await;
    assert_eq!(anteroom.traffic().await, "1 100%");
    until("its port to close", async || tokio::net::TcpStream::connect(private).await.is_err()).await;
}

#[tokio::test]
async fn a_revision_with_no_traffic_stays_until_it_is_retired_or_replaced() {
    let anteroom = Setup::releases("--dir one --keep-warm 0 --min-scale 0 --scale-down-delay 10ms").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    anteroom.fail("deploy --no-traffic --dir bad", "ExitCode1").await;
    until("it to scale to zero", async || anteroom.revision(2).await["scaledToZero"] == true).await;
    let mut kept = Client::connect(private_address(&anteroom, 2).await, Version::HTTP_11).await;
    assert!(kept.fetch(get("/", &[])).await.text().starts_with("two"));

    anteroom.succeed("deploy --no-traffic --dir two").await;
    assert_eq!(kept.fetch(get("/", &[])).await.said(), "503 the app has failed: Retired\n");
    assert_eq!(anteroom.succeed("retire 4").await, "Revision 00004 is retired\n");
    for number in [2, 4] {
        until("it to stop", async || anteroom.revision(number).await["pids"][0].is_null()).await;
        assert!(anteroom.revision(number).await["url"].is_null());
    }
}

#[tokio::test]
async fn a_wrong_command_says_why_and_changes_nothing() {
    let anteroom = Setup::releases("--dir one --guard 0").ready().await;
    anteroom.fail("deploy --dir bad", "ExitCode1").await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    for (command, words) in [
        ("traffic 1=70 3=40", "add up to 110%"),
        ("traffic 1=70", "add up to 70%"),
        ("traffic 3=10 3=20", "named twice"),
        ("traffic 2=10", "revision 00002 has failed"),
        ("traffic 9=10", "there is no revision 00009"),
        ("traffic 3", "expected REVISION=PERCENT"),
        ("traffic 3=0.5", "whole percentage"),
        ("retire 1", "has 100% of the traffic"),
        ("deploy --canary 50,10", "must be above 0 and rise"),
        ("deploy --canary 10 50", "commas between"),
        ("deploy --before ./manage.py migrate", "in quotes"),
        ("deploy --canary 10", "--guard, and that is off"),
        ("deploy --canary 10 --no-traffic", "cannot be used with"),
    ] {
        anteroom.fail(command, words).await;
    }
    assert_eq!((anteroom.traffic().await.as_str(), anteroom.revision(4).await.is_null()), ("1 100%", true));
    for path in ["/traffic", "/retire?3"] {
        assert_eq!(anteroom.ask_admin(post(path, text(""))).await.status, 403);
    }

    for flags in [format!("--port {}", free_port()), "--strategy restart".into()] {
        let anteroom = Setup::releases(&format!("--dir one {flags}")).ready().await;
        anteroom.succeed("deploy --dir two").await;
        let before = anteroom.get("/").await.text();
        for command in ["deploy --no-traffic", "deploy --canary 10", "traffic 1=10"] {
            anteroom.fail(command, "cannot run twice").await;
        }
        assert_eq!(anteroom.get("/").await.text(), before);
    }
}

#[tokio::test]
async fn a_full_canary_blocks_nobody_and_when_it_dies_its_waiting_requests_go_to_the_others() {
    let anteroom = Setup::releases("--dir one --concurrency 1 --queue-depth 50").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    anteroom.succeed("traffic 2=10").await;
    let mut busy = Raw::connect(private_address(&anteroom, 2).await).await;
    busy.write("POST /hold HTTP/1.1\r\nHost: h\r\nContent-Length: 0\r\n\r\n").await;
    until("the canary to be full", async || anteroom.read("two/ledger").contains("holding")).await;
    let mut requests = Vec::new();
    for _ in 0..2 {
        requests.extend((0..50).map(|_| anteroom.send(Version::HTTP_11, post("/post", text("x")))));
        let served = || requests.iter().filter(|request| request.is_finished()).count();
        until("the others", async || {
            served() + anteroom.revision(2).await["queued"].as_u64().unwrap() as usize == requests.len()
        })
        .await;
    }
    assert_eq!(anteroom.metric(r#"revision_queue_length{revision="00002"}"#).await, 10.0);

    kill(&anteroom.revision(2).await["pids"][0].to_string(), Signal::KILL);
    for request in requests {
        assert!(request.await.unwrap().said().starts_with("200 one"));
    }
    anteroom.until_traffic("1 100%").await;
    anteroom.fail("traffic 2=10", "has failed").await;
}

#[tokio::test]
async fn the_oldest_revision_of_a_split_lends_its_share_while_it_restarts() {
    let anteroom = Setup::releases("--dir one").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    anteroom.succeed("traffic 2=10").await;
    anteroom.write("one/script", "gate one");
    kill(&anteroom.revision(1).await["pids"][0].to_string(), Signal::KILL);
    anteroom.until_traffic("2 100%").await;
    assert_eq!(hundred(&anteroom).await, "two 100");
    anteroom.write("one/open", "");
    anteroom.until_traffic("1 90%, 2 10%").await;
}

#[tokio::test]
async fn each_revision_scales_by_its_own_requests() {
    let anteroom = Setup::releases("--dir one --concurrency 1 --max-scale 3").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    let private = private_address(&anteroom, 2).await;
    let _held = [(); 3].map(|()| tokio::spawn(ask(private, "/hold")));
    until("three replicas", async || anteroom.revision(2).await["inFlight"] == 3).await;
    assert_eq!(anteroom.revision(1).await["readyReplicas"], 1);
}

#[tokio::test]
async fn a_cookie_keeps_a_browser_on_one_replica_while_that_lasts() {
    let anteroom = Setup::releases("--dir one --sticky --min-scale 2 --keep-warm 1h").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    let with = async |cookie: &str, path: &str| {
        anteroom.send(Version::HTTP_2, get(path, &[("cookie", "a=b"), ("cookie", cookie)])).await.unwrap()
    };
    let name = format!("anteroom-{}", anteroom.address.port());
    assert!(with(&format!("{name}=00002.1"), "/").await.text().starts_with("one"));

    anteroom.succeed("traffic 2=50").await;
    let mut browsers = BTreeMap::new();
    until("a browser on each replica", async || {
        let got = anteroom.get("/").await;
        browsers.insert(cookie(&got).unwrap().to_owned(), got.text());
        browsers.len() == 4
    })
    .await;
    for (kept, answer) in &browsers {
        for _ in 0..10 {
            let got = with(kept, "/").await;
            assert_eq!((&got.text(), cookie(&got)), (answer, None));
        }
        assert!(kept.ends_with(&format!(".{}", with(kept, "/variable?ANTEROOM_REPLICA").await.text())));
    }
    anteroom.succeed("traffic 2=100").await;
    let moved = with(&format!("{name}=00001.1"), "/").await;
    assert_eq!(browsers[cookie(&moved).unwrap()], moved.text());
    assert!(moved.text().starts_with("two"));
    assert_eq!(cookie(&Setup::app("", "ok").ready().await.get("/").await), None);
}

#[tokio::test]
async fn the_status_and_the_metrics_tell_revisions_apart() {
    let anteroom = Setup::releases("--dir one --guard 0").ready().await;
    anteroom.succeed("deploy --no-traffic --dir broken").await;
    anteroom.succeed("traffic 2=20").await;
    assert_eq!(hundred(&anteroom).await, "broken 20, one 80");
    for (number, percent, errors, class) in [(1, 80, 0.0, "2xx"), (2, 20, 100.0, "5xx")] {
        let (revision, label) = (anteroom.revision(number).await, format!(r#"revision="0000{number}"}}"#));
        assert_eq!((&revision["percent"], &revision["errorPercent"]), (&percent.into(), &errors.into()));
        assert!(
            ["requestsPerSecond", "p95Ms", "memoryBytes"].iter().all(|name| revision[name].as_f64() > Some(0.0)),
            "{revision}"
        );
        for series in [
            format!(r#"responses_total{{class="{class}","#),
            "traffic_percent{".into(),
            "response_start_seconds_count{".into(),
        ] {
            assert_eq!(anteroom.metric(&format!("revision_{series}{label}")).await, f64::from(percent));
        }
    }
    let table = anteroom.succeed("status").await;
    assert!(
        table
            .lines()
            .any(|row| row.starts_with("00002") && ["20%", "100.0%", "ms", "iB"].iter().all(|cell| row.contains(cell))),
        "{table}"
    );
}

#[tokio::test]
async fn a_rollback_during_a_deploy_leaves_a_split_as_it_is() {
    let anteroom = Setup::releases("--dir one").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    anteroom.succeed("traffic 2=90").await;
    let deploying = anteroom.command("deploy --env SCRIPT=gate");
    until("it to start", async || !anteroom.revision(3).await.is_null()).await;
    assert!(anteroom.succeed("rollback").await.starts_with("00001 10%, 00002 90%\n"));
    assert_eq!((deploying.await.unwrap().0, anteroom.traffic().await.as_str()), (1, "1 10%, 2 90%"));
}
