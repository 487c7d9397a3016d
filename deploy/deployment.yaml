# anteroom as a sidecar without Knative. Apply rbac.yaml first, or remove serviceAccountName.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  replicas: 2
  selector:
    matchLabels: {app: hello}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: hello}
    spec:
      serviceAccountName: anteroom
      # Has to cover the quiet period and the longest request.
      terminationGracePeriodSeconds: 300
      containers:
        - name: app
          image: example.com/app:1.0.0
          env:
            - {name: PORT, value: "8080"}
          # anteroom takes the container that declares USER_PORT for the app.
          ports:
            - containerPort: 8080
          # Puts the end of the app's output in the Pod's status, where anteroom reads it.
          terminationMessagePolicy: FallbackToLogsOnError
          # Keeps SIGTERM from the app until requests have stopped coming.
          lifecycle:
            preStop:
              httpGet: {path: /wait-for-drain, port: 8022}
        # anteroom knows its own container by this name, or by queue-proxy.
        - name: anteroom
          image: example.com/anteroom:0.1.0
          env:
            - {name: USER_PORT, value: "8080"}
            - {name: QUEUE_SERVING_PORT, value: "8012"}
            - {name: CONTAINER_CONCURRENCY, value: "0"}
            - {name: REVISION_TIMEOUT_SECONDS, value: "300"}
            - {name: ANTEROOM_PROBE, value: accept}
            # Has to outlast the time that the cluster takes to stop routing to a deleted pod.
            - {name: ANTEROOM_DRAIN_QUIET_PERIOD, value: 10s}
            - name: SERVING_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: SERVING_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SERVING_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # The rest of what Knative's sidecar requires.
            - {name: SERVING_CONFIGURATION, value: hello}
            - {name: SERVING_REVISION, value: hello}
            - {name: QUEUE_SERVING_TLS_PORT, value: "8112"}
            - {name: SERVING_LOGGING_CONFIG, value: ""}
            - {name: SERVING_LOGGING_LEVEL, value: ""}
          ports:
            - {name: http, containerPort: 8012}
          readinessProbe:
            httpGet:
              port: http
              httpHeaders:
                - {name: K-Network-Probe, value: queue}
            periodSeconds: 2
          resources:
            requests: {cpu: 25m, memory: 16Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  selector: {app: hello}
  ports:
    - {name: http, port: 80, targetPort: http}
