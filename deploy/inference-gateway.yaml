# Routes requests among the pods of replicas.yaml, by llm-d's endpoint picker. See docs/replicas.md.
# It expects a Gateway `inference-gateway` in this namespace, of a class that supports the Gateway API Inference Extension.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: trireme}
spec:
  parentRefs: [name: inference-gateway]
  rules:
    # The picker cannot parse TGI's requests. /metrics and the routes that load adapters stay private.
    - matches:
        - path: {type: PathPrefix, value: /v1/chat/completions}
        - path: {type: PathPrefix, value: /v1/completions}
        - path: {type: PathPrefix, value: /v1/responses}
        - path: {type: PathPrefix, value: /v1/messages}
        - path: {type: PathPrefix, value: /v1/models}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: trireme}
      timeouts: {request: 0s}  # None, as an answer may take minutes.
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {name: trireme}
spec:
  selector:
    matchLabels: {app: trireme-replica}
  targetPorts: [number: 8080]
  endpointPickerRef:
    name: trireme-picker
    port: {number: 9002}
    failureMode: FailOpen  # While the picker is down, the gateway chooses a replica itself.
---
apiVersion: v1
kind: ConfigMap
metadata: {name: trireme-picker}
data:
  picker.yaml: |
    apiVersion: llm-d.ai/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - type: prefix-cache-scorer
      - type: queue-scorer
      - type: kv-cache-utilization-scorer
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: prefix-cache-scorer, weight: 3}
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trireme-picker}
spec:
  replicas: 1  # It remembers where it sent each prefix, and two would each know half.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: trireme-picker}
  template:
    metadata:
      labels: {app: trireme-picker}
    spec:
      serviceAccountName: trireme-picker
      terminationGracePeriodSeconds: 130  # Live answers pass through it.
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.11.0
          args:
            - --pool-name=trireme
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/config/picker.yaml
            - --refresh-metrics-interval=250ms  # Each scrape costs a replica a query through Triton.
            - --metrics-endpoint-auth=false  # For its own metrics. The check would need a ClusterRole.
            - --tracing=false
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          readinessProbe: {grpc: {port: 9003, service: inference-extension}, periodSeconds: 2}
          livenessProbe: {grpc: {port: 9003, service: inference-extension}, initialDelaySeconds: 5, periodSeconds: 10}
          resources:
            requests: {cpu: 1, memory: 1Gi}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - {name: config, configMap: {name: trireme-picker}}
---
apiVersion: v1
kind: Service
metadata: {name: trireme-picker}
spec:
  selector: {app: trireme-picker}
  ports: [{name: grpc-ext-proc, port: 9002, targetPort: grpc, appProtocol: kubernetes.io/h2c}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: trireme-picker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: trireme-picker}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: trireme-picker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trireme-picker}
subjects: [{kind: ServiceAccount, name: trireme-picker}]
