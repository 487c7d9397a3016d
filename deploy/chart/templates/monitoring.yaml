{{- if .Values.monitoring.enabled -}}
# Grafana's sidecar finds dashboards by this label.
apiVersion: v1
kind: ConfigMap
metadata:
  name: anteroom-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    grafana_dashboard: "1"
data:
  anteroom.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: anteroom-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: anteroom-controller
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: anteroom-sidecars
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  namespaceSelector:
    any: true
  # The policy sets this label.
  selector:
    matchLabels:
      anteroom/sidecar: "true"
  podMetricsEndpoints:
    - port: http-usermetric
      # Knative's own metrics are left to whatever scrapes them today.
      metricRelabelings:
        - {action: keep, sourceLabels: [__name__], regex: anteroom_.*}
{{- end }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: anteroom
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
