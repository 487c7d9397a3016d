readinessProbe:
  httpGet:
    path: /healthz
    port: "8080"
    httpHeaders:
      - name: Host
        value: app.test
  periodSeconds: 5
