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

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_allocator_reserves_little_and_its_refusal_of_huge_pages_is_not_passed_to_the_app() {
    let setup = Setup::app("", "ok").env("MIMALLOC_RESERVE_OS_MEMORY", "1GiB").env("MIMALLOC_ALLOW_THP", "0");
    let anteroom = setup.ready().await;
    let field = |pid: &str, name: &str| -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap().parse().unwrap()
    };
    assert!(field(&anteroom.pid(), "VmData:") < 32 * 1024);
    assert_eq!(field(&anteroom.pid(), "THP_enabled:"), 0);
    assert_eq!(field(&anteroom.apps()[0], "THP_enabled:"), field("self", "THP_enabled:"));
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

    if is_portable() {
        // It cannot see whether a connection has been accepted.
        return;
    }
    // A slow page has been accepted and is waited for. A frozen app accepts nothing.
    let slow = anteroom.send(Version::HTTP_11, get("/hold", &[("accept", "text/html")]));
    until("the slow page", async || !anteroom.ledger("holding").is_empty()).await;
    kill(&anteroom.ledger("start")[0], Signal::STOP);
    assert!(anteroom.send(Version::HTTP_11, browser()).await.unwrap().text().contains("Waiting for the app"));
    kill(&anteroom.ledger("start")[0], Signal::CONT);
    anteroom.write("release", "");
    assert_eq!(slow.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_ready_app_is_not_dialled_and_its_closed_port_is_noticed() {
    for (flags, is_dialled) in [("", false), ("--probe accept", true)] {
        let anteroom = Setup::app(flags, "ok").ready().await;
        let connections = async || anteroom.get("/connections").await.text().parse::<usize>().unwrap();
        let (before, probes) = (connections().await, anteroom.metric("probes_total").await);
        until("two more checks", async || anteroom.metric("probes_total").await >= probes + 2.).await;
        // The second request may need a connection of its own.
        assert_eq!(connections().await > before + 1, is_dialled, "{flags}");
        anteroom.get("/close").await;
        anteroom.until_condition("Ready", "ProbeFailed").await;
        anteroom.write("open", "");
        anteroom.until_condition("Ready", "True").await;
    }
}

#[tokio::test]
async fn an_app_that_goes_into_the_background_is_told_so() {
    for script in [r#""$APP" &"#, r#"echo starting; (setsid "$APP" >/dev/null 2>&1 &)"#] {
        let anteroom = Setup::shell("", script).start().await;
        let message = anteroom.until_condition("ContainerHealthy", "ExitCode0").await;
        assert!(message.contains("went into the background") && message.contains("--daemon"), "{message}");
    }
}

#[tokio::test]
async fn a_crash_loop_prints_its_output_once_and_again_when_that_changes() {
    let anteroom = Setup::shell("", "echo out; cat error >&2; exit 3").file("error", "no database\n").start().await;
    anteroom.until_logged("the same exit and output, 3 times in a row").await;
    assert_eq!((anteroom.read("stdout.log").as_str(), anteroom.log().matches("no database").count()), ("out\n", 1));
    assert!(anteroom.until_condition("Ready", "ExitCode3").await.contains("no database"));
    anteroom.write("error", "no disk\n");
    anteroom.until_logged("no disk").await;
    until("the rest of that run's output", async || anteroom.read("stdout.log") == "out\nout\n").await;
}

#[tokio::test]
async fn a_side_port_gives_way_to_the_pages_and_a_second_server_is_named() {
    let (first, second) = (free_port(), free_port());
    for (verb, serving, words) in [
        ("upgrade", second, format!("also listens on 127.0.0.1:{second}, so requests now go there")),
        ("port", first, format!("ports {first} and {second}, and requests go to {first}; choose with --port")),
    ] {
        let script = format!(
            r#"SCRIPT="{verb} {first}" "$APP" & until [ -e go ]; do sleep 0.01; done; SCRIPT="port {second}" "$APP""#
        );
        let anteroom = Setup::shell("", &script).ready().await;
        anteroom.write("go", "");
        anteroom.until_logged(&words).await;
        assert!(anteroom.get("/").await.said().starts_with(&format!("200 {serving}")));
    }
}

#[tokio::test]
async fn the_port_is_put_into_an_argument() {
    let setup = Setup::run("-- env GIVEN=$PORT,$(PORT),$PORTAL").args(&[&test_app()]);
    let anteroom = setup.ready().await;
    let port = anteroom.get("/variable?PORT").await.text();
    assert_eq!(anteroom.get("/variable?GIVEN").await.text(), format!("{port},{port},$PORTAL"));
}
