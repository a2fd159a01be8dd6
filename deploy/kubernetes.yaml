# One replica on one Ascend card. For CUDA, ask for nvidia.com/gpu instead.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ascend-serving
data:
  launch.yaml: |  # the server takes a change to its targets, tenants or limits while it runs
    ascend_scheduler_config:
      enabled: true
      chunked_prefill_enabled: true
      slo: {ttft_ms: 2000, tpot_ms: 50}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ascend-serving
spec:
  replicas: 1
  selector:
    matchLabels: {app: ascend-serving}
  template:
    metadata:
      labels: {app: ascend-serving}
    spec:
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false  # a service named vllm would set VLLM_PORT
      securityContext: {runAsUser: 1000, runAsGroup: 100, runAsNonRoot: true}
      containers:
        - name: server
          image: ascend-serving
          imagePullPolicy: IfNotPresent
          env:
            - {name: SERVED_MODEL_NAME, value: qwen}
            - {name: MAX_MODEL_LEN, value: "32768"}
            - {name: ADDITIONAL_CONFIG, value: "@/etc/serving/launch.yaml"}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits: {huawei.com/Ascend910: 1}
          startupProbe:  # 30 minutes to load the model and capture its graphs
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          volumeMounts:
            - {name: model, mountPath: /home/mind/model, readOnly: true}
            - {name: settings, mountPath: /etc/serving, readOnly: true}  # a subPath never updates
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: model}
        - name: settings
          configMap: {name: ascend-serving}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: ascend-serving
spec:
  selector: {app: ascend-serving}
  ports:
    - {name: http, port: 8080, targetPort: http}
