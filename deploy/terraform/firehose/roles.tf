locals {
  buckets = ["arn:${data.aws_partition.this.partition}:s3:::${var.warehouse_bucket}", aws_s3_bucket.errors.arn]

  grants = [
    {
      Action = ["glue:GetDatabase", "glue:GetTable", "glue:UpdateTable"]
      Resource = distinct(flatten([for table in var.tables : [
        "${local.glue}:catalog", "${local.glue}:database/${table.database}", "${local.glue}:table/${table.database}/${table.table}"
      ]]))
    },
    { Action = ["s3:GetBucketLocation", "s3:ListBucket", "s3:ListBucketMultipartUploads"], Resource = local.buckets },
    { Action = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"], Resource = formatlist("%s/*", local.buckets) },
    { Action = ["kms:GenerateDataKey", "kms:Decrypt"], Resource = var.kms_key_arns },
    # This action takes no resource; Lake Formation's own grants narrow it.
    { Action = ["lakeformation:GetDataAccess"], Resource = var.lake_formation ? ["*"] : [] },
    { Action = ["logs:PutLogEvents"], Resource = [aws_cloudwatch_log_stream.delivery.arn] },
    {
      Action   = ["kinesis:DescribeStream", "kinesis:ListShards", "kinesis:GetShardIterator", "kinesis:GetRecords"]
      Resource = [for transform in local.transforms : transform.stream_arn]
    },
    {
      Action   = ["lambda:InvokeFunction", "lambda:GetFunctionConfiguration"]
      Resource = [for function in aws_lambda_function.transform : function.arn]
    },
  ]
}

resource "aws_iam_role" "firehose" {
  name = "${var.name}-firehose"
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = "sts:AssumeRole"
      Principal = { Service = "firehose.amazonaws.com" }
      Condition = { StringEquals = { "sts:ExternalId" = data.aws_caller_identity.this.account_id } }
    }]
  })
}

resource "aws_iam_role_policy" "firehose" {
  role = aws_iam_role.firehose.id
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for grant in local.grants : merge(grant, { Effect = "Allow" }) if length(grant.Resource) > 0]
  })
}
