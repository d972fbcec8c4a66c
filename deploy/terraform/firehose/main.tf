# A Firehose stream into Iceberg, fed by the mirror or by Kinesis through a Lambda.

data "aws_caller_identity" "this" {}
data "aws_partition" "this" {}
data "aws_region" "this" {}

locals {
  glue       = "arn:${data.aws_partition.this.partition}:glue:${data.aws_region.this.region}:${data.aws_caller_identity.this.account_id}"
  transforms = var.transform == null ? {} : { this = var.transform }

  # The Lambda routes each record itself; the mirror's records are routed by their fields.
  processor = (var.transform == null
    ? { type = "MetadataExtraction", parameters = tomap({ JsonParsingEngine = "JQ-1.6", MetadataExtractionQuery = var.routing_query }) }
    : { type = "Lambda", parameters = tomap({ LambdaArn = aws_lambda_function.transform["this"].arn }) }
  )
}

resource "aws_s3_bucket" "errors" {
  bucket_prefix = "${var.name}-errors-"
}

resource "aws_s3_bucket_public_access_block" "errors" {
  bucket                  = aws_s3_bucket.errors.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_cloudwatch_log_group" "firehose" {
  name              = "/aws/kinesisfirehose/${var.name}"
  retention_in_days = 30
}

resource "aws_cloudwatch_log_stream" "delivery" {
  name           = "DestinationDelivery"
  log_group_name = aws_cloudwatch_log_group.firehose.name
}

resource "aws_kinesis_firehose_delivery_stream" "this" {
  name        = var.name
  destination = "iceberg"

  dynamic "kinesis_source_configuration" {
    for_each = local.transforms
    content {
      kinesis_stream_arn = kinesis_source_configuration.value.stream_arn
      role_arn           = aws_iam_role.firehose.arn
    }
  }

  iceberg_configuration {
    role_arn           = aws_iam_role.firehose.arn
    catalog_arn        = "${local.glue}:catalog"
    buffering_interval = var.buffer_seconds
    s3_backup_mode     = "FailedDataOnly"
    # An append-only stream applies no update and no delete.
    append_only = var.mode == "append"

    dynamic "destination_table_configuration" {
      for_each = var.tables
      iterator = table
      content {
        database_name = table.value.database
        table_name    = table.value.table
        unique_keys   = var.mode == "merge" ? table.value.unique_keys : null
      }
    }

    processing_configuration {
      enabled = true
      processors {
        type = local.processor.type
        dynamic "parameters" {
          for_each = local.processor.parameters
          content {
            parameter_name  = parameters.key
            parameter_value = parameters.value
          }
        }
      }
    }

    s3_configuration {
      role_arn            = aws_iam_role.firehose.arn
      bucket_arn          = aws_s3_bucket.errors.arn
      error_output_prefix = "errors/"
    }

    cloudwatch_logging_options {
      enabled         = true
      log_group_name  = aws_cloudwatch_log_group.firehose.name
      log_stream_name = aws_cloudwatch_log_stream.delivery.name
    }
  }

  # Firehose tries its permissions when it is created.
  depends_on = [aws_iam_role_policy.firehose]
}
