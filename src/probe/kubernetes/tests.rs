use serde_json::json;

use super::*;

const CLEAN: &str = "httpGet:\n  path: /healthz\n  port: 8080\nperiodSeconds: 5\n";

fn error(text: &str) -> String {
    format!("{:#}", parse_file(text.as_bytes()).unwrap_err())
}

#[test]
fn a_pasted_probe_reads_like_a_clean_one() {
    let clean = readiness(CLEAN.as_bytes());
    let (period, timeout) = (Duration::from_secs(5), Duration::from_secs(1));
    assert_eq!((clean.port, clean.timing.mode), (Some(8080), Mode::Standard { period, timeout, failure_threshold: 3 }));
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for pasted in [
        CLEAN.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}---\n# mine\n{CLEAN}").into_bytes(),
        CLEAN.replace("8080", "\"8080\"").replace("/healthz", "healthz").into_bytes(),
        format!("        readinessProbe:\n          {}", CLEAN.replace('\n', "\n          ")).into_bytes(),
        b"{\n\t\"readinessProbe\": {\"httpGet\": {\"path\": \"/healthz\", \"port\": 8080},\n\t\"periodSeconds\": 5}}"
            .into(),
        CLEAN.replace(' ', "\u{a0}").replace('5', "'5'").into_bytes(),
        utf16,
    ] {
        assert_eq!(readiness(&pasted), clean, "{}", String::from_utf8_lossy(&pasted));
    }
    assert_eq!(readiness(CLEAN.replace("8080", "http").as_bytes()).port, None);
}

#[test]
fn a_bad_file_names_the_field_and_the_fix() {
    let typo = error("httpGet:\n  path: /\n  prot: 80\n");
    assert!(typo.contains("prot") && typo.contains("line 3") && !typo.contains('\n'), "{typo}");
    assert!(
        error("tcpSocket: {}\nperiodSeconds: 5s").starts_with("expected a whole number with no unit, found \"5s\"")
    );
    assert!(error("exec:\n  command: [ls]").starts_with("exec probe not supported"));
    assert!(error("tcpSocket: {}\ngrpc: {}").contains("only one of"));
    assert!(error("tcpSocket: {port: 70000}").contains("70000"));
    assert!(error("readinessProbe:\n  tcpSocket: {}\nperiodSeconds: 1").contains("indent them"));
}

#[test]
fn a_timeout_and_a_threshold_need_no_period() {
    let probe = readiness(b"tcpSocket: {}\ntimeoutSeconds: 2\nfailureThreshold: 5");
    assert_eq!(probe.timing.mode, Mode::Aggressive { timeout: Some(seconds(2)), failure_threshold: Some(5) });
}

#[test]
fn the_controller_may_use_unknown_keys_and_any_case() {
    let newer = json!({"HTTPGET": {"Path": "/healthz", "port": "8080", "x": 1}, "periodseconds": 5, "y": {}});
    assert_eq!(from_controller(newer).unwrap(), readiness(CLEAN.as_bytes()));
    assert_eq!(from_controller(json!({"tcp_socket": {}})).unwrap().handler, Handler::Unusable("no probe found"));
}

fn readiness(bytes: &[u8]) -> Probe {
    parse_file(bytes).unwrap().readiness.unwrap()
}

#[test]
fn liveness_and_startup_probes_have_kubernetes_defaults() {
    let text = "livenessProbe:\n  tcpSocket: {port: http}\n  failureThreshold: 2\nstartupProbe:\n  grpc: {port: 9}\n";
    let Probes { readiness: None, liveness: Some(liveness), startup: Some(startup) } =
        parse_file(text.as_bytes()).unwrap()
    else {
        panic!("a probe is missing")
    };
    assert_eq!((liveness.period, liveness.timeout, liveness.failure_threshold), (seconds(10), seconds(1), 2));
    assert_eq!((startup.port, startup.failure_threshold), (Some(9), 3));
    assert_eq!(
        error("livenessProbe: {tcpSocket: {}, successThreshold: 2}"),
        "livenessProbe: successThreshold must be 1"
    );
    assert!(error("livenessProbe: {tcpSocket: {}}\nfailureThreshold: 2").contains("indent them"));
    assert!(error("readinessProbe:\n  tcpSocket: {}\n  livenessProbe: {tcpSocket: {}}").contains("inside it"));
}
