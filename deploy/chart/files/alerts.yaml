# They go by the labels `namespace` and `pod`, which the Prometheus Operator adds.
groups:
  - name: anteroom
    rules:
      - alert: AnteroomRefusesRequests
        expr: |
          sum by (namespace, pod, outcome) (rate(anteroom_requests_total{outcome=~"queue_full|not_ready|overloaded"}[5m]))
            / ignoring (outcome) group_left sum by (namespace, pod) (rate(anteroom_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} refuses {{ $value | humanizePercentage }} of its requests as {{ $labels.outcome }}"
      - alert: AnteroomRequestsWait
        expr: |
          histogram_quantile(0.95, sum by (namespace, pod, le) (rate(anteroom_request_wait_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over a second for a slot or for readiness in {{ $labels.pod }}"
      - alert: AnteroomAppKeepsExiting
        expr: sum by (namespace, pod, cause) (increase(anteroom_exits_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The app in {{ $labels.pod }} keeps exiting: {{ $labels.cause }}"
      - alert: AnteroomControllerIsNotActing
        # The second part is for when every replica is down. It is silent where no controller has run for a day.
        expr: max(anteroom_controller_leader) == 0 or (absent(anteroom_controller_leader) and count(count_over_time(anteroom_controller_leader[1d])))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of anteroom's controller has the Lease, so ReplicasHealthy is not kept up to date
