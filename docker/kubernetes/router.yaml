# Clients call the Service named preheat. Its router keeps each conversation on one replica.
apiVersion: v1
kind: ConfigMap
metadata:
  name: preheat-router
data:
  preheat.toml: |
    admin_key = "env:ADMIN_KEY"
    salt_key = "env:SALT_KEY"
    log_format = "json"
    drain_time = "60s"

    [models.chat]
    source = [                               # one for each pod in replicas.yaml
        "http://preheat-replica-0.preheat-replica:8000/v1",
        "http://preheat-replica-1.preheat-replica:8000/v1",
    ]
    upstream_kind = "preheat"
    api_key = "env:TEAM_KEY"                 # for health checks
    tenant_keys = { team = "env:TEAM_KEY" }  # so that the tenant's quota and purges hold on the replicas

    [tenants.team]
    keys = ["env:TEAM_KEY"]
    max_concurrent = 64
---
apiVersion: v1
kind: Service
metadata:
  name: preheat
spec:
  selector: {app.kubernetes.io/name: preheat-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: preheat-router
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: preheat-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: preheat-router}
    spec:
      terminationGracePeriodSeconds: 90  # the pause below, the drain, and time to stop
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: preheat
          image: registry.example.com/preheat:0.2.0
          args: [--config, /config/preheat.toml]
          envFrom:
            - secretRef: {name: preheat}
          env:
            - name: PREHEAT_SHARED_CACHE  # so that the next router knows of this one's purges
              value: valkey://:$(VALKEY_PASSWORD)@preheat-valkey:6379
          ports:
            - {name: http, containerPort: 8000}
          # /health fails while every replica is down, which restarting the router would not mend.
          startupProbe: {tcpSocket: {port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {tcpSocket: {port: http}}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          lifecycle:
            preStop:  # new connections still arrive until every node has dropped this pod from the Service
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: config, configMap: {name: preheat-router}}
        - {name: cache, emptyDir: {}}
