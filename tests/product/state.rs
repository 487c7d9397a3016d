//! What outlasts a restart.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use rustix::process::Signal;

use crate::{support::*, traffic::private_address};

const STATE: &str = "state/anteroom.json";

async fn reason(anteroom: &Anteroom, revision: usize) -> String {
    anteroom.revision(revision).await["conditions"][1]["reason"].as_str().unwrap_or_default().into()
}

#[tokio::test]
async fn a_restart_brings_back_the_shares_the_variables_and_the_way_back() {
    for signal in [Signal::KILL, Signal::TERM] {
        let setup = Setup::releases("--dir current").env("STATE_DIRECTORY", "state:other");
        let mut anteroom = setup.ready().await;
        assert!(!anteroom.succeed("deploy --env A=1").await.contains("lasts until"));
        anteroom.switch("bad");
        anteroom.fail("deploy", "ExitCode1").await;
        anteroom.succeed("deploy --no-traffic --dir two").await;
        anteroom.succeed("traffic 4=10").await;
        anteroom.succeed("deploy --no-traffic --dir broken").await;
        anteroom.restart(signal).await;

        anteroom.until_logged("anteroom.json: 00002 90% in ").await;
        assert_eq!([anteroom.traffic().await, reason(&anteroom, 3).await], ["2 90%, 4 10%", "ExitCode1"]);
        assert_eq!(anteroom.get("/variable?A").await.text(), "1");
        until("the guard", async || anteroom.revision(4).await["guardSeconds"].is_number()).await;
        let mut tester = Client::connect(private_address(&anteroom, 5).await, Version::HTTP_11).await;
        assert!(tester.fetch(get("/", &[])).await.text().starts_with("broken"));
        for expected in ["2 100%", "1 100%"] {
            anteroom.succeed("rollback").await;
            anteroom.restart(signal).await;
            assert_eq!(anteroom.traffic().await, expected);
        }
        assert!(anteroom.succeed("deploy --dir two").await.contains("Revision 00006 has"));
        assert_eq!(anteroom.folder.path().join(STATE).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test]
async fn a_release_that_was_rolled_back_or_failed_by_the_guard_stays_away() {
    let mut anteroom = Setup::releases("--dir current --state state").ready().await;
    anteroom.switch("two");
    anteroom.succeed("deploy").await;
    anteroom.succeed("rollback").await;
    anteroom.restart(Signal::KILL).await;
    assert_eq!(anteroom.serving().await, "one");
    anteroom.fail("deploy --env X=1", "was rolled back").await;

    // A restart is no way around the guard, whether it makes the deploy or interrupts it.
    anteroom.switch("broken");
    for _ in 0..2 {
        anteroom.restart(Signal::TERM).await;
        assert_eq!(anteroom.traffic().await, "3 100%");
    }
    until("the guard's verdict", async || anteroom.get(&format!("/{}", fastrand::u8(..))).await.status == 200).await;
    anteroom.restart(Signal::TERM).await;
    assert_eq!([anteroom.serving().await, reason(&anteroom, 3).await], ["one", "ErrorRateExceeded"]);
}

#[tokio::test]
async fn a_run_line_that_names_something_new_is_a_deploy_with_the_stored_revision_to_fall_back_on() {
    let flags = format!("--dir current --state state --env-file env --port {}", free_port());
    let mut anteroom = Setup::releases(&flags).file("env", "B=old").ready().await;
    anteroom.succeed("deploy --env A=kept").await;
    let seen = async |anteroom: &Anteroom| {
        let values = ["A", "B", "C"].map(async |name| anteroom.get(&format!("/variable?{name}")).await.text());
        format!(
            "{} {} {}",
            anteroom.traffic().await,
            anteroom.serving().await,
            futures_util::future::join_all(values).await.join(" ")
        )
    };
    anteroom.switch("bad");
    for _ in 0..2 {
        anteroom.restart(Signal::TERM).await;
        assert_eq!(seen(&anteroom).await, "2 100% one kept old unset");
    }
    assert_eq!((reason(&anteroom, 3).await.as_str(), anteroom.read("bad/ledger").lines().count()), ("ExitCode1", 1));

    anteroom.switch("two");
    anteroom.restart(Signal::TERM).await;
    assert_eq!(seen(&anteroom).await, "4 100% two kept old unset");
    anteroom.write("env", "B=new");
    anteroom.command.env("ANTEROOM_ENV", "C=line");
    anteroom.restart(Signal::TERM).await;
    assert_eq!(seen(&anteroom).await, "5 100% two kept new line");
    anteroom.switch("cleaned-up");
    for (variable, expected) in [("C=line", "5 100% two kept new line"), ("C=edited", "6 100% two kept new edited")] {
        anteroom.command.env("ANTEROOM_ENV", variable);
        anteroom.restart(Signal::TERM).await;
        assert_eq!(seen(&anteroom).await, expected);
    }

    anteroom.switch("one");
    anteroom.command.env("ANTEROOM_FRESH", "true");
    anteroom.restart(Signal::TERM).await;
    assert_eq!(seen(&anteroom).await, "1 100% one unset new edited");
}

#[tokio::test]
async fn a_file_that_is_damaged_newer_or_in_use_is_named_and_left_alone() {
    let mut anteroom = Setup::releases("--dir one --state state").ready().await;
    let folder = anteroom.folder.path().join("state");
    let mut second = Setup::app(&format!("--state {}", folder.display()), "ok").spawn();
    assert!(
        second.exit_code().await == Some(1) && second.log().contains("another anteroom has it"),
        "{}",
        second.log()
    );

    anteroom.end(Signal::TERM).await;
    let whole = anteroom.read(STATE);
    for (text, words) in
        [("", "it is damaged"), (&whole[..200], "it is damaged"), (r#"{"format": 2}"#, "it has format 2")]
    {
        anteroom.write(STATE, text);
        let logged = anteroom.log().len();
        anteroom.spawn_again();
        assert_eq!((anteroom.exit_code().await, anteroom.read(STATE).as_str()), (Some(1), text));
        assert!(anteroom.log()[logged..].contains(&format!("{STATE}: {words}")), "{}", anteroom.log());
    }
    assert_eq!(anteroom.read("one/ledger").lines().count(), 1);
}

#[tokio::test]
async fn a_disk_that_takes_no_write_fails_commands_and_neither_traffic_nor_its_safety() {
    let mut anteroom = Setup::releases("--dir one --state state").file("slow/script", "gate slow").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    anteroom.succeed("traffic 2=10").await;
    let deploying = anteroom.command("deploy --dir slow");
    until("it to start", async || anteroom.read("slow/ledger").contains("start")).await;
    // Not even root can make a file where a folder is.
    let obstacle = anteroom.folder.path().join("state/anteroom.json.new");
    until("the obstacle", async || fs::create_dir(&obstacle).is_ok()).await;
    anteroom.write("slow/open", "");
    let (code, printed) = deploying.await.unwrap();
    assert!(code == 1 && printed.contains("cannot be stored: cannot write "), "{printed}");
    for command in ["deploy", "traffic 2=50", "rollback", "status"] {
        assert!(anteroom.command(command).await.unwrap().1.contains(STATE), "{command}");
    }
    assert_eq!((anteroom.traffic().await.as_str(), anteroom.revision(4).await.is_null()), ("1 90%, 2 10%", true));
    kill(&anteroom.revision(2).await["pids"][0].to_string(), Signal::KILL);
    anteroom.until_traffic("1 100%").await;

    fs::remove_dir(obstacle).unwrap();
    anteroom.until_logged("is up to date again").await;
    anteroom.restart(Signal::KILL).await;
    assert_eq!(anteroom.traffic().await, "1 100%");
}

#[tokio::test]
async fn whatever_was_answered_before_a_kill_is_there_after_it() {
    let (mut anteroom, mut rng) =
        (Setup::releases("--dir one --state state --keep-warm 0").ready().await, fastrand::Rng::with_seed(1));
    let (mut sent, mut answered) = (0, 0);
    for _ in 0..15 {
        let (pid, pause) = (anteroom.pid(), Duration::from_millis(rng.u64(0..150)));
        let deploying = async {
            sent += 1;
            while anteroom.command(&format!("deploy --env N={sent}")).await.unwrap().0 == 0 {
                (answered, sent) = (sent, sent + 1);
            }
        };
        let killing = async {
            tokio::time::sleep(pause).await;
            kill(&pid, Signal::KILL);
        };
        tokio::join!(deploying, killing);
        anteroom.exit_code().await;
        anteroom.start_again().await;
        let found = anteroom.get("/variable?N").await.text().parse().unwrap_or(0);
        assert!([answered, sent].contains(&found), "{found}, after {answered} was answered and {sent} sent");
        answered = found;
    }
}

#[tokio::test]
async fn a_state_folder_below_a_watched_one_causes_no_deploy_and_a_test_run_inherits_none() {
    let anteroom =
        Setup::app("--watch . --state state", "ok first").file(".ignore", "ledger\nanteroom/\n").ready().await;
    anteroom.succeed("deploy").await;
    let page = anteroom.send(Version::HTTP_11, get("/", &[("accept", "text/html")])).await.unwrap();
    assert!(page.status == 200 && !anteroom.log().contains("changed; deploying"), "{}", anteroom.log());

    let mut testing = Setup::app("--then true", "ok").env("STATE_DIRECTORY", "state").spawn();
    assert_eq!((testing.exit_code().await, testing.read(STATE)), (Some(0), String::new()));
}

#[tokio::test]
async fn a_split_is_not_resumed_on_one_port() {
    let mut anteroom = Setup::releases("--dir one --state state").ready().await;
    anteroom.succeed("deploy --no-traffic --dir two").await;
    anteroom.succeed("traffic 2=10").await;
    anteroom.command.env("ANTEROOM_PORT", free_port().to_string());
    anteroom.restart(Signal::TERM).await;
    assert_eq!([anteroom.traffic().await, reason(&anteroom, 2).await], ["1 100%", "Retired"]);
}
