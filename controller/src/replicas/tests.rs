use serde_json::{Value, json};

use super::*;
use crate::resources::KubeletEvent;

const RECOVERY: Duration = Duration::from_secs(60);

fn revision() -> Revision {
    serde_json::from_value(json!({"metadata": {"name": "hello-1", "namespace": "shop", "uid": "r1"}})).unwrap()
}

fn pod_with(name: &str, change: impl FnOnce(&mut Value)) -> Pod {
    let labels = json!({"serving.knative.dev/revision": "hello-1", "serving.knative.dev/revisionUID": "r1"});
    let mut pod = json!({"metadata": {"name": name, "namespace": "shop", "uid": name, "labels": labels}, "status": {}});
    change(&mut pod);
    serde_json::from_value(pod).unwrap()
}

/// The container is ready if it runs.
fn status(state: &Value, last: &Value, restarts: u32) -> Value {
    let ready = if state.get("running").is_some() { "True" } else { "False" };
    json!({
        "conditions": [{"type": "Ready", "status": ready}],
        "containerStatuses": [{"name": "app", "state": state, "lastState": last, "restartCount": restarts}],
    })
}

fn pod(name: &str, state: &Value, last: &Value, restarts: u32) -> Pod {
    pod_with(name, |pod| pod["status"] = status(state, last, restarts))
}

fn time(second: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(second)
}

fn ended(second: u64, code: i32, reason: &str) -> Value {
    let finished = humantime::format_rfc3339(time(second)).to_string();
    json!({"terminated": {"exitCode": code, "reason": reason, "finishedAt": finished, "containerID": finished}})
}

fn running() -> Value {
    json!({"running": {}})
}

fn waiting(reason: &str) -> Value {
    json!({"waiting": {"reason": reason}})
}

fn reasons(failures: impl IntoIterator<Item = Failure>) -> String {
    failures.into_iter().map(|failure| failure.reason).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_failure_of_a_crash_loop_is_news_once_and_keeps_its_reason_through_the_back_off() {
    let (mut replicas, now, none) = (Replicas::new(RECOVERY), Instant::now(), Value::Null);
    let (first, second) = (ended(1, 1, "Error"), ended(2, 137, "OOMKilled"));
    for (pod, news, reason, failed_starts) in [
        (pod("a", &waiting("ContainerCreating"), &none, 0), "", "", None),
        (pod("a", &waiting("ImagePullBackOff"), &none, 0), "ImagePullBackOff", "ImagePullBackOff", Some(0)),
        (pod("a", &first, &none, 0), "ExitCode1", "ExitCode1", Some(1)),
        (pod("a", &running(), &first, 1), "", "ExitCode1", None),
        (pod("a", &second, &first, 1), "OOMKilled", "OOMKilled", Some(2)),
        (pod("a", &waiting("CrashLoopBackOff"), &second, 1), "", "OOMKilled", Some(2)),
        (pod("a", &ended(4, 0, "Completed"), &ended(3, 2, "Error"), 3), "ExitCode2 ExitCode0", "ExitCode0", Some(4)),
    ] {
        assert_eq!(reasons(replicas.observe(&pod, Source::Watch, now)), news);
        let summary = replicas.summary(&revision(), now);
        assert_eq!(reasons(summary.failure), reason);
        assert_eq!(summary.most_failed.map(|failure| failure.failed_starts), failed_starts, "{reason}");
    }
}

#[test]
fn the_recovery_period_runs_from_when_the_pod_is_ready_again() {
    let (mut replicas, start, exit) = (Replicas::new(RECOVERY), Instant::now(), ended(1, 1, "Error"));
    let at = |seconds| start + Duration::from_secs(seconds);
    replicas.observe(&pod("sound", &running(), &Value::Null, 0), Source::Watch, at(0));
    let unready = pod_with("a", |pod| {
        pod["status"] = status(&running(), &exit, 1);
        pod["status"]["conditions"][0]["status"] = "False".into();
    });
    replicas.observe(&unready, Source::Watch, at(0));
    for second in [100, 130] {
        replicas.observe(&pod("a", &running(), &exit, 1), Source::Watch, at(second));
    }
    let summary = replicas.summary(&revision(), at(159));
    assert_eq!((summary.affected, summary.total, summary.expires), (1, 2, Some(at(160))));
    replicas.prune(at(160));
    replicas.observe(&unready, Source::Watch, at(160));
    assert_eq!(
        replicas.summary(&revision(), at(160)),
        Summary { total: 2, ready: 1, shows_failures: true, ..Summary::default() }
    );
}

#[test]
fn in_a_list_an_exit_counts_by_its_age_unless_the_pod_is_still_down() {
    let exit = ended(1000, 1, "Error");
    let never_ready = pod_with("a", |pod| {
        pod["status"] = status(&running(), &exit, 1);
        pod["status"]["conditions"][0] =
            json!({"type": "Ready", "status": "False", "lastTransitionTime": "1970-01-01T00:00:00Z"});
    });
    for (pod, age, is_news, affected) in [
        (pod("a", &running(), &exit, 1), 10, true, 1),
        (pod("a", &running(), &exit, 1), 100, true, 0),
        (pod("a", &running(), &exit, 1), 1000, false, 0),
        (pod("a", &waiting("CrashLoopBackOff"), &exit, 1), 1000, true, 1),
        (never_ready, 1000, true, 1),
    ] {
        let (mut replicas, now) = (Replicas::new(RECOVERY), Instant::now());
        assert_eq!(replicas.observe(&pod, Source::List(time(1000 + age)), now).len(), usize::from(is_news));
        assert_eq!(replicas.observe(&pod, Source::Watch, now), []);
        assert_eq!(replicas.summary(&revision(), now).affected, affected, "{age}");
    }
}

#[test]
fn a_scale_down_an_eviction_a_finished_init_container_and_a_namesakes_pod_are_no_failures() {
    let stopped = status(&ended(1, 143, "Error"), &Value::Null, 0);
    let changes: [fn(&mut Value); 4] = [
        |pod| pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into(),
        |pod| pod["status"]["phase"] = "Failed".into(),
        |pod| pod["status"] = json!({"initContainerStatuses": [{"name": "init", "state": ended(1, 0, "Completed")}]}),
        |pod| pod["metadata"]["labels"]["serving.knative.dev/revisionUID"] = "r0".into(),
    ];
    for change in changes {
        let (mut replicas, now) = (Replicas::new(RECOVERY), Instant::now());
        replicas.observe(&pod("a", &running(), &Value::Null, 0), Source::Watch, now);
        let pod = pod_with("a", |pod| {
            pod["status"] = stopped.clone();
            change(pod);
        });
        replicas.observe(&pod, Source::Watch, now);
        assert_eq!(replicas.summary(&revision(), now).failure, None);
    }
}

#[test]
fn a_failed_pod_that_a_later_list_lacks_counts_for_one_more_period_and_is_then_forgotten() {
    let (mut replicas, now) = (Replicas::new(RECOVERY), Instant::now());
    replicas.observe(&pod("a", &ended(1, 1, "Error"), &Value::Null, 0), Source::Watch, now);
    replicas.begin_list();
    assert_eq!(replicas.end_list(now), [ObjectRef::from_obj(&revision())]);
    let summary = replicas.summary(&revision(), now);
    assert_eq!(
        (summary.total, summary.expires, reasons(summary.failure)),
        (0, Some(now + RECOVERY), "ExitCode1".into())
    );
    replicas.prune(now + RECOVERY);
    assert!(replicas.revisions.is_empty());
}

fn unready(name: &str, change: impl FnOnce(&mut Value)) -> Pod {
    pod_with(name, |pod| {
        let containers =
            json!([{"name": "app", "state": running(), "ready": true}, {"name": "queue-proxy", "state": running()}]);
        pod["spec"] = json!({"containers": [{"name": "app", "ports": [{"name": "user-port", "containerPort": 8080}]}]});
        pod["status"] = json!({"podIP": "10.0.0.7", "containerStatuses": containers});
        change(pod);
    })
}

fn kubelet_event(reason: &str, message: &str, second: u64) -> KubeletEvent {
    let at = humantime::format_rfc3339(time(second)).to_string();
    serde_json::from_value(
        json!({"involvedObject": {"uid": "a"}, "reason": reason, "message": message, "lastTimestamp": at}),
    )
    .unwrap()
}

#[test]
fn one_overdue_pod_of_a_revision_is_asked_ever_more_rarely_and_no_other_pod_ever() {
    let (mut replicas, start) = (Replicas::new(RECOVERY), Instant::now());
    let crashed = pod("crashed", &waiting("CrashLoopBackOff"), &ended(1, 1, "Error"), 1);
    for pod in [pod("sound", &running(), &Value::Null, 0), crashed, unready("a", |_| {}), unready("b", |_| {})] {
        replicas.observe(&pod, Source::Watch, start);
    }
    let mut asked = Vec::new();
    for second in 0..60 {
        let now = start + Duration::from_secs(second);
        replicas.observe(&unready("a", |_| {}), Source::Watch, now);
        for question in replicas.questions(now, 100) {
            assert_eq!((question.pod.as_str(), question.address), ("a", Some([10, 0, 0, 7].into())));
            let reason = if second < 30 { "PortClosed" } else { "ProbeFailed" };
            asked.push((second, replicas.answer(question, Some(Cause::new(reason, "")), now).is_some()));
        }
    }
    assert_eq!(
        asked,
        [(10, true), (12, false), (16, false), (24, false), (40, true), (42, false), (46, false), (54, false)]
    );
    let later = start + 2 * RECOVERY;
    let unanswered = replicas.questions(later, 100).remove(0);
    assert_eq!(replicas.answer(unanswered, None, later), None);
    let summary = replicas.summary(&revision(), later);
    assert_eq!((summary.late, summary.overdue.unwrap().cause.reason.as_str()), (2, "ProbeFailed"));
}

#[test]
fn ten_thousand_overdue_revisions_take_turns() {
    let (mut replicas, start) = (Replicas::new(RECOVERY), Instant::now());
    for number in 0..10_000 {
        let label =
            |pod: &mut Value| pod["metadata"]["labels"]["serving.knative.dev/revision"] = number.to_string().into();
        replicas.observe(&unready("a", label), Source::Watch, start);
    }
    for round in 0..10 {
        let now = start + Duration::from_secs(10 + round);
        let questions = replicas.questions(now, 1000);
        assert_eq!(questions.into_iter().filter_map(|question| replicas.answer(question, None, now)).count(), 1000);
    }
}

#[test]
fn with_no_word_from_a_sidecar_the_cause_is_what_the_pod_and_kubelet_show() {
    let unscheduled =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no GPU"});
    for (pod, expected) in [
        (
            unready("a", |_| {}),
            "ContainersNotReady queue-proxy is not ready, so the app does not listen on its port 8080,",
        ),
        (
            unready("a", |pod| {
                pod["status"]["containerStatuses"][0] = json!({"name": "app", "state": running(), "started": false})
            }),
            "ContainersNotReady container app has not passed its startup probe",
        ),
        (
            pod_with("a", |pod| pod["status"]["conditions"] = json!([unscheduled])),
            "Unschedulable no node takes it: no GPU",
        ),
        (pod("a", &waiting("ContainerCreating"), &Value::Null, 0), "FailedMount secret \"keys\" not found"),
        (pod("pulling", &waiting("ContainerCreating"), &Value::Null, 0), "ContainerCreating kubelet is still pulling"),
        (pod("a", &waiting("ImagePullBackOff"), &Value::Null, 0), "none"),
        (
            pod_with("a", |pod| {
                pod["status"]["initContainerStatuses"] = json!([{"name": "fetch", "state": running()}])
            }),
            "ContainersNotInitialized init container fetch has not finished",
        ),
    ] {
        let (mut replicas, start) = (Replicas::new(RECOVERY), Instant::now());
        replicas.kubelet_events.note(&kubelet_event("FailedMount", "secret \"keys\"\nnot found", 1));
        replicas.observe(&pod, Source::Watch, start);
        for question in replicas.questions(start + RECOVERY, 1) {
            replicas.answer(question, None, start + RECOVERY);
        }
        let cause = replicas.summary(&revision(), start + RECOVERY).overdue.map(|overdue| overdue.cause);
        let found = cause.map_or("none".into(), |cause| format!("{} {}", cause.reason, cause.message));
        assert!(found.starts_with(expected), "{found}");
    }
}

#[test]
fn only_the_run_that_a_probe_ended_is_named_after_it() {
    let (mut replicas, now) = (Replicas::new(RECOVERY), Instant::now());
    let run = |started: u64, finished| {
        let mut run = ended(finished, 2, "Error");
        run["terminated"]["startedAt"] = humantime::format_rfc3339(time(started)).to_string().into();
        run
    };
    replicas.kubelet_events.note(&kubelet_event("Killing", "Container app failed startup probe, will be restarted", 5));
    replicas.kubelet_events.note(&kubelet_event(
        "Killing",
        "Container app failed liveness probe, will be restarted",
        20,
    ));
    replicas.kubelet_events.note(&kubelet_event("Killing", "Stopping container app", 25));
    let (first, second, third) = (run(0, 9), run(10, 20), run(20, 30));
    let mut news = |state, last| reasons(replicas.observe(&pod("a", state, last, 1), Source::Watch, now));
    assert_eq!([news(&second, &first), news(&third, &second)], ["StartupProbeFailed LivenessProbeFailed", "ExitCode2"]);
    replicas.kubelet_events.prune(time(10_000));
    assert_eq!(replicas.observe(&pod("a", &third, &second, 1), Source::Watch, now), []);
}

#[test]
fn a_missing_secret_is_named_in_the_part_that_an_event_has() {
    let stuck = json!({"waiting": {"reason": "CreateContainerConfigError", "message": "secret \"keys\" not found"}});
    let news = Replicas::new(RECOVERY).observe(&pod("a", &stuck, &Value::Null, 0), Source::Watch, Instant::now());
    assert_eq!(news[0].summary, "Container app of pod a cannot start: secret \"keys\" not found");
}
