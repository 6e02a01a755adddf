{{- define "nibble.name" -}}
{{- $suffix := ternary "" "-nibble" (contains "nibble" .Release.Name) -}}
{{ print .Release.Name $suffix }}
{{- end }}

{{- define "nibble.selector" -}}
app.kubernetes.io/name: nibble
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nibble.labels" -}}
{{ include "nibble.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The server's configuration file. JSON's strings, numbers and lists are TOML's too. */}}
{{- define "nibble.config" -}}
{{- $own := dict "model" .Values.model "host" "0.0.0.0" "port" 8000 "grpc-port" 50051 }}
{{- $_ := set $own "shutdown-delay" .Values.drain.delaySeconds }}
{{- $_ = set $own "shutdown-timeout" .Values.drain.timeoutSeconds }}
{{- $_ = set $own "enable-fine-tuning" .Values.fineTuning.enabled }}
{{- if .Values.gpu }}{{ $_ = set $own "device" "cuda" }}{{ end }}
{{- if .Values.keys.secretName }}
  {{- if .Values.keys.api }}{{ $_ = set $own "api-key-file" "/secrets/keys/api" }}{{ end }}
  {{- if .Values.keys.admin }}{{ $_ = set $own "admin-key-file" "/secrets/keys/admin" }}{{ end }}
{{- end }}
{{- if .Values.tls.secretName }}
  {{- $_ = set $own "ssl-certfile" "/secrets/tls/tls.crt" }}
  {{- $_ = set $own "ssl-keyfile" "/secrets/tls/tls.key" }}
{{- end }}
{{- range $key, $_ := .Values.settings }}
  {{- $name := replace "_" "-" $key }}
  {{- if hasKey $own $name }}
    {{- fail (printf "settings.%s is set by the chart, from its other values" $key) }}
  {{- else if has $name (list "api-key" "admin-key") }}
    {{- fail (printf "settings.%s would put a key in a ConfigMap: use keys.secretName" $key) }}
  {{- end }}
{{- end }}
{{- range $settings := list $own .Values.settings }}
  {{- range $key, $value := $settings }}
    {{- printf "%s = %s\n" $key (toJson $value) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "nibble.probe" -}}
httpGet:
  path: {{ .path }}
  port: http
  scheme: {{ if .Values.tls.secretName }}HTTPS{{ else }}HTTP{{ end }}
timeoutSeconds: 3
{{- end }}
