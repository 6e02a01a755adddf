{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- $name := include "nibble.name" . }}
{{- $url := required "autoscaling.prometheusUrl must name your Prometheus" $scaling.prometheusUrl }}
{{- $series := printf "namespace=%q, service=%q" .Release.Namespace $name }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "nibble.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  # The one that asks for more replicas wins.
  triggers:
    {{- range $state := list "waiting" "running" }}
    - type: prometheus
      name: {{ $state }}
      metadata:
        serverAddress: {{ quote $url }}
        query: sum(avg_over_time(vllm:num_requests_{{ $state }}{ {{- $series -}} }[1m]))
        threshold: {{ get $scaling (print $state "PerReplica") | quote }}
    {{- end }}
{{- end }}
