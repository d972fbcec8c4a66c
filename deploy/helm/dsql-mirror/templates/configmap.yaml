apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "dsql-mirror.labels" . | nindent 4 }}
data:
  mirror.toml: {{ required "config is missing; pass --set-file config=mirror.toml" .Values.config | toJson }}
  {{- with .Values.schema }}
  schema.sql: {{ toJson . }}
  {{- end }}
