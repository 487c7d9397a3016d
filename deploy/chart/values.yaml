# docs/knative.md and docs/controller.md explain these. Put your own images in place of those under example.com.

sidecar:
  image: example.com/anteroom:0.1.0
  # Tuning flags for every pod that runs that image, such as `drain-quiet-period: 10s`. A Service's annotation wins.
  settings: {}

policy:
  # It is left out anyway on a cluster that has no MutatingAdmissionPolicy.
  enabled: true

controller:
  enabled: true
  image: example.com/anteroom-controller:0.1.0
  imagePullSecrets: []
  replicas: 2
  # Such as [--recovery-period, 5m].
  args: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {cpu: "1", memory: 128Mi}
  # Whether `helm uninstall` clears the conditions and labels that the controller has written.
  cleanUp: true

monitoring:
  # The PodMonitors and the PrometheusRule are left out anyway on a cluster without the Prometheus Operator.
  enabled: true
  # Those by which your Prometheus selects them, such as `release: kube-prometheus-stack`.
  labels: {}
