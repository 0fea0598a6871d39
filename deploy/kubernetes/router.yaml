# The router checks no key. Put a gateway that does in front before you expose this service.
apiVersion: v1
kind: Service
metadata:
  name: terrace
spec:
  selector: {app.kubernetes.io/name: terrace, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: terrace-router
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: terrace, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: terrace, app.kubernetes.io/component: router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 110
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: terrace-router
          args:
            - --vllm-pd-disaggregation
            - --prefill=http://terrace-prefill-0.terrace-prefill:8000
            - --prefill=http://terrace-prefill-1.terrace-prefill:8000
            - --decode=http://terrace-decode-0.terrace-decode:8000
            - --decode=http://terrace-decode-1.terrace-decode:8000
            - --host=0.0.0.0
            - --port=8000
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            - --worker-startup-timeout-secs=1800
            - --worker-startup-check-interval=2
            - --health-check-interval-secs=1
            - --health-failure-threshold=2
          env:
            # The router presents this key to the workers, whatever its own client sent.
            - name: OPENAI_API_KEY
              valueFrom: {secretKeyRef: {name: terrace, key: api-key}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 29000}
          readinessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
