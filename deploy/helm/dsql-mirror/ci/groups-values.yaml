# Turns on every optional part of the chart.
image: { repository: dsql-mirror }
stateUrl: s3://my-mirror-state/shop/
config: |
  [source]
  kind = "kinesis"
  stream = "orders-cdc"
  [schema]
  file = "schema.sql"
  [sink]
  kind = "postgres"
schema: |
  CREATE TABLE customers (id integer PRIMARY KEY);
  CREATE TABLE orders (id bigint PRIMARY KEY);
standby: true
groups:
  - name: orders
    include: [public.orders]
    memory: 2GiB
    resources: { limits: { memory: 4Gi } }
  - name: rest
    exclude: [public.orders]
    standby: false
env:
  - name: DSQL_MIRROR__SINK__URL
    valueFrom: { secretKeyRef: { name: reporting, key: url } }
envFrom:
  - configMapRef: { name: aws }
imagePullSecrets: [{ name: images }]
serviceAccount:
  annotations: { eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/mirror" }
serviceMonitor: { enabled: true, labels: { release: prometheus } }
podAnnotations: { team: data }
nodeSelector: { kubernetes.io/os: linux }
tolerations: [{ key: data, operator: Exists }]
