//! Revisions that remember their folder, command and variables.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;

use crate::support::*;

fn releases(flags: &str) -> Setup {
    let setup = Setup::run(flags).file("one/script", "ok one").file("two/script", "ok two").file("bad/script", "crash");
    setup.link("current", "one").args(&["--", &test_app()])
}

fn switch(anteroom: &Anteroom, release: &str) {
    fs::remove_file(anteroom.folder.path().join("current")).unwrap();
    std::os::unix::fs::symlink(release, anteroom.folder.path().join("current")).unwrap();
}

async fn serving(anteroom: &Anteroom) -> String {
    anteroom.get("/").await.text().split(' ').next().unwrap().into()
}

async fn after_a_crash(anteroom: &Anteroom) -> String {
    let (restarts, answer) = (anteroom.metric("restarts_total").await, anteroom.get("/").await.text());
    kill(answer.split_once(' ').unwrap().1, Signal::KILL);
    anteroom.until_metric("restarts_total", restarts as usize + 1).await;
    serving(anteroom).await
}

#[tokio::test]
async fn a_deploy_follows_the_symlink_anew_and_a_restart_never_does() {
    let from_inside = releases("--keep-warm 0").through("sh", &["-c", r#"cd current && exec "$0" "$@""#]);
    for setup in [releases("--keep-warm 0 --dir current"), from_inside] {
        let anteroom = setup.ready().await;
        switch(&anteroom, "bad");
        assert_eq!((anteroom.command("deploy").await.unwrap().0, after_a_crash(&anteroom).await.as_str()), (1, "one"));
        switch(&anteroom, "two");
        anteroom.succeed("deploy").await;
        assert_eq!(serving(&anteroom).await, "two");
        until("the first to stop", async || !anteroom.status().await["revisions"][0]["pids"][0].is_number()).await;
        let printed = anteroom.succeed("rollback").await;
        assert!(printed.contains("Starting revision 00001") && !printed.contains("warning"), "{printed}");
        assert_eq!([serving(&anteroom).await, after_a_crash(&anteroom).await], ["one", "one"]);
        anteroom.succeed("rollback 3").await;
        assert_eq!(serving(&anteroom).await, "two");
    }
}

#[tokio::test]
async fn what_is_not_given_is_inherited_and_no_value_is_ever_shown() {
    let setup = releases("--dir one --env A=hunter1 --env-file first --log-level debug");
    let anteroom = setup.file("first", "A=lost\nB=hunter2\n").file("second", "\u{feff}B='hunter 3'\r\n").ready().await;
    let variables = async || [anteroom.get("/variable?A").await.text(), anteroom.get("/variable?B").await.text()];
    assert_eq!(variables().await, ["hunter1", "hunter2"]);
    let mut printed = anteroom.succeed(&format!("deploy --env-file second --dir two -- env C=c {}", test_app())).await;
    assert_eq!(anteroom.command("deploy --env A=hunter4 --dir bad").await.unwrap().0, 1);
    printed += &anteroom.succeed("deploy").await;
    assert_eq!((variables().await, serving(&anteroom).await), (["hunter1".into(), "hunter 3".into()], "two".into()));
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
    let setup = releases("--dir one --env-file first --env C=flag");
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
    let setup = releases("--dir one --env-file env --env URL=http://h:${PORT:-80}/$PORT").file("env", file);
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
    let anteroom = releases("--dir one").ready().await;
    let socket = std::path::PathBuf::from(anteroom.status().await["controlSocket"].as_str().unwrap());
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&socket), mode(socket.parent().unwrap())), (0o600, 0o700));
    let body = text(r#"{"deploy": {"folder": "two", "command": ["false"], "variables": {}}}"#);
    assert_eq!(anteroom.ask_admin(post("/deploy?dir=two", body)).await.status, 200);
    assert_eq!(serving(&anteroom).await, "one");

    fs::remove_file(socket).unwrap();
    let (code, printed) = anteroom.command("deploy --dir two").await.unwrap();
    assert!(code == 2 && printed.contains("control socket"), "{printed}");
    anteroom.succeed("deploy").await;
    anteroom.succeed("rollback").await;
}

#[tokio::test]
async fn wrong_input_leaves_the_routed_revision_alone_even_if_it_would_have_to_stop_first() {
    let setup = releases(&format!("--dir one --port {}", free_port()));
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
    let anteroom = releases(&format!("--dir one --port {}", free_port())).ready().await;
    assert_eq!(anteroom.command("deploy --dir bad").await.unwrap().0, 1);
    assert_eq!(anteroom.ask_admin(post("/rollback", text(""))).await.status, 200);
    assert_eq!(serving(&anteroom).await, "one");
    assert_eq!(anteroom.ask_admin(post("/rollback", text(""))).await.status, 409);
}

#[tokio::test]
async fn a_rollback_that_fails_to_start_changes_nothing() {
    let anteroom = releases("--dir one --keep-warm 0").ready().await;
    anteroom.succeed("deploy --dir two").await;
    anteroom.write("one/script", "crash");
    let (code, printed) = anteroom.command("rollback").await.unwrap();
    assert!(code == 1 && printed.contains("ExitCode1"), "{printed}");
    assert_eq!(serving(&anteroom).await, "two");
}

#[tokio::test]
async fn waiting_ends_with_a_failure_that_no_restart_will_mend() {
    for setup in [Setup::run("-- ./missing"), Setup::app("--progress-deadline 100ms", "gate")] {
        let anteroom = setup.start().await;
        assert_eq!(anteroom.command("status --wait 1h").await.unwrap().0, 1);
    }
}
