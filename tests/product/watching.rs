//! `--watch`.

use crate::support::*;

async fn until_serving(anteroom: &Anteroom, name: &str) {
    until(name, async || anteroom.get("/").await.text().starts_with(name)).await;
}

fn deploys(anteroom: &Anteroom) -> Vec<String> {
    anteroom
        .log()
        .lines()
        .filter_map(|line| Some(line.strip_prefix("anteroom: ")?.strip_suffix(" changed; deploying")?.into()))
        .collect()
}

#[tokio::test]
async fn an_edit_deploys_and_a_bad_one_leaves_the_last_good_version() {
    let anteroom = Setup::app("--watch script", "ok first").ready().await;
    anteroom.write("script", "crash");
    anteroom.until_logged("revision 00002 failed").await;
    assert!(anteroom.get("/").await.text().starts_with("first"));
    anteroom.write("script", "ok third");
    until_serving(&anteroom, "third").await;
    assert_eq!(deploys(&anteroom), ["script", "script"]);
}

#[tokio::test]
async fn ignored_files_and_the_apps_own_writes_deploy_nothing() {
    if is_portable() {
        // It cannot see which files the app has open.
        return;
    }
    let app = r#"exec 3>>journal.txt; echo $$ >&3; echo $$ > app.log; mkdir -p cache; echo $$ > cache/$$.json; sleep 0.3; exec "$APP""#;
    let anteroom = Setup::shell("--watch .", app).file(".gitignore", "/build\r\nledger\r\nscript\r\n").ready().await;
    for folder in ["build", "node_modules", "src/deep"] {
        std::fs::create_dir_all(anteroom.folder.path().join(folder)).unwrap();
    }
    for round in 1..=3 {
        anteroom.write("script", &format!("ok round{round}"));
        for file in ["build/out.js", "node_modules/a.js", "src/deep/main.js"] {
            anteroom.write(file, &round.to_string());
        }
        until_serving(&anteroom, &format!("round{round}")).await;
    }
    assert_eq!(deploys(&anteroom), ["src/deep/main.js"; 3]);
}

#[tokio::test]
async fn anterooms_own_output_deploys_nothing() {
    let setup = Setup::shell("--watch .", r#"echo $$; exec "$APP""#).file(".gitignore", "ledger").file("script", "ok");
    let anteroom = setup.through("sh", &["-c", r#"exec "$@" > output.txt"#, "-"]).ready().await;
    for round in 1..=3 {
        anteroom.write("script", &format!("ok round{round}"));
        assert!(navigate(&anteroom).await.said().starts_with(&format!("200 round{round}")));
    }
    assert_eq!(deploys(&anteroom), ["script"; 3]);
}

#[tokio::test]
async fn a_server_that_reloads_itself_is_left_alone() {
    let anteroom =
        Setup::run("--watch main.js -- sh ./nodemon").file("nodemon", r#""$APP"; true"#).env("APP", &test_app());
    let anteroom = anteroom.file("main.js", "").ready().await;
    anteroom.write("main.js", "edited");
    anteroom.until_logged("nodemon reloads by itself").await;
    assert_eq!(anteroom.status().await["revisions"].as_array().unwrap().len(), 1);
}

async fn navigate(anteroom: &Anteroom) -> Got {
    anteroom.send(Version::HTTP_11, get("/", &[("accept", "text/html")])).await.unwrap()
}

#[tokio::test]
async fn a_browser_never_gets_an_older_version_than_the_last_save() {
    let anteroom = Setup::app("--watch script --show-output", "ok first").ready().await;
    for round in 0..5 {
        anteroom.write("script", &format!("ok round{round}"));
        assert!(navigate(&anteroom).await.said().starts_with(&format!("200 round{round}")));
    }
    anteroom.write("script", "crash");
    let page = navigate(&anteroom).await;
    assert!(
        page.status == 503 && page.text().contains("SyntaxError") && page.text().contains("on-recovery"),
        "{page:?}"
    );
    assert!(anteroom.get("/").await.said().starts_with("200 round4"));

    let poll = async || anteroom.send(Version::HTTP_11, get("/", &[("anteroom-poll", "1")])).await.unwrap().status;
    assert_eq!(poll().await, 503);
    anteroom.write("script", "ok repaired");
    until("the page to be told", async || poll().await == 204).await;
    assert!(navigate(&anteroom).await.said().starts_with("200 repaired"));
}

/// Its name is what the file held when it started.
fn reading(file: &str) -> Setup {
    Setup::shell("--watch web", &format!(r#"SCRIPT="ok $(cat {file})"; export SCRIPT; echo >> starts; until [ -e go ]; do sleep 0.01; done; exec "$APP""#)).file("go", "")
}

#[tokio::test]
async fn saves_that_fall_into_starts_are_not_lost() {
    let anteroom = reading("web/home.ejs").file("web/home.ejs", "zero").ready().await;
    std::fs::remove_file(anteroom.folder.path().join("go")).unwrap();
    for (starts, text) in (2..).zip(["one", "two", "three", "four"]) {
        anteroom.write("web/home.ejs", text);
        until(text, async || anteroom.read("starts").len() == starts).await;
    }
    anteroom.write("go", "");
    until_serving(&anteroom, "four").await;
    anteroom.write("web/home.ejs", "five");
    assert!(navigate(&anteroom).await.text().starts_with("five"));
}

#[tokio::test]
async fn an_app_that_writes_at_each_start_ends_up_left_alone() {
    let anteroom =
        Setup::shell("--watch web", r#"echo $$ > web/state.json; exec "$APP""#).file("web/a.js", "").ready().await;
    anteroom.until_logged("state.json at each start").await;
    let before = deploys(&anteroom).len();
    anteroom.write("web/a.js", "edited");
    for _ in 0..2 {
        assert_eq!(navigate(&anteroom).await.status, 200);
    }
    assert_eq!(deploys(&anteroom)[before..], ["a.js"]);
}

#[tokio::test]
async fn links_are_followed_without_cycling() {
    let setup =
        reading("shared/v.js other/w.js").file("shared/v.js", "a").file("other/w.js", "b").file("web/main.js", "");
    let links = [
        ("web/shared", "../shared"),
        ("web/w.js", "../other/w.js"),
        ("shared/back", "../web"),
        ("web/up", ".."),
        ("web/none", "none"),
    ];
    let anteroom = links.iter().fold(setup, |setup, (name, target)| setup.link(name, target)).ready().await;
    for (file, expected) in [("shared/v.js", "xb"), ("other/w.js", "xx")] {
        anteroom.write(file, "x");
        until_serving(&anteroom, expected).await;
    }
    assert_eq!(deploys(&anteroom), ["shared/v.js", "w.js"]);
}

#[tokio::test]
async fn the_env_file_is_watched_though_it_is_ignored_and_also_beside_a_reloader() {
    for (flags, file) in
        [("--watch web", "tmp/app.env"), ("--watch . --watch .env", ".env"), ("--watch web --poll", ".env")]
    {
        for program in ["start", "nodemon"] {
            let setup = Setup::run(&format!("{flags} --env-file {file} -- sh {program}")).env("APP", &test_app());
            let setup = setup.file(program, r#""$APP"; true"#).file(".gitignore", "*env\nledger").file("web/a.js", "");
            let anteroom = setup.file(file, "SCRIPT='ok old'").ready().await;
            anteroom.write(file, "SCRIPT='ok new'");
            until_serving(&anteroom, "new").await;
            assert_eq!(deploys(&anteroom).len(), 1);
        }
    }
}

/// The folder's watch gets no event for a write through a hard link in another folder.
#[tokio::test]
async fn polling_finds_a_save_that_sends_no_event() {
    let setup = reading("web/a.js").env("ANTEROOM_POLL", "1").file("web/a.js", "zero");
    let elsewhere = setup.folder.path().join("elsewhere");
    std::fs::hard_link(setup.folder.path().join("web/a.js"), &elsewhere).unwrap();
    let anteroom = setup.ready().await;
    anteroom.get("/").await;
    std::fs::write(&elsewhere, "one").unwrap();
    until_serving(&anteroom, "one").await;
    std::fs::write(&elsewhere, "the-next").unwrap();
    assert!(navigate(&anteroom).await.text().starts_with("the-next"));
}

#[tokio::test]
async fn a_failed_save_comes_first_in_status_and_list_until_it_is_mended() {
    let anteroom = Setup::app("--watch script", "ok first").ready().await;
    let list = async || {
        let mut command = anteroom.client_command();
        command.arg("list").env("XDG_RUNTIME_DIR", anteroom.folder.path());
        finish(command).await.1
    };
    anteroom.write("script", "crash");
    until("the failure", async || anteroom.status().await["failedSave"]["revision"] == "00002").await;
    let status = anteroom.succeed("status").await;
    assert!(status.starts_with("The last save failed (revision 00002, ExitCode1)"), "{status}");
    assert!(status.find("SyntaxError") < status.find("Ready") && status.matches("SyntaxError").count() == 1);
    assert!(!status.contains("Container failed") && list().await.contains(" SaveFailed:ExitCode1 "), "{status}");

    anteroom.write("script", "ok mended");
    until_serving(&anteroom, "mended").await;
    assert!(anteroom.succeed("status").await.starts_with("ContainerHealthy") && list().await.contains(" Ready "));
}

#[tokio::test]
async fn a_save_that_cannot_be_deployed_has_failed_too_and_a_deploy_by_hand_is_no_save() {
    let anteroom = Setup::app("--watch script --env-file env", "ok first").file("env", "A=1").ready().await;
    anteroom.fail("deploy --no-traffic -- false", "ExitCode1").await;
    assert!(anteroom.status().await["failedSave"].is_null() && navigate(&anteroom).await.status == 200);

    anteroom.write("env", "A=\"secret");
    let page = navigate(&anteroom).await;
    assert!(page.status == 503 && page.text().contains("cannot be deployed") && !page.text().contains("line 1"));
    let status = anteroom.succeed("status").await;
    assert!(status.starts_with("The last save failed (RevisionFailed)") && status.contains("line 1"), "{status}");
    anteroom.write("env", "SCRIPT='ok mended'");
    assert!(navigate(&anteroom).await.said().starts_with("200 mended"));
}

#[tokio::test]
async fn an_env_file_that_is_saved_during_the_deploy_that_names_it_is_deployed_again() {
    for flags in ["--watch script", "--watch script --poll"] {
        let setup = Setup::app(flags, "ok").file("other/b.env", "SCRIPT='ok named'");
        let anteroom = setup.file("save", "echo \"SCRIPT='ok saved'\" > other/b.env").ready().await;
        anteroom.succeed("deploy --env-file other/b.env --before sh<save").await;
        until_serving(&anteroom, "saved").await;
        assert_eq!(deploys(&anteroom), ["b.env"]);
    }
}

#[tokio::test]
async fn an_env_file_that_a_deploy_names_is_watched_from_then_on() {
    for flags in ["--watch script", "--watch script --poll"] {
        let anteroom = Setup::app(flags, "ok").file("other/b.env", "SCRIPT='ok named'").ready().await;
        anteroom.succeed("deploy --env-file other/b.env").await;
        assert!(navigate(&anteroom).await.text().starts_with("named") && deploys(&anteroom).is_empty());
        anteroom.write("other/b.env", "SCRIPT='ok saved'");
        until_serving(&anteroom, "saved").await;
    }
}
