image:
  repository: "" # required: where you pushed the image
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required: the text of mirror.toml, as --set-file config=mirror.toml. It goes into a ConfigMap,
# so secrets belong in env or envFrom.
config: ""
# The text of schema.sql, if the configuration names that file.
schema: ""
# Required: s3://bucket/prefix. Each group keeps its state in a folder of its name below it.
stateUrl: ""

# One mirror each, with the fan-out consumer RELEASE-NAME. No table may be in two groups.
# include and exclude replace those under [tables]. A group may also set standby, memory and resources.
groups:
  - name: all
#  - name: orders
#    include: [public.orders]
#  - name: rest
#    exclude: [public.orders]

# A second pod, which takes the lease when the first one stops.
standby: false

# The setting limits.memory. It is the mirror's own budget, so keep the pod's limit well above it.
memory: 512MiB
resources:
  requests: { cpu: "1", memory: 1Gi }
  limits: { memory: 1Gi }

# As in a container: AWS_REGION, PGPASSWORD, or any DSQL_MIRROR__SECTION__KEY.
env: []
envFrom: []

serviceAccount:
  create: true
  name: "" # default: the release's name
  annotations: {} # eks.amazonaws.com/role-arn, unless you use Pod Identity

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
