apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "nibble.name" . }}
  labels: {{- include "nibble.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "nibble.selector" . | nindent 6 }}
