output "groups" {
  description = "For each group, what the command line needs to reach it, and its role for further grants."
  value = { for name, group in local.groups : name => {
    service   = aws_ecs_service.mirror[name].name
    state_url = local.environment[name].DSQL_MIRROR__STATE__URL
    log_group = aws_cloudwatch_log_group.mirror[name].name
    role_arn  = aws_iam_role.task[name].arn
    role_name = aws_iam_role.task[name].name
  } }
}

output "security_group_id" {
  description = "For a PostgreSQL sink or a VPC endpoint to admit."
  value       = aws_security_group.tasks.id
}
