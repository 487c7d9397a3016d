{{- if .Values.controller.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: anteroom-controller
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: anteroom-controller
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [serving.knative.dev]
    resources: [revisions]
    verbs: [list, watch]
  - apiGroups: [serving.knative.dev]
    resources: [revisions/status]
    verbs: [patch]
  # Only kubelet's Events say that a probe had a container killed, or why a volume is missing.
  - apiGroups: [""]
    resources: [events]
    verbs: [get, list, watch, create, update]
  # To see whether a write would make Knative mark a serving Revision as failed.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get]
  # For the label that wakes Knative. RBAC cannot limit a patch to one label. With --fail-after 0, remove this rule.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: anteroom-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: anteroom-controller
subjects:
  - kind: ServiceAccount
    name: anteroom-controller
    namespace: {{ .Release.Namespace }}
---
# The Lease decides which replica acts.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: anteroom-controller-lease
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: anteroom-controller-lease
  namespace: {{ .Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: anteroom-controller-lease
subjects:
  - kind: ServiceAccount
    name: anteroom-controller
    namespace: {{ .Release.Namespace }}
---
apiVersion: v1
kind: Service
metadata:
  name: anteroom-controller
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: anteroom-controller
spec:
  selector:
    app.kubernetes.io/name: anteroom-controller
  ports:
    - {name: metrics, port: 8025, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: anteroom-controller
  namespace: {{ .Release.Namespace }}
spec:
  # So it never keeps a node from being drained, even with one replica.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: anteroom-controller
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: anteroom-controller
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: anteroom-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: anteroom-controller
    spec:
      serviceAccountName: anteroom-controller
      enableServiceLinks: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: anteroom-controller
      {{- with .Values.controller.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - {{ include "anteroom.controllerContainer" . | indent 10 | trim }}
          {{- with .Values.controller.args }}
          args: {{ toStrings . | toJson }}
          {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: ANTEROOM_LISTEN
              value: $(POD_IP)
            - name: ANTEROOM_LEASE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - name: metrics
              containerPort: 8025
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
{{- end }}
