# For `promtool test rules`. In each series the pod `bad` is in trouble, and the pod `good` is just short of it.
rule_files: [../../../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'anteroom_requests_total{namespace="shop", pod="bad", outcome="proxied"}', values: 0+90x30}
      - {series: 'anteroom_requests_total{namespace="shop", pod="bad", outcome="queue_full"}', values: 0+10x30}
      - {series: 'anteroom_requests_total{namespace="shop", pod="good", outcome="client_left"}', values: 0+96x30}
      - {series: 'anteroom_requests_total{namespace="shop", pod="good", outcome="not_ready"}', values: 0+4x30}
      - {series: 'anteroom_request_wait_seconds_bucket{namespace="shop", pod="bad", le="1"}', values: 0+90x30}
      - {series: 'anteroom_request_wait_seconds_bucket{namespace="shop", pod="bad", le="2.5"}', values: 0+100x30}
      - {series: 'anteroom_request_wait_seconds_bucket{namespace="shop", pod="bad", le="+Inf"}', values: 0+100x30}
      - {series: 'anteroom_request_wait_seconds_bucket{namespace="shop", pod="good", le="1"}', values: 0+96x30}
      - {series: 'anteroom_request_wait_seconds_bucket{namespace="shop", pod="good", le="2.5"}', values: 0+100x30}
      - {series: 'anteroom_request_wait_seconds_bucket{namespace="shop", pod="good", le="+Inf"}', values: 0+100x30}
      - {series: 'anteroom_exits_total{namespace="shop", pod="bad", cause="oom_killed"}', values: 0x10 1 2 3x10}
      - {series: 'anteroom_exits_total{namespace="shop", pod="good", cause="error"}', values: 0x10 1 2x11}
      - {series: 'anteroom_controller_leader{pod="one"}', values: 1x10 0x20}
      - {series: 'anteroom_controller_leader{pod="two"}', values: 0x30}
    alert_rule_test:
      - alertname: AnteroomRefusesRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: bad, outcome: queue_full}
            exp_annotations: {summary: bad refuses 10% of its requests as queue_full}
      - alertname: AnteroomRequestsWait
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: bad}
            exp_annotations: {summary: Requests wait over a second for a slot or for readiness in bad}
      - alertname: AnteroomAppKeepsExiting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: bad, cause: oom_killed}
            exp_annotations: {summary: "The app in bad keeps exiting: oom_killed"}
      - {alertname: AnteroomControllerIsNotActing, eval_time: 10m, exp_alerts: []}
      - alertname: AnteroomControllerIsNotActing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No replica of anteroom's controller has the Lease, so ReplicasHealthy is not kept up to date"}
  - interval: 1m
    input_series:
      - {series: 'anteroom_controller_leader{pod="one"}', values: 1x10 stale}
    alert_rule_test:
      - alertname: AnteroomControllerIsNotActing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No replica of anteroom's controller has the Lease, so ReplicasHealthy is not kept up to date"}
