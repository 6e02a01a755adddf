{{- if and .Values.fineTuning.enabled (not .Values.fineTuning.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "nibble.name" . }}
  labels: {{- include "nibble.labels" . | nindent 4 }}
  annotations:
    # Trained adapters outlive `helm uninstall`.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.fineTuning.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.fineTuning.size }}}
{{- end }}
