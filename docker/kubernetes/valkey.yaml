# This is the shared tier. It holds prompts, so nothing of it goes to a disk.
apiVersion: v1
kind: Service
metadata:
  name: preheat-valkey
spec:
  selector: {app.kubernetes.io/name: preheat-valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: preheat-valkey
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would each see only some of the purges
  selector:
    matchLabels: {app.kubernetes.io/name: preheat-valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/name: preheat-valkey}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: valkey
          image: valkey/valkey:9
          command: [valkey-server]
          # preheat keeps its snapshots within two thirds of maxmemory, and chooses what goes.
          args: [--maxmemory, 4gb, --maxmemory-policy, volatile-lru, --save, "", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom: {secretKeyRef: {name: preheat, key: VALKEY_PASSWORD}}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe: {tcpSocket: {port: valkey}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: valkey}}
          resources:
            requests: {cpu: 500m, memory: 5Gi}
            limits: {memory: 5Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
