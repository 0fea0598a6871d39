apiVersion: v1
kind: Service
metadata:
  name: terrace-decode
spec:
  clusterIP: None
  # A pod keeps its name while it drains; the router does its own health checks.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: terrace, app.kubernetes.io/component: decode}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: terrace-decode
spec:
  serviceName: terrace-decode
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: terrace, app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/name: terrace, app.kubernetes.io/component: decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 110
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: terrace
          image: terrace
          args:
            - serve
            - --config=/etc/terrace/terrace.toml
            - --role=decode
            # A worker pulls only from these, so each prefill replica needs a line.
            - --kv-peer=http://terrace-prefill-0.terrace-prefill:8000
            - --kv-peer=http://terrace-prefill-1.terrace-prefill:8000
          env:
            - name: TERRACE_API_KEY
              valueFrom: {secretKeyRef: {name: terrace, key: api-key}}
            - name: TERRACE_KV_SECRET
              valueFrom: {secretKeyRef: {name: terrace, key: kv-secret}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: terrace, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the model is downloaded and loaded.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/terrace}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: terrace}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
