# `validate` evaluates no expression, so this plans the module against a mock of AWS.

mock_provider "aws" {
  mock_data "aws_partition" { defaults = { partition = "aws" } }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::111122223333:role/mock" } }
  mock_resource "aws_s3_bucket" { defaults = { bucket = "state", arn = "arn:aws:s3:::state" } }
}

variables {
  name       = "shop"
  image      = "111122223333.dkr.ecr.us-east-1.amazonaws.com/dsql-mirror:0.1.0"
  stream_arn = "arn:aws:kinesis:us-east-1:111122223333:stream/orders-cdc"
  config     = "[sink]\nkind = 'postgres'"
  schema_sql = "CREATE TABLE customers (id int PRIMARY KEY); CREATE TABLE orders (id int PRIMARY KEY);"
  policy     = "{\"Version\": \"2012-10-17\", \"Statement\": []}"
  secrets    = { DSQL_MIRROR__SINK__URL = "arn:aws:secretsmanager:us-east-1:111122223333:secret:sink-AbCdEf:url::" }
  vpc_id     = "vpc-1"
  subnet_ids = ["subnet-1"]
  groups     = [{ name = "orders", include = ["public.orders"], standby = true }, { name = "rest", exclude = ["public.orders"] }]
}

run "each_group_has_its_own_state_and_consumer" {
  command = plan
  assert {
    condition     = output.groups.rest.state_url == "s3://state/rest" && strcontains(aws_iam_role_policy.group["rest"].policy, "state/rest/*")
    error_message = "The state prefix and its grant differ."
  }
  assert {
    condition = alltrue([for ending in ["", ":*", ".check", ".check:*"] :
      strcontains(aws_iam_role_policy.group["rest"].policy, "/consumer/${local.environment.rest.DSQL_MIRROR__SOURCE__CONSUMER}${ending}\"")
    ])
    error_message = "A consumer must be granted both by its name and by its full ARN."
  }
  assert {
    condition     = alltrue([for part in [":repository/dsql-mirror\"", ":secret:sink-AbCdEf\""] : strcontains(aws_iam_role_policy.execution.policy, part)])
    error_message = "ECS could not fetch the image or the secret."
  }
}

run "customer_managed_keys_are_used_and_granted" {
  command = plan
  variables {
    state_kms_key_arn   = "arn:aws:kms:us-east-1:111122223333:key/state"
    secret_kms_key_arns = ["arn:aws:kms:us-east-1:111122223333:key/secrets"]
  }
  assert {
    condition     = length(aws_s3_bucket_server_side_encryption_configuration.state) == 1 && strcontains(aws_iam_role_policy.group["rest"].policy, "key/state")
    error_message = "The state bucket's key is not used, or not granted."
  }
  assert {
    condition     = strcontains(aws_iam_role_policy.execution.policy, "key/secrets")
    error_message = "ECS could not decrypt the secrets."
  }
}

run "the_roles_can_be_made_before_any_task_runs" {
  command = plan
  variables { start = false }
  assert {
    condition     = aws_ecs_service.mirror["orders"].desired_count == 0 && length(aws_iam_role.task) == 2
    error_message = "Expected roles and no tasks."
  }
}

run "a_schema_file_is_refused" {
  command = plan
  variables { config = "[schema]\nfile = 'schema.sql'" }
  expect_failures = [var.config]
}
