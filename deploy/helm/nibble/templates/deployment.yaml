{{- $name := include "nibble.name" . }}
{{- $tuning := .Values.fineTuning }}
{{- if and $tuning.enabled (or .Values.autoscaling.enabled (gt (int .Values.replicas) 1)) }}
  {{- fail "fineTuning.enabled allows one replica and no autoscaling" }}
{{- end }}
{{- $repository := required "image.repository must name your image" .Values.image.repository }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu }}
  {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "nibble.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if $tuning.enabled }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
    {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "nibble.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "nibble.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # So that new settings replace the pods.
        checksum/config: {{ include "nibble.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # A Service named nibble would set NIBBLE_PORT and the like, which are the server's settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- with .Values.drain }}
      terminationGracePeriodSeconds: {{ add .delaySeconds .timeoutSeconds 15 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: nibble
          image: {{ print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/nibble/nibble.toml]
          env:
            - {name: HF_TOKEN_PATH, value: /secrets/keys/hub}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:
            {{- include "nibble.probe" (dict "path" "/health" "Values" .Values) | nindent 12 }}
            periodSeconds: 1
            failureThreshold: {{ int .Values.startupSeconds }}
          readinessProbe:
            {{- include "nibble.probe" (dict "path" "/ready" "Values" .Values) | nindent 12 }}
            periodSeconds: 2
          livenessProbe:
            {{- include "nibble.probe" (dict "path" "/health" "Values" .Values) | nindent 12 }}
            periodSeconds: 10
          resources: {{- toYaml $resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nibble}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            {{- if $tuning.enabled }}
            - {name: state, mountPath: /var/lib/nibble}
            {{- end }}
            {{- if .Values.keys.secretName }}
            - {name: keys, mountPath: /secrets/keys}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /secrets/tls}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: models
          {{- with .Values.models.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- if $tuning.enabled }}
        - name: state
          persistentVolumeClaim: {claimName: {{ $tuning.existingClaim | default $name | quote }}}
        {{- end }}
        {{- if .Values.keys.secretName }}
        - name: keys
          secret:
            secretName: {{ quote .Values.keys.secretName }}
            items:
              {{- range $path, $entry := omit .Values.keys "secretName" }}
              {{- if $entry }}
              - {key: {{ quote $entry }}, path: {{ $path }}}
              {{- end }}
              {{- end }}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
