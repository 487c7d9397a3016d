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
    assert_eq!((changes.helper_down.unwrap().container.unwrap().as_str(), changes.app), ("logs", AppState::Running));
}

#[test]
fn a_container_that_never_started_has_not_exited() {
    let changes = Tracker::new(8080).observe(&app(ended(1, 128, "StartError", 0), json!({}), 0));
    assert!(changes.exits.is_empty() && matches!(changes.app, AppState::CannotStart(StartError::Permanent, _)));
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
