apiVersion: v1
kind: Service
metadata:
  name: {{ include "nibble.name" . }}
  labels: {{- include "nibble.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{- include "nibble.selector" . | nindent 4 }}
  ports:
    {{- if .Values.tls.secretName }}
    - {name: http, port: 8000, targetPort: http, appProtocol: https}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: https}
    {{- else }}
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
