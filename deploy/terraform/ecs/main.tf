# One Fargate service for each group of tables, with one bucket for their state.

data "aws_region" "this" {}

locals {
  groups = { for group in var.groups : group.name => merge(group, { full_name = "${var.name}-${group.name}" }) }

  environment = { for name, group in local.groups : name => merge({
    AWS_REGION                    = data.aws_region.this.region
    DSQL_MIRROR_TOML              = var.config
    DSQL_MIRROR__SCHEMA__SQL      = var.schema_sql
    DSQL_MIRROR__SOURCE__KIND     = "kinesis"
    DSQL_MIRROR__SOURCE__STREAM   = var.stream_arn
    DSQL_MIRROR__SOURCE__CONSUMER = group.full_name
    DSQL_MIRROR__STATE__URL       = "s3://${aws_s3_bucket.state.bucket}/${name}"
    DSQL_MIRROR__TABLES__INCLUDE  = group.include == null ? null : jsonencode(group.include)
    DSQL_MIRROR__TABLES__EXCLUDE  = group.exclude == null ? null : jsonencode(group.exclude)
    # The mirror's own budget; the rest is headroom.
    DSQL_MIRROR__LIMITS__MEMORY = "${floor(group.memory_mib / 2)}MiB"
  }, var.environment) }
}

# Not versioned: the manifest is rewritten every few seconds.
resource "aws_s3_bucket" "state" {
  bucket_prefix = "${var.name}-state-"
}

resource "aws_s3_bucket_server_side_encryption_configuration" "state" {
  count  = var.state_kms_key_arn == null ? 0 : 1
  bucket = aws_s3_bucket.state.id
  rule {
    # Or each renewal of the lease would be a call to KMS.
    bucket_key_enabled = true
    apply_server_side_encryption_by_default {
      sse_algorithm     = "aws:kms"
      kms_master_key_id = var.state_kms_key_arn
    }
  }
}

resource "aws_s3_bucket_public_access_block" "state" {
  bucket                  = aws_s3_bucket.state.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_security_group" "tasks" {
  name_prefix = "${var.name}-"
  vpc_id      = var.vpc_id
}

resource "aws_vpc_security_group_egress_rule" "all" {
  security_group_id = aws_security_group.tasks.id
  ip_protocol       = "-1"
  cidr_ipv4         = "0.0.0.0/0"
}

resource "aws_vpc_security_group_ingress_rule" "http" {
  for_each          = var.http_cidrs
  security_group_id = aws_security_group.tasks.id
  ip_protocol       = "tcp"
  from_port         = 9090
  to_port           = 9090
  cidr_ipv4         = each.key
}

resource "aws_cloudwatch_log_group" "mirror" {
  for_each          = local.groups
  name              = "/dsql-mirror/${each.value.full_name}"
  retention_in_days = var.log_retention_days
}

resource "aws_ecs_cluster" "this" {
  name = var.name
}

resource "aws_ecs_task_definition" "mirror" {
  for_each                 = local.groups
  family                   = each.value.full_name
  requires_compatibilities = ["FARGATE"]
  network_mode             = "awsvpc"
  cpu                      = each.value.cpu
  memory                   = each.value.memory_mib
  execution_role_arn       = aws_iam_role.execution.arn
  task_role_arn            = aws_iam_role.task[each.key].arn

  runtime_platform {
    operating_system_family = "LINUX"
    cpu_architecture        = var.architecture
  }

  # Takes its owner from the image's VOLUME, which lets the non-root user write to it.
  volume {
    name = "spill"
  }

  container_definitions = jsonencode([{
    name                   = "mirror"
    image                  = var.image
    essential              = true
    user                   = "65532:65532"
    readonlyRootFilesystem = true
    linuxParameters        = { capabilities = { drop = ["ALL"] } }
    mountPoints            = [{ sourceVolume = "spill", containerPath = "/tmp" }]
    portMappings           = [{ containerPort = 9090 }]
    environment            = [for name, value in local.environment[each.key] : { name = name, value = value } if value != null]
    secrets                = [for name, arn in var.secrets : { name = name, valueFrom = arn }]
    # The last commit may take 25 s.
    stopTimeout = 40
    # ECS ignores the image's own HEALTHCHECK.
    healthCheck = { command = ["CMD", "/usr/local/bin/dsql-mirror", "healthcheck"], interval = 30, timeout = 5, retries = 3, startPeriod = 10 }
    logConfiguration = {
      logDriver = "awslogs"
      options = {
        awslogs-group         = aws_cloudwatch_log_group.mirror[each.key].name
        awslogs-region        = data.aws_region.this.region
        awslogs-stream-prefix = "task"
      }
    }
  }])
}

resource "aws_ecs_service" "mirror" {
  for_each        = local.groups
  name            = each.value.full_name
  cluster         = aws_ecs_cluster.this.id
  task_definition = aws_ecs_task_definition.mirror[each.key].arn
  launch_type     = "FARGATE"
  desired_count   = var.start ? (each.value.standby ? 2 : 1) : 0
  # The new task waits as a standby, and takes the lease when the old one stops.
  deployment_minimum_healthy_percent = 100
  deployment_maximum_percent         = 200

  deployment_circuit_breaker {
    enable   = true
    rollback = true
  }

  network_configuration {
    subnets          = var.subnet_ids
    security_groups  = [aws_security_group.tasks.id]
    assign_public_ip = var.assign_public_ip
  }

  depends_on = [aws_iam_role_policy.execution, aws_iam_role_policy.shared, aws_iam_role_policy.group]
}
