{{- /* A Service's name becomes the Prometheus job, by which the alert rules tell mirrors apart. */}}
{{- range .Values.groups }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ .name }}
  labels: {{- include "dsql-mirror.labels" $ | nindent 4 }}
spec:
  # The status page matters most when the pod is not ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "dsql-mirror.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ .name | quote }}
  ports:
    - { name: http, port: 9090, targetPort: http }
{{- end }}
