# Firehose acknowledges a record long before it tries the table, so only these show a loss.

resource "aws_s3_bucket_metric" "errors" {
  bucket = aws_s3_bucket.errors.id
  name   = "errors"
  filter {
    prefix = "errors/"
  }
}

locals {
  stream = { DeliveryStreamName = aws_kinesis_firehose_delivery_stream.this.name }

  alarms = {
    # Catches every cause, the Lambda's refusals too.
    ErrorObjects = {
      namespace  = "AWS/S3", metric = "PutRequests", statistic = "Sum", threshold = 0
      dimensions = { BucketName = aws_s3_bucket.errors.id, FilterId = aws_s3_bucket_metric.errors.name }
      meaning    = "Records reached the error bucket and are missing from the tables. Each names its cause."
    }
    # S3 publishes request metrics only as best it can, so Firehose's own count backs them up.
    FailedRows = {
      namespace  = "AWS/Firehose", metric = "DeliveryToIceberg.FailedRowCount", statistic = "Sum", threshold = 0
      dimensions = local.stream
      meaning    = "A table refused rows. They are in the error bucket."
    }
    Stale = {
      namespace  = "AWS/Firehose", metric = "DeliveryToIceberg.DataFreshness", statistic = "Maximum", threshold = var.buffer_seconds + 900
      dimensions = local.stream
      meaning    = "Firehose is behind. Read its log group."
    }
  }
}

resource "aws_cloudwatch_metric_alarm" "this" {
  for_each            = local.alarms
  alarm_name          = "${var.name}-${each.key}"
  alarm_description   = each.value.meaning
  namespace           = each.value.namespace
  metric_name         = each.value.metric
  dimensions          = each.value.dimensions
  statistic           = each.value.statistic
  comparison_operator = "GreaterThanThreshold"
  threshold           = each.value.threshold
  period              = 300
  evaluation_periods  = 1
  treat_missing_data  = "notBreaching"
  alarm_actions       = var.alarm_actions
}
