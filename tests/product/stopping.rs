//! Which processes are ended, in which order, and that none is left.

use rustix::process::Signal;

use crate::support::*;

/// Starts one descendant that ignores SIGTERM, one that leaves the session, and one that also wipes its environment.
const STUBBORN: &str = r#"
    for start in "" setsid "$UNMARKED"; do ($start sh -c 'trap "" TERM HUP; echo $$ >> pids; exec sleep 600' &); done
    exec "$APP""#;

/// Only a system that adopts orphans can find the third, and only there does anteroom reap them. The emulator of
/// `.ci/arm64` is none.
fn adopts() -> bool {
    !is_portable() && std::env::var_os("TEST_BINARY_IS_EMULATED").is_none()
}

fn with_stubborn(stop_timeout: &str) -> Setup {
    let unmarked = if adopts() { "env -i setsid" } else { "env -i" };
    Setup::shell(&format!("--stop-timeout {stop_timeout}"), STUBBORN).env("UNMARKED", unmarked)
}

fn is_left(pid: &str) -> bool {
    if adopts() { is_alive(pid) } else { !has_ended(pid) }
}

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
        let setup = with_stubborn(stop_timeout);
        // Under nohup the test itself ignores SIGHUP, and anteroom would rightly inherit that.
        let mut anteroom = setup.through("env", &["--default-signal=HUP"]).ready().await;
        let pids = stubborn(&anteroom).await;
        signals.iter().for_each(|&signal| anteroom.signal(signal));
        assert_eq!(anteroom.exit_code().await, Some(signals.len() as i32 - 1));
        assert!(!pids.iter().any(|pid| is_left(pid)), "{signals:?}");
    }
}

#[tokio::test]
async fn signals_that_the_launcher_had_blocked_reach_anteroom_and_the_app() {
    let mut anteroom = Setup::app("--stop-timeout 10m", "ok").through("env", &["--block-signal"]).ready().await;
    anteroom.get("/exit?1").await;
    anteroom.until_metric("restarts_total", 1).await;
    assert_eq!(anteroom.get("/").await.status, 200);
    anteroom.signal(Signal::TERM);
    assert_eq!(anteroom.exit_code().await, Some(0));
}

#[tokio::test]
async fn what_a_dead_app_left_behind_is_reaped_before_its_restart() {
    let anteroom = with_stubborn("200ms").ready().await;
    let pids = stubborn(&anteroom).await;
    anteroom.get("/exit?1").await;
    anteroom.until_metric("restarts_total", 1).await;
    assert!(!pids.iter().any(|pid| is_left(pid)));
}

#[tokio::test]
async fn no_descendant_survives_a_sigkill_of_anteroom() {
    for script in [
        r#""$APP"; true"#,
        r#"(setsid "$APP" &); exec sleep 600"#,
        r#"env -i PORT=$PORT setsid "$APP"; true"#,
        r#"exec env -i PORT=$PORT sh -c "('$APP' &); exec sleep 600""#,
    ] {
        let mut anteroom = Setup::shell("", script).ready().await;
        let pids = [anteroom.children(), anteroom.ledger("start")].concat();
        anteroom.signal(Signal::KILL);
        anteroom.exit_code().await;
        until(script, async || pids.iter().all(|pid| has_ended(pid))).await;
    }
}

#[tokio::test]
async fn inherited_children_and_their_orphans_are_reaped_but_never_signalled() {
    let entrypoint = r#"
        sh -c 'echo $$ > helper; until [ -e fork ]; do sleep 0.01; done
            (env -i setsid sh -c "echo \$\$ > orphan; exec sleep 600" &); exec sleep 600' &
        exec "$0" "$@""#;
    let mut anteroom = Setup::app("--keep-warm 0", "ok").through("sh", &["-c", entrypoint]).ready().await;
    anteroom.write("fork", "");
    until("the orphan", async || anteroom.read("orphan").ends_with('\n')).await;
    let (helper, orphan) = (anteroom.read("helper"), anteroom.read("orphan"));
    anteroom.succeed("deploy").await;
    until("the old revision to stop", async || anteroom.apps().len() == 1).await;
    anteroom.get("/exit?1").await;
    anteroom.until_metric("restarts_total", 1).await;
    assert!(!has_ended(&helper));
    kill(&helper, Signal::KILL);
    until("the helper to be reaped", async || !is_alive(&helper)).await;
    anteroom.succeed("stop").await;
    assert_eq!((anteroom.exit_code().await, has_ended(&orphan)), (Some(0), false));
    kill(&orphan, Signal::KILL);
}

/// On SIGTERM it waits for its job, which SIGTERM would end.
const PARENT: &str = r#"
    trap 'echo heard >> heard; kill $server; wait $job; exit' TERM
    "$APP" & server=$!
    sh -c 'until [ -e finish ]; do sleep 0.01; done; echo done > job' & job=$!
    wait"#;

#[tokio::test]
async fn a_parent_gets_to_stop_its_workers_also_behind_wrappers() {
    for wrapper in
        ["exec sh parent", "sh parent; true", "sh -c 'sh parent; true'; true", "trap : TERM; sh parent; true"]
    {
        let mut anteroom = Setup::shell("--stop-timeout 10m", wrapper).file("parent", PARENT).ready().await;
        anteroom.signal(Signal::TERM);
        until(wrapper, async || !anteroom.read("heard").is_empty() && has_ended(&anteroom.ledger("start")[0])).await;
        anteroom.write("finish", "");
        assert_eq!(anteroom.exit_code().await, Some(0));
        assert_eq!([anteroom.read("heard"), anteroom.read("job")], ["heard\n", "done\n"], "{wrapper}");
    }
}

#[tokio::test]
async fn stop_lets_a_request_finish_and_returns_when_everything_is_gone() {
    let mut anteroom = Setup::app("", "ok").ready().await;
    let held = anteroom.begin("/hold");
    until("the request", async || !anteroom.ledger("holding").is_empty()).await;
    let stopping = anteroom.command("stop");
    anteroom.until_condition("Ready", "Draining").await;
    assert!(!stopping.is_finished());
    anteroom.write("release", "");
    assert_eq!((held.await.unwrap().status, stopping.await.unwrap().0, anteroom.apps().len()), (200, 0, 0));
    assert_eq!(anteroom.exit_code().await, Some(0));
}
