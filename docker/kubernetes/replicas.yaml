# Each replica has a name of its own, under which router.yaml lists it, and a disk tier that outlives its pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: preheat-replica
data:
  preheat.toml: |
    admin_key = "env:ADMIN_KEY"
    log_format = "json"
    drain_time = "60s"
    device_cache = "2GiB"
    ram_cache = "2GiB"
    disk_cache = "16GiB"

    [tenants.team]
    keys = ["env:TEAM_KEY"]
---
apiVersion: v1
kind: Service
metadata:
  name: preheat-replica
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: preheat-replica}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: preheat-replica
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: preheat-replica}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: preheat-replica
spec:
  serviceName: preheat-replica
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 45  # caches of DNS must give the router a new pod's address before the next pod stops
  selector:
    matchLabels: {app.kubernetes.io/name: preheat-replica}
  template:
    metadata:
      labels: {app.kubernetes.io/name: preheat-replica}
    spec:
      # The drain, and time to save the cache. No pause comes first, since the router tries another replica.
      terminationGracePeriodSeconds: 150
      shareProcessNamespace: true  # as process 1, preheat would not be ended by SIGTERM while it loads a model
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: preheat
          image: registry.example.com/preheat:0.2.0
          args: [--config, /config/preheat.toml]
          envFrom:
            - secretRef: {name: preheat}
          env:
            - name: PREHEAT_MODEL
              value: HuggingFaceTB/SmolLM2-360M-Instruct
            - name: PREHEAT_SHARED_CACHE
              value: valkey://:$(VALKEY_PASSWORD)@preheat-valkey:6379
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the model is downloaded and loaded, which may take 30 minutes.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          # preheat gets five minutes to restart an engine by itself. A lost GPU needs a new process.
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 30}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: preheat-replica}}
        - name: shared-memory  # a GGUF model's slot files pass through it, and count towards the memory limit
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
    - metadata: {name: models}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
