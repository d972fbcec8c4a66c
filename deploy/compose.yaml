# Two table groups that share one Kinesis stream, on LocalStack. Nothing here reaches AWS.
name: dsql-mirror

x-aws: &aws
  AWS_ACCESS_KEY_ID: test
  AWS_SECRET_ACCESS_KEY: test
  AWS_REGION: us-east-1
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://localstack:4566
  AWS_EC2_METADATA_DISABLED: "true"

x-settings: &settings
  <<: *aws
  DSQL_MIRROR_TOML: |
    [source]
    kind = "kinesis"
    stream = "shop-cdc"
    [schema]
    file = "/etc/dsql-mirror/schema.sql"
    [sink]
    kind = "iceberg"
    catalog = "sqlite"
    warehouse = "/tmp/warehouse"   # the image's one writable volume
    [commit]
    interval = "2s"

x-mirror: &mirror
  build: ..
  read_only: true
  cap_drop: [ALL]
  # The last commit may take 25 s.
  stop_grace_period: 40s
  volumes:
    - ../config/schema.sql:/etc/dsql-mirror/schema.sql:ro
  depends_on:
    setup: { condition: service_completed_successfully }

services:
  localstack:
    image: localstack/localstack:4.14.0
    environment:
      <<: *aws
      AWS_ENDPOINT_URL: http://127.0.0.1:4566
      SERVICES: kinesis,s3
      DISABLE_EVENTS: "1"
      SKIP_SSL_CERT_DOWNLOAD: "1"
    ports: ["127.0.0.1:4566:4566"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:4566/_localstack/health"]
      interval: 2s
      retries: 60

  setup:
    image: localstack/localstack:4.14.0
    environment: *aws
    entrypoint: [sh, -ec]
    # It runs on every `up`, so it creates only what is missing.
    command:
      - |
        awslocal s3api head-bucket --bucket mirror-state 2>/dev/null || awslocal s3 mb s3://mirror-state
        awslocal kinesis describe-stream-summary --stream-name shop-cdc 2>/dev/null ||
          awslocal kinesis create-stream --stream-name shop-cdc --shard-count 2
        awslocal kinesis wait stream-exists --stream-name shop-cdc
    depends_on:
      localstack: { condition: service_healthy }

  orders:
    <<: *mirror
    environment:
      <<: *settings
      DSQL_MIRROR__TABLES__INCLUDE: public.orders
      DSQL_MIRROR__STATE__URL: s3://mirror-state/orders
      DSQL_MIRROR__SOURCE__CONSUMER: orders
    ports: ["127.0.0.1:9090:9090"]

  customers:
    <<: *mirror
    environment:
      <<: *settings
      DSQL_MIRROR__TABLES__INCLUDE: public.customers
      DSQL_MIRROR__STATE__URL: s3://mirror-state/customers
      DSQL_MIRROR__SOURCE__CONSUMER: customers
    ports: ["127.0.0.1:9091:9090"]
