use serde_json::{Value, json};

use super::*;

fn pod(statuses: Value) -> Pod {
    let containers =
        json!([{"name": "logs"}, {"name": "app", "ports": [{"containerPort": 8080}]}, {"name": "queue-proxy"}]);
    serde_json::from_value(json!({"spec": {"containers": containers}, "status": {"containerStatuses": statuses}}))
        .unwrap()
}

fn ended(id: u32, code: i32, reason: &str, minutes: u32) -> Value {
    let finished = format!("2026-01-05T10:{minutes:02}:05Z");
    json!({"terminated": {
        "exitCode": code, "reason": reason, "message": "bye", "containerID": format!("c{id}"),
        "startedAt": "2026-01-05T10:00:00Z", "finishedAt": finished,
    }})
}

fn app(state: Value, last: Value, restarts: u32) -> Pod {
    pod(json!([{"name": "app", "state": state, "lastState": last, "restartCount": restarts}]))
}

#[test]
fn each_exit_is_named_once_and_the_back_off_is_foreseen() {
    let (first, second) = (ended(1, 1, "Error", 0), ended(2, 137, "OOMKilled", 0));
    let waiting =
        json!({"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 1m20s restarting failed container"}});
    let backing_off = |seconds| AppState::BackingOff(Duration::from_secs(seconds));
    let mut tracker = Tracker::new(8080);
    for (pod, reasons, state) in [
        (app(first.clone(), json!({}), 0), "ExitCode1", backing_off(0)),
        (app(json!({"running": {}}), first.clone(), 1), "", AppState::Running),
        (app(second.clone(), first, 1), "OOMKilled", backing_off(10)),
        (app(waiting, second.clone(), 1), "", backing_off(80)),
        (app(ended(3, 139, "Error", 0), second.clone(), 2), "ExitCode139", backing_off(20)),
        (app(ended(4, 1, "Error", 11), second, 90), "ExitCode1", backing_off(0)),
    ] {
        let changes = tracker.observe(&pod);
        let named: String = changes.exits.iter().map(|seen| seen.exit.reason().to_string()).collect();
        assert_eq!((named.as_str(), changes.app), (reasons, state));
    }
}

#[test]
fn a_helper_is_told_from_the_app_and_the_sidecar_is_left_out() {
    let down = ended(1, 2, "Error", 0);
    let statuses = json!([{"name": "logs", "state": down}, {"name": "queue-proxy", "lastState": down}, {"name": "app", "state": {"running": {}}}]);
    let changes = Tracker::new(8080).observe(&pod(statuses));
    assert_eq!(changes.exits.iter().map(|seen| seen.of_app).collect::<Vec<_>>(), [false]);
    assert_eq!(changes.helper_down.unwrap().message.summary(), "container logs exited with code 2");
    assert_eq!(changes.app, AppState::Running);
}

#[test]
fn a_container_that_never_started_has_not_exited() {
    let changes = Tracker::new(8080).observe(&app(ended(1, 128, "StartError", 0), json!({}), 0));
    let AppState::CannotStart(StartError::Permanent, why) = changes.app else { panic!("{changes:?}") };
    assert!(changes.exits.is_empty());
    assert_eq!(why.public(), "container app cannot start: StartError");
    assert_eq!(why.summary(), "container app cannot start: StartError: bye");
}

#[test]
fn an_image_that_may_yet_come_is_not_a_failure() {
    let kind =
        |reason: &str| match Tracker::new(8080).observe(&app(json!({"waiting": {"reason": reason}}), json!({}), 0)).app
        {
            AppState::CannotStart(kind, _) => Some(kind),
            _ => None,
        };
    let reasons = ["ContainerCreating", "ImagePullBackOff", "InvalidImageName"];
    assert_eq!(reasons.map(kind), [None, Some(StartError::Passing), Some(StartError::Permanent)]);
}

#[test]
fn a_stated_back_off_corrects_the_guess_and_bounds_the_next() {
    let stated =
        json!({"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 1s restarting failed container"}});
    let mut tracker = Tracker::new(8080);
    for (pod, seconds) in [
        (app(ended(3, 1, "Error", 0), json!({}), 2), 20),
        (app(stated, ended(3, 1, "Error", 0), 2), 1),
        (app(ended(4, 1, "Error", 0), ended(3, 1, "Error", 0), 3), 2),
    ] {
        assert_eq!(tracker.observe(&pod).app, AppState::BackingOff(Duration::from_secs(seconds)));
    }
}

#[test]
fn a_container_that_kubelet_lost_has_not_exited() {
    let lost = ended(1, 137, "ContainerStatusUnknown", 0);
    let statuses = json!([{"name": "app", "state": lost, "lastState": lost}, {"name": "logs", "state": lost}]);
    let changes = Tracker::new(8080).observe(&pod(statuses));
    assert_eq!((changes.exits, changes.app), (vec![], AppState::Unknown));
    assert_eq!(changes.helper_down.unwrap().reason, Some(Reason::Unreachable));
}

#[test]
fn a_helper_that_cannot_start_is_reported() {
    for (waiting, reason) in [
        ("ImagePullBackOff", Some(Reason::RevisionCreationRetrying)),
        ("InvalidImageName", Some(Reason::RevisionFailed)),
        ("ContainerCreating", None),
    ] {
        let pod = pod(json!([{"name": "logs", "state": {"waiting": {"reason": waiting}}}]));
        let verdict = Tracker::new(8080).observe(&pod).helper_down;
        assert_eq!(verdict.as_ref().and_then(|verdict| verdict.reason), reason);
        assert!(verdict.is_none_or(|it| it.message.public().contains(&format!("logs cannot start: {waiting}"))));
    }
}

#[test]
fn behind_kserves_agent_the_model_is_the_app() {
    let containers = json!([
        {"name": "agent", "ports": [{"name": "agent-port", "containerPort": 9081}]},
        {"name": "kserve-container", "ports": [{"name": "user-port", "containerPort": 8080}]},
    ]);
    let statuses = json!([{"name": "kserve-container", "state": ended(1, 137, "OOMKilled", 0)}]);
    let pod = json!({"spec": {"containers": containers}, "status": {"containerStatuses": statuses}});
    assert!(Tracker::new(9081).observe(&serde_json::from_value(pod).unwrap()).exits[0].of_app);
}

#[test]
fn null_is_an_empty_list_or_map() {
    for pod in [
        json!({"metadata": {"resourceVersion": "7"}, "spec": {"containers": null}, "status": {}}),
        json!({"spec": {"containers": [{"name": "app", "ports": null}], "initContainers": null}, "status": null}),
        json!({"status": {"containerStatuses": [{"state": null, "lastState": null}], "initContainerStatuses": null}}),
    ] {
        let event = serde_json::from_value(json!({"type": "BOOKMARK", "object": pod}));
        assert!(matches!(event, Ok(crate::pod::model::WatchEvent::Bookmark(_))), "{event:?}");
    }
}
