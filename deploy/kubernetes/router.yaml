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
          # Plain vllm-router checks no key. An image without this file fails, and is not open.
          command: [python, /router.py]
          args:
            - --vllm-pd-disaggregation
            - --prefill=http://terrace-prefill-0.terrace-prefill:8000
            - --prefill=http://terrace-prefill-1.terrace-prefill:8000
            - --decode=http://terrace-decode-0.terrace-decode:8000
            - --decode=http://terrace-decode-1.terrace-decode:8000
            - --host=0.0.0.0
            - --port=8000
            # The workers' own limit. The router reads a body before it checks the key.
            - --max-payload-size=8388608
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            - --worker-startup-timeout-secs=1800
            - --worker-startup-check-interval=2
            - --health-check-interval-secs=1
            - --health-failure-threshold=2
          env:
            # Clients must send this key, and the router presents it to the workers.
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
