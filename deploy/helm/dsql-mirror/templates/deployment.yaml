{{- if not (hasPrefix "s3://" .Values.stateUrl) }}
{{- fail "stateUrl must be s3://bucket/prefix, since the state has to outlive the pod" }}
{{- end }}
{{- $seen := dict }}
{{- range .Values.groups }}
{{- if hasKey $seen .name }}{{ fail (printf "two groups are named %s" .name) }}{{ end }}
{{- $_ := set $seen .name true }}
{{- $labels := printf "%s\napp.kubernetes.io/component: %q" (include "dsql-mirror.labels" $) .name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ .name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ dig "standby" $.Values.standby . | ternary 2 1 }}
  # The new pod waits as a standby, which counts as ready, and takes the lease when the old one stops.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        # Settings are read only at the start.
        checksum/config: {{ list $.Values.config $.Values.schema | toJson | sha256sum | quote }}
        {{- with $.Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "dsql-mirror.serviceAccount" $ }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The last commit may take 25 s.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: mirror
          image: {{ required "image.repository is missing" $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          env:
            - { name: DSQL_MIRROR_CONFIG, value: /etc/dsql-mirror/mirror.toml }
            - { name: DSQL_MIRROR__STATE__URL, value: {{ printf "%s/%s" (trimSuffix "/" $.Values.stateUrl) .name | quote }} }
            - { name: DSQL_MIRROR__SOURCE__CONSUMER, value: {{ $.Release.Name }}-{{ .name }} }
            - { name: DSQL_MIRROR__LIMITS__MEMORY, value: {{ .memory | default $.Values.memory | quote }} }
            {{- range $key, $patterns := pick . "include" "exclude" }}
            - { name: DSQL_MIRROR__TABLES__{{ upper $key }}, value: {{ toRawJson $patterns | quote }} }
            {{- end }}
            {{- with $.Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom: {{ toJson $.Values.envFrom }}
          ports:
            - { name: http, containerPort: 9090 }
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ .resources | default $.Values.resources | toJson }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: config, mountPath: /etc/dsql-mirror, readOnly: true }
            - { name: spill, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: {{ $.Release.Name | quote }} } }
        # On disk: the index spills here to save memory.
        - { name: spill, emptyDir: {} }
      # A standby on the holder's node would fail with it.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
{{- end }}
