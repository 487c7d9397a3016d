//! Running the app, and saying why it died.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_slow_start_holds_requests_and_logs_no_error() {
    let anteroom = Setup::app("", "gate").start().await;
    let held = anteroom.begin("/");
    anteroom.until_metric("queue_length", 1).await;
    until("the last probe result", async || {
        anteroom.until_condition("ContainerHealthy", "Deploying").await.contains("connection refused")
    })
    .await;
    anteroom.write("open", "");
    assert_eq!(held.await.unwrap().status, 200);
    anteroom.until_logged("the app is ready after").await;
    assert!(!anteroom.log().contains("error") && !anteroom.log().contains("warning"), "{}", anteroom.log());
    until("its output", async || anteroom.read("stdout.log") == "starting gate\n").await;
}

#[tokio::test]
async fn a_failed_start_is_refused_with_its_output_until_it_is_repaired() {
    let anteroom = Setup::app("--show-output", "crash").start().await;
    let message = anteroom.until_condition("ContainerHealthy", "ExitCode1").await;
    assert!(
        message.starts_with("Container failed with: ") && message.contains("SyntaxError: Unexpected token <b>"),
        "{message}"
    );
    let got = anteroom.get("/").await;
    assert!(
        got.said().starts_with("503 the app has failed: ExitCode1") && got.text().contains("SyntaxError"),
        "{got:?}"
    );
    let (code, printed) = anteroom.command("status").await.unwrap();
    assert!(code == 1 && printed.contains("ExitCode1") && printed.contains("SyntaxError"), "{printed}");

    anteroom.write("script", "ok repaired");
    assert_eq!(anteroom.command("status --wait 60s").await.unwrap().0, 0);
    assert!(anteroom.get("/").await.said().starts_with("200 repaired"));
}

#[tokio::test]
async fn after_a_crash_requests_wait_and_false_stays_until_a_probe_passes() {
    let anteroom = Setup::app("", "ok first").ready().await;
    anteroom.write("script", "gate");
    anteroom.get("/exit?7").await;
    anteroom.until_metric("restarts_total", 1).await;
    let held = anteroom.begin("/");
    anteroom.until_metric("queue_length", 1).await;
    let status = anteroom.status().await;
    assert_eq!((&status["conditions"][0]["reason"], &status["restartCount"]), (&json!("ExitCode7"), &json!(1)));
    assert_eq!(
        [&status["lastExit"]["code"], &status["lastExit"]["signal"], &status["lastExit"]["oomKilled"]],
        [&json!(7), &json!(null), &json!(false)]
    );
    anteroom.write("open", "");
    assert_eq!(held.await.unwrap().status, 200);
    anteroom.until_condition("ContainerHealthy", "True").await;
}

#[tokio::test]
async fn each_silent_death_has_its_own_message() {
    for (setup, reason, words) in [
        (Setup::shell("", "exit 0"), "ExitCode0", "exited with no error"),
        (Setup::shell("", "exit 1"), "ExitCode1", "exited with code 1; it printed nothing"),
        (Setup::shell("", "kill -SEGV $$"), "ExitCode139", "SIGSEGV"),
        (Setup::shell("", "kill -KILL $$"), "ExitCode137", "SIGKILL"),
        (Setup::run("-- ./missing"), "RevisionFailed", "cannot start ./missing: the command"),
        (Setup::run("-- ./plain").file("plain", ""), "RevisionFailed", "not an executable file"),
    ] {
        let anteroom = setup.start().await;
        let message = anteroom.until_condition("ContainerHealthy", reason).await;
        assert!(message.contains(words), "{message}");
        assert_eq!(anteroom.get("/").await.status, 503);
    }
}

#[tokio::test]
async fn restart_never_exits_with_the_apps_code_and_leaves_a_termination_message() {
    for (script, code, ending) in
        [("seq 9999; exit 42", 42, "\n9999"), ("kill -TERM $$", 143, "printed nothing"), ("true", 0, "printed nothing")]
    {
        let mut anteroom = Setup::shell("--restart never", script).file("termination", "old").spawn();
        assert_eq!(anteroom.exit_code().await, Some(code));
        let message = anteroom.read("termination");
        assert!(message.starts_with("Container failed with: ") && message.ends_with(ending), "{message}");
    }
    assert_eq!(Setup::run("--restart never -- ./missing").spawn().exit_code().await, Some(127));
}

/// Starts one descendant that ignores SIGTERM, one that leaves the session, and one that also wipes its environment.
const STUBBORN: &str = r#"
    for start in "" setsid "env -i setsid"; do ($start sh -c 'trap "" TERM HUP; echo $$ >> pids; exec sleep 600' &); done
    exec "$APP""#;

async fn stubborn(anteroom: &Anteroom) -> Vec<String> {
    until("the descendants", async || anteroom.read("pids").lines().count() == 3).await;
    anteroom.read("pids").lines().map(String::from).chain(anteroom.ledger("start")).collect()
}

#[tokio::test]
async fn no_descendant_survives_anteroom() {
    for (stop_timeout, signals) in [
        ("100ms", &[Signal::TERM][..]),
        ("100ms", &[Signal::INT]),
        ("100ms", &[Signal::HUP]),
        ("10m", &[Signal::TERM, Signal::INT]),
    ] {
        let setup = Setup::shell(&format!("--stop-timeout {stop_timeout}"), STUBBORN);
        // Under nohup the test itself ignores SIGHUP, and anteroom would rightly inherit that.
        let mut anteroom = setup.through("env", &["--default-signal=HUP"]).ready().await;
        let pids = stubborn(&anteroom).await;
        signals.iter().for_each(|&signal| anteroom.signal(signal));
        assert_eq!(anteroom.exit_code().await, Some(signals.len() as i32 - 1));
        assert!(!pids.iter().any(|pid| is_alive(pid)), "{signals:?}");
    }
}

#[tokio::test]
async fn what_a_dead_app_left_behind_is_reaped_before_its_restart() {
    let anteroom = Setup::shell("--stop-timeout 200ms", STUBBORN).ready().await;
    let pids = stubborn(&anteroom).await;
    anteroom.get("/exit?1").await;
    anteroom.until_metric("restarts_total", 1).await;
    assert!(!pids.iter().any(|pid| is_alive(pid)));
}

#[tokio::test]
async fn user_signals_reach_the_app() {
    let anteroom =
        Setup::shell("", r#"trap 'echo got > signalled' USR1; "$APP" & while :; do wait; done"#).ready().await;
    anteroom.signal(Signal::USR1);
    until("the signal", async || anteroom.read("signalled") == "got\n").await;
}

#[tokio::test]
async fn a_port_is_found_among_the_descendants_or_named_when_it_cannot_be_used() {
    let (port, wrong, second) = (free_port(), free_port(), free_port());
    let script = format!("port {port}");
    let found = Setup::shell("", r#"sh -c '"$APP"; true'; true"#).file("script", &script).ready().await;
    assert!(found.get("/").await.said().starts_with(&format!("200 {port}")));
    drop(found);

    let says = async |anteroom: Anteroom, words: String| {
        until(&words, async || anteroom.until_condition("Ready", "Deploying").await.contains(&words)).await;
    };
    says(
        Setup::app(&format!("--port {wrong}"), &script).start().await,
        format!("listens on port {port}, not on {wrong}"),
    )
    .await;
    let (low, high) = (port.min(second), port.max(second));
    // Stopped, so that neither can be chosen before the other listens.
    let both = format!(
        r#"kill -STOP $PPID; for port in {low} {high}; do PORT=$port "$APP" & until grep -qi ":$(printf %04x $port) 0*:0000 0A" /proc/net/tcp; do sleep 0.01; done; done; kill -CONT $PPID; wait"#
    );
    says(
        Setup::shell("", &both).start().await,
        format!("listens on ports {low} and {high}; say which one to use with --port"),
    )
    .await;

    let mut cannot_scale = Setup::shell("--min-scale 2", r#""$APP"; sleep 600"#).file("script", &script).spawn();
    assert_eq!(cannot_scale.exit_code().await, Some(1));
    assert!(cannot_scale.log().contains("--min-scale above 1 needs an app that listens on $PORT"));
}

#[tokio::test]
async fn a_browser_is_shown_the_output_of_an_app_that_lives_but_does_not_serve() {
    let browser = || get("/", &[("accept", "text/html,*/*")]);
    let anteroom = Setup::shell("--show-output", r#"printf '\033[1mbroken <script>\033[0m\n'; exec "$APP""#)
        .file("script", "gate")
        .start()
        .await;
    let (page, program) = (anteroom.send(Version::HTTP_11, browser()), anteroom.begin("/"));
    let page = page.await.unwrap();
    assert!(page.status == 503 && page.text().contains("<pre>broken &lt;script&gt;\nstarting gate</pre>"), "{page:?}");

    let poll = async || anteroom.send(Version::HTTP_11, get("/", &[("anteroom-poll", "1")])).await.unwrap().status;
    assert_eq!(poll().await, 503);
    anteroom.write("open", "");
    assert_eq!(program.await.unwrap().status, 200);
    until("the page to be told", async || poll().await == 204).await;

    // A slow page has been accepted and is waited for. A frozen app accepts nothing.
    let slow = anteroom.send(Version::HTTP_11, get("/hold", &[("accept", "text/html")]));
    until("the slow page", async || !anteroom.ledger("holding").is_empty()).await;
    kill(&anteroom.ledger("start")[0], Signal::STOP);
    assert!(anteroom.send(Version::HTTP_11, browser()).await.unwrap().text().contains("Waiting for the app"));
    kill(&anteroom.ledger("start")[0], Signal::CONT);
    anteroom.write("release", "");
    assert_eq!(slow.await.unwrap().status, 200);
}
