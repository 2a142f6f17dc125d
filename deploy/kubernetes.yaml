# One model over two hosts with a GPU each. For one host, drop the worker and the variables NNODES and MASTER_ADDR.
# It expects the image `trireme`, a claim `models` that both hosts can read, and a secret `trireme` with an `api-key`.
apiVersion: v1
kind: ConfigMap
metadata: {name: trireme}
data:
  MODEL_ID: /models/my-model
  NNODES: "2"
  MASTER_ADDR: trireme-head
  PORT: "8080"
  JSON_OUTPUT: "true"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trireme-head}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: trireme, role: head}
  template:
    metadata:
      labels: {app: trireme, role: head}
    spec:
      terminationGracePeriodSeconds: 110  # Above --graceful-termination-timeout.
      containers:
        - name: trireme
          image: trireme
          envFrom: [configMapRef: {name: trireme}]
          env:
            - name: API_KEY
              valueFrom: {secretKeyRef: {name: trireme, key: api-key}}
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 12, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 12}
          # /health fails while shards restart under live requests, so this one must outlast a reload of the model.
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 30, timeoutSeconds: 12, failureThreshold: 30}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: trireme-worker}
spec:
  serviceName: trireme-worker
  replicas: 1  # NNODES less one.
  ordinals: {start: 1}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: trireme, role: worker}
  template:
    metadata:
      labels: {app: trireme, role: worker}
    spec:
      terminationGracePeriodSeconds: 110
      containers:
        - name: trireme
          image: trireme
          command: [/opt/nvidia/nvidia_entrypoint.sh, trireme, worker]
          envFrom: [configMapRef: {name: trireme}]
          env:
            - name: NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
          lifecycle:
            preStop: {exec: {command: [sleep, "95"]}}  # So that the head can finish its live requests.
          resources:
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
# The rendezvous. The head's own address must resolve before it is ready.
apiVersion: v1
kind: Service
metadata: {name: trireme-head}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: trireme, role: head}
---
apiVersion: v1
kind: Service
metadata: {name: trireme}
spec:
  selector: {app: trireme, role: head}
  ports: [{port: 80, targetPort: http}]
---
# The shards' ports have no authentication, so only these pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: trireme}
spec:
  podSelector:
    matchLabels: {app: trireme}
  ingress:
    - from: [podSelector: {matchLabels: {app: trireme}}]
    - ports: [port: 8080]
