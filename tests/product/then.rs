//! `--then`.

use rustix::process::Signal;

use crate::support::*;

fn then(script: &str, app: &str) -> Setup {
    Setup::run("--then").args(&[script, "--", &test_app()]).file("script", app)
}

const WAIT: &str = "echo $$ > testing; until [ -e passed ]; do sleep 0.01; done";

async fn until_testing(anteroom: &Anteroom) -> String {
    until("the script", async || anteroom.read("testing").ends_with('\n')).await;
    anteroom.read("testing")
}

#[tokio::test]
async fn the_script_runs_once_the_app_is_ready_and_its_code_is_anterooms() {
    let mut anteroom = then(r#"test ! -e open && echo "$ANTEROOM_URL"; exit 7"#, "gate").file("open", "").spawn();
    assert_eq!((anteroom.exit_code().await, anteroom.apps().len()), (Some(7), 0));
    assert!(anteroom.read("stdout.log").contains(&format!("http://localhost:{}\n", anteroom.address.port())));
    assert!(!anteroom.log().contains("crashed"));

    let app = App::start();
    assert_eq!(Setup::upstream(app.port, "--then").args(&["exit 9"]).spawn().exit_code().await, Some(9));
}

#[tokio::test]
async fn an_app_that_fails_to_start_ends_the_run_untested() {
    for (setup, words) in [
        (then("touch testing", "crash"), ["SyntaxError", "--then was not run: ExitCode1"]),
        (
            then("touch testing", "crash").env("ANTEROOM_RESTART", "never"),
            ["SyntaxError", "--then was not run: ExitCode1"],
        ),
        (
            Setup::run("--then").args(&["touch testing", "--", "./missing"]),
            ["not found", "was not run: RevisionFailed"],
        ),
    ] {
        let mut anteroom = setup.spawn();
        assert_eq!(anteroom.exit_code().await, Some(1));
        assert!(words.iter().all(|words| anteroom.log().contains(words)), "{}", anteroom.log());
        assert!(!anteroom.folder.path().join("testing").exists());
    }
}

#[tokio::test]
async fn a_crash_during_the_tests_is_told_at_the_end() {
    let mut anteroom = then(WAIT, "ok").ready().await;
    until_testing(&anteroom).await;
    anteroom.get("/exit?5").await;
    assert_eq!(anteroom.get("/").await.status, 200);
    anteroom.write("passed", "");
    assert_eq!(anteroom.exit_code().await, Some(0));
    assert!(
        anteroom.log().trim_end().ends_with("the app crashed while --then ran: ExitCode5: the app exited with code 5")
    );
}

#[tokio::test]
async fn tests_that_are_interrupted_are_ended_and_have_not_passed() {
    let mut anteroom = then(&format!("trap 'touch cleaned; exit' TERM; {WAIT}"), "ok").ready().await;
    let script = until_testing(&anteroom).await;
    anteroom.signal(Signal::INT);
    assert_eq!((anteroom.exit_code().await, is_alive(&script)), (Some(130), false));
    assert!(anteroom.folder.path().join("cleaned").exists());
}
