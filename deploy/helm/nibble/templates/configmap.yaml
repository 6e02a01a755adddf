apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "nibble.name" . }}
  labels: {{- include "nibble.labels" . | nindent 4 }}
data:
  nibble.toml: | {{- include "nibble.config" . | trim | nindent 4 }}
