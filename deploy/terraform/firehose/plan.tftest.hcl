# `validate` evaluates no expression, so this plans the module against a mock of AWS.

mock_provider "aws" {
  mock_data "aws_partition" { defaults = { partition = "aws" } }
  mock_data "aws_region" { defaults = { region = "us-east-1" } }
  mock_data "aws_caller_identity" { defaults = { account_id = "111122223333" } }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::111122223333:role/mock" } }
  mock_resource "aws_s3_bucket" { defaults = { arn = "arn:aws:s3:::errors" } }
}

variables {
  name             = "shop"
  warehouse_bucket = "lake"
  routing_query    = "{destinationTableName: ._cdc_table}"
  tables           = [{ database = "public", table = "orders", unique_keys = ["id"] }]
}

run "direct_put_appends_and_routes_by_query" {
  command = plan
  variables { mode = "append" }
  assert {
    condition     = aws_kinesis_firehose_delivery_stream.this.iceberg_configuration[0].append_only && local.processor.type == "MetadataExtraction"
    error_message = "Expected an append-only stream with no Lambda."
  }
}

run "kinesis_merges_through_the_lambda" {
  command = plan
  variables {
    mode = "merge"
    # A plan only hashes the zip, so any file serves.
    transform = { stream_arn = "arn:aws:kinesis:us-east-1:111122223333:stream/orders-cdc", zip = "lambda.tf" }
  }
  assert {
    condition     = !aws_kinesis_firehose_delivery_stream.this.iceberg_configuration[0].append_only && local.processor.type == "Lambda"
    error_message = "Expected a stream that updates and deletes, with a Lambda."
  }
}

run "keys_and_lake_formation_are_granted" {
  command = plan
  variables {
    mode           = "append"
    kms_key_arns   = ["arn:aws:kms:us-east-1:111122223333:key/lake"]
    lake_formation = true
  }
  assert {
    condition     = alltrue([for part in ["key/lake", "lakeformation:GetDataAccess"] : strcontains(aws_iam_role_policy.firehose.policy, part)])
    error_message = "Firehose could not reach the tables."
  }
}
