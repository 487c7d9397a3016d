# Clears what the controller has written, once that has been stopped. See docs/controller.md.
# Put your own image in place of the one under example.com. deploy/render writes this file from the chart.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: anteroom-clean-up
  namespace: anteroom-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: anteroom-clean-up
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
  name: anteroom-clean-up
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: anteroom-clean-up}
subjects:
  - {kind: ServiceAccount, name: anteroom-clean-up, namespace: anteroom-system}
---
# It takes the controller's Lease, so that no controller puts back what it clears.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: anteroom-clean-up
  namespace: anteroom-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: anteroom-clean-up
  namespace: anteroom-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: anteroom-clean-up}
subjects:
  - {kind: ServiceAccount, name: anteroom-clean-up, namespace: anteroom-system}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: anteroom-clean-up
  namespace: anteroom-system
spec:
  backoffLimit: 2
  # Less than Helm waits, so that it still removes these rights if the image cannot be pulled.
  activeDeadlineSeconds: 270
  template:
    spec:
      serviceAccountName: anteroom-clean-up
      enableServiceLinks: false
      restartPolicy: Never
      containers:
        - name: controller
          image: "example.com/anteroom-controller:0.1.0"
          resources:
            limits:
              cpu: "1"
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          args: ["--clean-up"]
          env:
            - name: ANTEROOM_LEASE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
