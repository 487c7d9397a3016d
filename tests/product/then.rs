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
async fn a_crash_during_passing_tests_fails_the_run() {
    let mut anteroom = then(WAIT, "ok").ready().await;
    until_testing(&anteroom).await;
    anteroom.get("/exit?5").await;
    assert_eq!(anteroom.get("/").await.status, 200);
    anteroom.write("passed", "");
    assert_eq!(anteroom.exit_code().await, Some(1));
    assert!(
        anteroom.log().trim_end().ends_with("the app crashed while --then ran: ExitCode5: the app exited with code 5")
    );
}

#[tokio::test]
async fn a_crash_at_the_very_end_counts_and_failed_tests_keep_their_code() {
    let crash = r#"pid=$(sed -n 's/start //p' ledger); kill -9 "$pid"; while kill -0 "$pid"; do :; done 2>/dev/null"#;
    for (code, expected) in [(0, 1), (7, 7)] {
        let mut anteroom = then(&format!("{crash}; exit {code}"), "ok").spawn();
        assert_eq!(anteroom.exit_code().await, Some(expected));
        assert!(anteroom.log().contains("the app crashed while --then ran: ExitCode137"), "{}", anteroom.log());
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_crash_just_after_the_last_answer_counts_also_behind_a_wrapper() {
    let ask = r#"exec 3<>/dev/tcp/127.0.0.1/${ANTEROOM_URL##*:}; printf "GET /answer-and-exit HTTP/1.0\r\n\r\n" >&3; cat <&3"#;
    let setup = Setup::run("--then").args(&["bash ask", "--", "sh", "-c", r#""$APP"; sleep 0.4; exit 6"#]);
    let mut anteroom = setup.file("ask", ask).env("APP", &test_app()).spawn();
    assert_eq!(anteroom.exit_code().await, Some(1));
    assert!(anteroom.log().contains("the app crashed while --then ran: ExitCode6"), "{}", anteroom.log());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_apps_input_stays_open() {
    // The read ends by its timeout, with a code above 128, unless the input has ended.
    let app = r#"read -t 0.05; [ $? -gt 128 ] && exec "$APP""#;
    let setup = Setup::run("--then true -- bash -c").args(&[app]);
    assert_eq!(setup.env("APP", &test_app()).spawn().exit_code().await, Some(0));
}

#[tokio::test]
async fn tests_that_are_interrupted_are_ended_and_have_not_passed() {
    let mut anteroom = then(&format!("trap 'touch cleaned; exit' TERM; {WAIT}"), "ok").ready().await;
    let script = until_testing(&anteroom).await;
    anteroom.signal(Signal::INT);
    assert_eq!((anteroom.exit_code().await, is_alive(&script)), (Some(130), false));
    assert!(anteroom.folder.path().join("cleaned").exists());
}
