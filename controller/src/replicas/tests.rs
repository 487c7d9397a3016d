use serde_json::{Value, json};

use super::*;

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

/// It is ready if it runs.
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
    assert_eq!(replicas.summary(&revision(), at(160)), Summary { total: 2, ready: 1, ..Summary::default() });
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
