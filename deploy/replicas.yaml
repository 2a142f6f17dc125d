# Replicas of one model, with a GPU each. inference-gateway.yaml routes requests among them. See docs/replicas.md.
# It expects the image `trireme`, and a claim `models` that every host can read.
apiVersion: apps/v1
kind: Deployment
metadata: {name: trireme-replica}
spec:
  replicas: 2
  minReadySeconds: 10  # For the gateway to learn of a new pod before an old one goes.
  progressDeadlineSeconds: 1900  # Above the startup probe's time.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # With no spare GPU, exchange the two numbers.
  selector:
    matchLabels: {app: trireme-replica}
  template:
    metadata:
      labels: {app: trireme-replica}
    spec:
      terminationGracePeriodSeconds: 120  # Above preStop and GRACEFUL_TERMINATION_TIMEOUT together.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: trireme-replica}
      containers:
        - name: trireme
          image: trireme
          # No API_KEY: the endpoint picker cannot send one, and has to read /metrics.
          env:
            - {name: MODEL_ID, value: /models/my-model}
            - {name: PORT, value: "8080"}
            - {name: JSON_OUTPUT, value: "true"}
            - {name: GRACEFUL_TERMINATION_TIMEOUT, value: "90"}
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 12, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 12, failureThreshold: 2}
          # /health fails while shards restart under live requests, so this one must outlast a reload of the model.
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 30, timeoutSeconds: 12, failureThreshold: 30}
          lifecycle:
            # SIGTERM makes it refuse new requests, so the gateway must have stopped sending them by then.
            preStop: {sleep: {seconds: 15}}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: trireme-replica}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: trireme-replica}
---
# The replicas check no key. So Triton's ports are closed, and only these three may reach the HTTP routes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: trireme-replica}
spec:
  podSelector:
    matchLabels: {app: trireme-replica}
  ingress:
    - ports: [port: 8080]
      from:
        - podSelector: {matchLabels: {app: trireme-picker}}
        # The gateway's proxies. Change this if they run in another namespace, or outside the cluster.
        - podSelector: {matchLabels: {gateway.networking.k8s.io/gateway-name: inference-gateway}}
        # Prometheus.
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
