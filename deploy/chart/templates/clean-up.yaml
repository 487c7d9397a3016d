{{- define "anteroom.cleanUpMetadata" -}}
name: anteroom-clean-up
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}
{{- if and .Values.controller.enabled .Values.controller.cleanUp -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "anteroom.cleanUpMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "anteroom.cleanUpMetadata" . | nindent 2 }}
rules:
  - apiGroups: [serving.knative.dev]
    resources: [revisions]
    verbs: [get, list]
  - apiGroups: [serving.knative.dev]
    resources: [revisions/status]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "anteroom.cleanUpMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: anteroom-clean-up}
subjects:
  - {kind: ServiceAccount, name: anteroom-clean-up, namespace: {{ .Release.Namespace }}}
---
# It takes the controller's Lease, so that no controller puts back what it clears.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "anteroom.cleanUpMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "anteroom.cleanUpMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: anteroom-clean-up}
subjects:
  - {kind: ServiceAccount, name: anteroom-clean-up, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "anteroom.cleanUpMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
  namespace: {{ .Release.Namespace }}
spec:
  backoffLimit: 2
  # Less than Helm waits, so that it still removes these rights if the image cannot be pulled.
  activeDeadlineSeconds: 270
  template:
    spec:
      serviceAccountName: anteroom-clean-up
      enableServiceLinks: false
      restartPolicy: Never
      {{- with .Values.controller.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - {{ include "anteroom.controllerContainer" . | indent 10 | trim }}
          args: {{ append .Values.controller.args "--clean-up" | toStrings | toJson }}
          env:
            - name: ANTEROOM_LEASE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
{{- end }}
