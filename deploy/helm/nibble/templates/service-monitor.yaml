{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "nibble.name" . }}
  labels:
    {{- include "nibble.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # Gives job="nibble", which the alerts and the dashboard select.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "nibble.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.tls.secretName }}
      scheme: https
      {{- if not .Values.serviceMonitor.tlsConfig }}
        {{- fail "with TLS, serviceMonitor.tlsConfig must give the certificate's serverName" }}
      {{- end }}
      tlsConfig: {{- toYaml .Values.serviceMonitor.tlsConfig | nindent 8 }}
      {{- end }}
{{- end }}
