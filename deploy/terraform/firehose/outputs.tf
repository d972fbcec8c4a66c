output "stream" {
  description = "For `stream` under [sink]."
  value       = aws_kinesis_firehose_delivery_stream.this.name
}

output "error_bucket" {
  description = "Holds the records that were not delivered."
  value       = aws_s3_bucket.errors.id
}

output "role_arn" {
  description = "Firehose's role, for Lake Formation or a KMS key to admit."
  value       = aws_iam_role.firehose.arn
}
