# A task role for each group, so that none can touch another's state, and one role to start tasks.

data "aws_caller_identity" "this" {}
data "aws_partition" "this" {}

locals {
  trust = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = "sts:AssumeRole"
      Principal = { Service = "ecs-tasks.amazonaws.com" }
      Condition = { StringEquals = { "aws:SourceAccount" = data.aws_caller_identity.this.account_id } }
    }]
  })

  # Empty for an image that is not in ECR.
  repositories = [
    for part in regexall("^(\\d{12})\\.dkr\\.ecr\\.([a-z0-9-]+)\\.[^/]+/([^:@]+)", var.image) :
    "arn:${data.aws_partition.this.partition}:ecr:${part[1]}:${part[0]}:repository/${part[2]}"
  ]

  execution = [
    { Action = ["logs:CreateLogStream", "logs:PutLogEvents"], Resource = [for logs in aws_cloudwatch_log_group.mirror : "${logs.arn}:*"] },
    { Action = ["ecr:GetAuthorizationToken"], Resource = [for _ in local.repositories : "*"] },
    { Action = ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"], Resource = local.repositories },
    { Action = ["ssm:GetParameters"], Resource = [for arn in var.secrets : arn if split(":", arn)[2] == "ssm"] },
    # A reference may go on, after the secret's ARN, to name a JSON key.
    { Action = ["secretsmanager:GetSecretValue"], Resource = flatten([for arn in var.secrets : regexall("^arn:[^:]+:secretsmanager(?::[^:]+){4}", arn)]) },
    { Action = ["kms:Decrypt"], Resource = var.secret_kms_key_arns },
  ]

  consumers = { for name, group in local.groups : name => "${var.stream_arn}/consumer/${group.full_name}" }

  group_grants = { for name, consumer in local.consumers : name => [
    { Action = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], Resource = ["${aws_s3_bucket.state.arn}/${name}/*"] },
    # Not narrowed to the prefix, or S3 answers 403 rather than 404 for a missing object.
    { Action = ["s3:ListBucket"], Resource = [aws_s3_bucket.state.arn] },
    { Action = ["kms:GenerateDataKey", "kms:Decrypt"], Resource = compact([var.state_kms_key_arn]) },
    { Action = ["kinesis:RegisterStreamConsumer"], Resource = [var.stream_arn] },
    # A call that names a consumer is judged without the timestamp that ends its ARN.
    # NAME.check is the scratch consumer of `check --deep`.
    {
      Action   = ["kinesis:DescribeStreamConsumer", "kinesis:SubscribeToShard"]
      Resource = [var.stream_arn, consumer, "${consumer}:*", "${consumer}.check", "${consumer}.check:*"]
    },
    { Action = ["kinesis:DeregisterStreamConsumer"], Resource = ["${consumer}.check:*"] },
  ] }
}

resource "aws_iam_role" "execution" {
  name               = "${var.name}-execution"
  assume_role_policy = local.trust
}

resource "aws_iam_role_policy" "execution" {
  role = aws_iam_role.execution.id
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for grant in local.execution : merge(grant, { Effect = "Allow" }) if length(grant.Resource) > 0]
  })
}

resource "aws_iam_role" "task" {
  for_each           = local.groups
  name               = "${each.value.full_name}-task"
  assume_role_policy = local.trust
}

resource "aws_iam_role_policy" "shared" {
  for_each = local.groups
  name     = "source-and-sink"
  role     = aws_iam_role.task[each.key].id
  policy   = var.policy
}

resource "aws_iam_role_policy" "group" {
  for_each = local.groups
  name     = "state-and-consumer"
  role     = aws_iam_role.task[each.key].id
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for grant in local.group_grants[each.key] : merge(grant, { Effect = "Allow" }) if length(grant.Resource) > 0]
  })
}
