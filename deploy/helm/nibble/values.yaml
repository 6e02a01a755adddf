# No image is published: build one from deploy/Dockerfile or deploy/Dockerfile.cuda, and push it.
image:
  repository: ""
  tag: ""  # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Hugging Face name, or a folder of the models volume, which is at /models.
model: HuggingFaceTB/SmolLM2-360M-Instruct
# Other flags of `nibble serve`, as in its configuration file.
settings:
  quantization: int4
  log-format: json
env: []

replicas: 1
# Asks for one nvidia.com/gpu for each replica, which then refuses to run on the CPU.
gpu: false
# Threads and the CPU's KV cache are sized from the limits, so set them on a shared node.
resources: {}
# The new pod starts before the old one stops, which takes a spare GPU. Without one, swap these.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}

# A Secret of yours, and the names of its entries. An entry that is named must exist.
keys:
  secretName: ""
  api: api-keys  # One key a line.
  admin: ""      # Likewise.
  hub: ""        # A Hugging Face token.

# A Secret of the type kubernetes.io/tls, for both ports.
tls:
  secretName: ""

# Without a claim, each new pod downloads the model.
models:
  existingClaim: ""

# How long a download and a load may take.
startupSeconds: 1800
drain:
  delaySeconds: 5     # An unready pod still takes requests, until the routers have heard.
  timeoutSeconds: 60  # Then open requests get this long.

service:
  type: ClusterIP
  sessionAffinity: None

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  tlsConfig: {}

# Needs KEDA, and a Prometheus that follows the ServiceMonitor.
autoscaling:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 4
  # Keeps busy replicas once the queue is empty. Set it a little under max-num-seqs.
  runningPerReplica: 48

# Files, jobs and adapters belong to one server, so this allows one replica.
fineTuning:
  enabled: false
  size: 20Gi
  storageClassName: ""
  existingClaim: ""
