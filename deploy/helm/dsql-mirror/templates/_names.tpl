{{- define "dsql-mirror.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dsql-mirror.serviceAccount" -}}
{{ .Values.serviceAccount.name | default .Release.Name | quote }}
{{- end }}
