//! Revisions that remember their folder, command and variables.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;

use crate::support::*;

async fn after_a_crash(anteroom: &Anteroom) -> String {
    let (restarts, answer) = (anteroom.metric("restarts_total").await, anteroom.get("/").await.text());
    kill(answer.split_once(' ').unwrap().1, Signal::KILL);
    anteroom.until_metric("restarts_total", restarts as usize + 1).await;
    anteroom.serving().await
}

#[tokio::test]
async fn a_deploy_follows_the_symlink_anew_and_a_restart_never_does() {
    let from_inside = Setup::releases("--keep-warm 0").through("sh", &["-c", r#"cd current && exec "$0" "$@""#]);
    for setup in [Setup::releases("--keep-warm 0 --dir current"), from_inside] {
        let anteroom = setup.ready().await;
        anteroom.switch("bad");
        assert_eq!((anteroom.command("deploy").await.unwrap().0, after_a_crash(&anteroom).await.as_str()), (1, "one"));
        anteroom.switch("two");
        anteroom.succeed("deploy").await;
        assert_eq!(anteroom.serving().await, "two");
        until("the first to stop", async || !anteroom.status().await["revisions"][0]["pids"][0].is_number()).await;
        let printed = anteroom.succeed("rollback").await;
        assert!(printed.contains("Starting revision 00001") && !printed.contains("warning"), "{printed}");
        assert_eq!([anteroom.serving().await, after_a_crash(&anteroom).await], ["one", "one"]);
        anteroom.succeed("rollback 3").await;
        assert_eq!(anteroom.serving().await, "two");
    }
}

#[tokio::test]
async fn what_is_not_given_is_inherited_and_no_value_is_ever_shown() {
    let setup = Setup::releases("--dir one --env A=hunter1 --env-file first --log-level debug");
    let anteroom = setup.file("first", "A=lost\nB=hunter2\n").file("second", "\u{feff}B='hunter 3'\r\n").ready().await;
    let variables = async || [anteroom.get("/variable?A").await.text(), anteroom.get("/variable?B").await.text()];
    assert_eq!(variables().await, ["hunter1", "hunter2"]);
    let mut printed = anteroom.succeed(&format!("deploy --env-file second --dir two -- env C=c {}", test_app())).await;
    assert_eq!(anteroom.command("deploy --env A=hunter4 --dir bad").await.unwrap().0, 1);
    printed += &anteroom.succeed("deploy").await;
    assert_eq!((variables().await, anteroom.serving().await), (["hunter1".into(), "hunter 3".into()], "two".into()));
    assert_eq!(anteroom.get("/variable?C").await.text(), "c");

    let (table, pid) = (anteroom.succeed("status").await, anteroom.get("/").await.text().replace("two ", ""));
    let row = table.lines().find(|line| line.starts_with("00004")).unwrap();
    assert!(
        ["100%", &pid, "/two", "env C=c"].iter().all(|cell| row.contains(cell)) && table.contains("http://localhost:"),
        "{table}"
    );
    assert!(![printed, table, anteroom.status().await.to_string(), anteroom.log()].concat().contains("hunter"));
    let proxied = anteroom.ask_admin(get("/status", &[("x-forwarded-for", "192.0.2.1")])).await.text();
    assert!(proxied.contains("pids") && !proxied.contains("C=c"), "{proxied}");
}

#[tokio::test]
async fn an_env_file_that_is_named_again_replaces_what_it_set_before() {
    let setup = Setup::releases("--dir one --env-file first --env C=flag");
    let anteroom = setup.file("first", "A=old\nB=old\nC=old\n").file("second", "D=other\n").ready().await;
    anteroom.succeed("deploy --env-file second").await;
    let variables = async || {
        let values = ["A", "B", "C", "D"].map(async |name| anteroom.get(&format!("/variable?{name}")).await.text());
        futures_util::future::join_all(values).await
    };
    assert_eq!(variables().await, ["old", "old", "flag", "other"]);
    anteroom.write("first", "A=new\n");
    anteroom.succeed("deploy --env-file ./first").await;
    assert_eq!(variables().await, ["new", "unset", "flag", "other"]);
}

#[tokio::test]
async fn each_replica_gets_its_own_port_in_its_variables_and_an_unset_name_is_named() {
    let file = "WORKERS=4  # don't raise this\nLISTEN=127.0.0.1:${PORT}\nUSER=shop\nDSN=${USER}@${DB_HOST:-localhost}${TYPO}\n";
    let setup = Setup::releases("--dir one --env-file env --env URL=http://h:${PORT:-80}/$PORT").file("env", file);
    let anteroom = setup.env("USER", "shell").ready().await;
    let variable = async |name: &str| anteroom.get(&format!("/variable?{name}")).await.text();
    let warning = "warning: --env-file env: line 4 uses TYPO, which is not set";
    anteroom.until_logged(warning).await;
    for deploy in ["deploy", "deploy --env-file env"] {
        assert_eq!(anteroom.succeed(deploy).await.contains(warning), deploy != "deploy");
        let port = variable("PORT").await;
        assert_eq!(
            [variable("WORKERS").await, variable("LISTEN").await, variable("DSN").await, variable("URL").await],
            ["4", &format!("127.0.0.1:{port}"), "shop@localhost", &format!("http://h:{port}/$PORT")]
        );
    }
}

#[tokio::test]
async fn arguments_go_only_by_a_socket_that_is_its_owners_alone() {
    let anteroom = Setup::releases("--dir one").ready().await;
    let socket = std::path::PathBuf::from(anteroom.status().await["controlSocket"].as_str().unwrap());
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&socket), mode(socket.parent().unwrap())), (0o600, 0o700));
    let body = text(r#"{"deploy": {"folder": "two", "command": ["false"], "variables": {}}}"#);
    assert_eq!(anteroom.ask_admin(post("/deploy?dir=two", body)).await.status, 200);
    assert_eq!(anteroom.serving().await, "one");

    fs::remove_file(socket).unwrap();
    let (code, printed) = anteroom.command("deploy --dir two").await.unwrap();
    assert!(code == 2 && printed.contains("control socket"), "{printed}");
    anteroom.succeed("deploy").await;
    anteroom.succeed("rollback").await;
}

#[tokio::test]
async fn wrong_input_leaves_the_routed_revision_alone_even_if_it_would_have_to_stop_first() {
    let setup = Setup::releases(&format!("--dir one --port {}", free_port()));
    let anteroom = setup.file("env", "A=1\ntop secret\n").ready().await;
    anteroom.succeed("deploy --dir two").await;
    fs::remove_dir_all(anteroom.folder.path().join("one")).unwrap();
    let before = anteroom.get("/").await.text();
    for (command, words) in [
        ("deploy --dir nowhere", "nowhere: No such file"),
        ("deploy --dir env", "env is not a folder"),
        ("deploy --env-file env", "line 2 is not NAME=VALUE"),
        ("deploy --env-file nowhere", "--env-file nowhere: No such file"),
        ("deploy --env secret", "expected NAME=VALUE"),
        ("deploy -- ./typo", "./typo was not found"),
        ("rollback", "one: No such file"),
        ("rollback 9", "there is no revision 00009"),
        ("rollback latest", "expected a revision's number"),
    ] {
        let (code, printed) = anteroom.command(command).await.unwrap();
        assert!(code != 0 && printed.contains(words) && !printed.contains("secret"), "{command}: {printed}");
    }
    assert_eq!(anteroom.get("/").await.text(), before);
}

#[tokio::test]
async fn a_rollback_brings_back_a_revision_that_had_to_make_room() {
    let anteroom = Setup::releases(&format!("--dir one --port {}", free_port())).ready().await;
    assert_eq!(anteroom.command("deploy --dir bad").await.unwrap().0, 1);
    assert_eq!(anteroom.ask_admin(post("/rollback", text(""))).await.status, 200);
    assert_eq!(anteroom.serving().await, "one");
    assert_eq!(anteroom.ask_admin(post("/rollback", text(""))).await.status, 409);
}

#[tokio::test]
async fn a_rollback_that_fails_to_start_changes_nothing() {
    let anteroom = Setup::releases("--dir one --keep-warm 0").ready().await;
    anteroom.succeed("deploy --dir two").await;
    anteroom.write("one/script", "crash");
    let (code, printed) = anteroom.command("rollback").await.unwrap();
    assert!(code == 1 && printed.contains("ExitCode1"), "{printed}");
    assert_eq!(anteroom.serving().await, "two");
}

#[tokio::test]
async fn waiting_ends_with_a_failure_that_no_restart_will_mend() {
    for setup in [Setup::run("-- ./missing"), Setup::app("--progress-deadline 100ms", "gate")] {
        let anteroom = setup.start().await;
        assert_eq!(anteroom.command("status --wait 1h").await.unwrap().0, 1);
    }
}

#[tokio::test]
async fn a_symlink_that_still_names_a_rolled_back_release_is_not_followed() {
    let anteroom = Setup::releases("--dir current --keep-warm 0").ready().await;
    anteroom.switch("two");
    let (printed, two) = (anteroom.succeed("deploy").await, anteroom.folder.path().canonicalize().unwrap().join("two"));
    assert!(
        printed.contains(&format!("Folder: {}\n", two.display())) && printed.contains("lasts until anteroom exits"),
        "{printed}"
    );
    assert!(anteroom.succeed("rollback").await.contains("lasts until anteroom exits"));
    anteroom.fail("deploy --env X=1", "/two, which was rolled back or retired as revision 00002").await;
    // Also when that revision has been forgotten.
    for _ in 0..12 {
        anteroom.fail("deploy --dir bad", "ExitCode1").await;
    }
    until("it to be forgotten", async || anteroom.revision(2).await.is_null()).await;
    anteroom.fail("deploy", "--dir").await;
    assert_eq!(anteroom.serving().await, "one");
    anteroom.succeed("deploy --dir one --env X=1").await;
    anteroom.switch("broken");
    let tried = anteroom.succeed("deploy --no-traffic").await;
    assert!(tried.contains("/broken\n"), "{tried}");
    anteroom.succeed("retire 16").await;
    anteroom.fail("deploy", "retired as revision 00016").await;
    anteroom.switch("two");
    anteroom.succeed("deploy --dir current").await;
    assert_eq!(anteroom.serving().await, "two");
}

#[tokio::test]
async fn every_deploy_reads_the_env_file_again_and_a_rollback_names_what_differs() {
    let anteroom =
        Setup::releases("--dir one --env-file env").file("env", "SECRET=hunter1\nSAME=1\nOLD=1").ready().await;
    let secret = async || anteroom.get("/variable?SECRET").await.text();
    anteroom.write("env", "SECRET=hunter2\nSAME=1");
    anteroom.succeed("deploy --dir two").await;
    assert_eq!(secret().await, "hunter2");
    let printed = anteroom.succeed("rollback").await;
    assert!(printed.contains("differs now in OLD, SECRET\n") && !printed.contains("hunter"), "{printed}");
    assert_eq!(secret().await, "hunter1");
    anteroom.succeed("deploy --env X=1").await;
    assert_eq!(secret().await, "hunter2");
    anteroom.write("env", "a line of junk");
    anteroom.fail("deploy", "env: line 1 is not NAME=VALUE").await;
}

#[tokio::test]
async fn a_deploy_says_what_it_waits_for_and_ctrl_c_or_a_rollback_cancels_it() {
    for fixed_port in [String::new(), format!("--port {}", free_port())] {
        let anteroom = Setup::releases(&format!("--dir one --probe http:/ {fixed_port}")).ready().await;
        anteroom.succeed("deploy --dir two").await;
        for (number, by_rollback) in [(3, false), (4, true)] {
            let mut deploy = anteroom.launch(&["deploy", "--dir", "broken"]);
            anteroom.until_printed("Waiting: the HTTP probe answered 500").await;
            if by_rollback {
                assert!(anteroom.succeed("rollback").await.contains("Revision 00002 has the traffic"));
            } else {
                kill(&deploy.id().unwrap().to_string(), Signal::INT);
            }
            assert_eq!(
                soon("the deploy", deploy.wait()).await.unwrap().code(),
                Some(if by_rollback { 1 } else { 130 })
            );
            anteroom.until_printed(&format!("Revision 0000{number} gets no traffic: Cancelled")).await;
            assert_eq!(anteroom.serving().await, "two");
            until("its process to go", async || anteroom.revision(number).await["pids"][0].is_null()).await;
        }
    }
}

#[tokio::test]
async fn a_migration_runs_once_in_the_new_folder_before_the_old_revision_is_stopped() {
    let anteroom = Setup::releases(&format!("--dir one --env A=1 --port {}", free_port())).ready().await;
    let (before, deploy) = (anteroom.get("/").await.text(), |script| {
        anteroom.launch(&["deploy", "--dir", "two", "--env", "B=2", "--before", script])
    });
    assert_eq!(soon("the deploy", deploy("echo no such table; exit 3").wait()).await.unwrap().code(), Some(1));
    anteroom.until_printed("no such table\nRevision 00002 gets no traffic: BeforeCommandFailed: the --before command exited with code 3").await;

    let mut cancelled = deploy("echo $$ > pid; echo begun; exec sleep 600");
    anteroom.until_printed("begun").await;
    anteroom.fail("deploy", "revision 00003 is running its --before command").await;
    kill(&cancelled.id().unwrap().to_string(), Signal::INT);
    assert_eq!(soon("the deploy", cancelled.wait()).await.unwrap().code(), Some(130));
    until("the migration to stop", async || !is_alive(&anteroom.read("two/pid"))).await;
    assert_eq!((anteroom.get("/").await.text(), anteroom.read("two/ledger")), (before, String::new()));

    assert!(soon("the deploy", deploy("echo $A$B >> migrated").wait()).await.unwrap().success());
    anteroom.succeed("deploy").await;
    anteroom.succeed("rollback").await;
    assert_eq!([anteroom.serving().await, anteroom.read("two/migrated")], ["two", "12\n"]);
}
