# Runs the image that the Dockerfile in this folder builds. It needs no rights.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  selector:
    matchLabels: {app: hello}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: hello}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: app
          image: example.com/app-with-anteroom:1.0.0
          env:
            # Has to outlast the time that the cluster takes to stop routing to a deleted pod.
            - {name: ANTEROOM_DRAIN_QUIET_PERIOD, value: 10s}
            # Behind an ingress, give the range of its addresses, so that its X-Forwarded-* headers reach the app.
            # - {name: ANTEROOM_TRUSTED_PROXY, value: 10.244.0.0/16}
          ports:
            - {name: http, containerPort: 8080}
          # With this header anteroom answers the probe. Without it the app does.
          readinessProbe:
            httpGet:
              port: http
              httpHeaders:
                - {name: K-Network-Probe, value: queue}
            periodSeconds: 2
          resources:
            limits: {memory: 128Mi}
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
