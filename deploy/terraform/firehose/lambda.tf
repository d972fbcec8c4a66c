# The transform: the mirror's binary under the name `bootstrap`.

resource "aws_cloudwatch_log_group" "transform" {
  for_each          = local.transforms
  name              = "/aws/lambda/${var.name}"
  retention_in_days = 30
}

resource "aws_iam_role" "transform" {
  for_each = local.transforms
  name     = "${var.name}-transform"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "lambda.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "transform" {
  for_each = local.transforms
  role     = aws_iam_role.transform[each.key].id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect   = "Allow"
      Action   = ["logs:CreateLogStream", "logs:PutLogEvents"]
      Resource = "${aws_cloudwatch_log_group.transform[each.key].arn}:*"
    }]
  })
}

resource "aws_lambda_function" "transform" {
  for_each         = local.transforms
  function_name    = var.name
  role             = aws_iam_role.transform[each.key].arn
  filename         = each.value.zip
  source_code_hash = filebase64sha256(each.value.zip)
  runtime          = "provided.al2023"
  handler          = "bootstrap"
  architectures    = [each.value.architecture]
  memory_size      = 512
  timeout          = 60

  # Set here so that the operations it sends always suit the stream.
  environment {
    variables = { DSQL_MIRROR__SINK__MODE = var.mode }
  }

  depends_on = [aws_iam_role_policy.transform]
}
