# Optional rights, one Role for each feature. Apply them in the app's namespace and give its pods
# `serviceAccountName: anteroom`. All containers of a pod share the account, so the app gets them too.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: anteroom
---
# The reasons of exits (--pod-watch). anteroom asks for its own Pod only, but RBAC cannot say "its own":
# the app can read every Pod of the namespace, literal environment values and termination messages included.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: anteroom-pod-watch
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: anteroom-pod-watch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: anteroom-pod-watch
subjects:
  - kind: ServiceAccount
    name: anteroom
---
# Failures in `kubectl describe pod`; of no use without the Role above.
# The app can create Events about any object of the namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: anteroom-events
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: anteroom-events
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: anteroom-events
subjects:
  - kind: ServiceAccount
    name: anteroom
