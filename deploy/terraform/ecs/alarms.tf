# Alarms from the logs alone. The lease holder writes a "health" line each minute.

locals {
  health = "{ $.message = \"health\" }"

  # Each fires when its statistic is above the threshold for that many periods of five minutes.
  signals = {
    Unhealthy = {
      pattern = local.health, value = "$.unhealthy", statistic = "Minimum", threshold = 0, periods = 1
      meaning = "The mirror has trouble that needs a person. `dsql-mirror status` gives the remedy."
    }
    FailingTables = {
      pattern = local.health, value = "$.failing_tables", statistic = "Minimum", threshold = 0, periods = 1
      meaning = "Tables keep failing, while the others go on. `dsql-mirror status` names them and says why."
    }
    PausedTables = {
      pattern = local.health, value = "$.paused_tables", statistic = "Minimum", threshold = 0, periods = 1
      meaning = "Tables are paused. `dsql-mirror status` names them, and says how long the stream keeps their records."
    }
    LagSeconds = {
      pattern = local.health, value = "$.lag_seconds", statistic = "Minimum", threshold = var.max_lag_seconds, periods = 2
      meaning = "The sink is far behind the stream. Records are lost once the lag passes the stream's retention."
    }
    DeadLetters = {
      pattern = local.health, value = "$.dead_letters", statistic = "Maximum", threshold = 0, periods = 1
      meaning = "Records could not be applied. Run `dsql-mirror dead-letters list`."
    }
    ForcedReleases = {
      pattern = "\"released changes whose transactions may not be whole\"", value = "1", statistic = "Sum", threshold = 0, periods = 1
      meaning = "Readers may see part of a transaction until the rest arrives."
    }
    LateChanges = {
      pattern = "\"applied changes that came later than\"", value = "1", statistic = "Sum", threshold = 0, periods = 1
      meaning = "Changes came after their cut was published. Raise commit.allowed_lateness."
    }
    FatalErrors = {
      pattern = "{ $.exit_status > 0 }", value = "1", statistic = "Sum", threshold = 0, periods = 1
      meaning = "A task stopped with an error. Its last log line says why."
    }
  }

  alarms = merge([for name, group in local.groups : {
    for metric, signal in local.signals :
    "${group.full_name}-${metric}" => merge(signal, { group = name, metric = metric, namespace = "DsqlMirror/${group.full_name}" })
  }]...)
}

resource "aws_cloudwatch_log_metric_filter" "signal" {
  for_each       = local.alarms
  name           = each.key
  log_group_name = aws_cloudwatch_log_group.mirror[each.value.group].name
  pattern        = each.value.pattern

  metric_transformation {
    namespace = each.value.namespace
    name      = each.value.metric
    value     = each.value.value
  }
}

resource "aws_cloudwatch_metric_alarm" "signal" {
  for_each            = local.alarms
  alarm_name          = each.key
  alarm_description   = each.value.meaning
  namespace           = each.value.namespace
  metric_name         = each.value.metric
  statistic           = each.value.statistic
  comparison_operator = "GreaterThanThreshold"
  threshold           = each.value.threshold
  period              = 300
  evaluation_periods  = each.value.periods
  # Silence has its own alarm, so that an outage pages once.
  treat_missing_data = "notBreaching"
  alarm_actions      = var.alarm_actions
  ok_actions         = var.alarm_actions
}

resource "aws_cloudwatch_metric_alarm" "no_holder" {
  for_each            = local.groups
  alarm_name          = "${each.value.full_name}-NoHolder"
  alarm_description   = "No task holds the lease, so nothing is mirrored. Read the service's events and logs."
  namespace           = "DsqlMirror/${each.value.full_name}"
  metric_name         = "Unhealthy"
  statistic           = "SampleCount"
  comparison_operator = "LessThanThreshold"
  threshold           = 1
  period              = 60
  evaluation_periods  = 5
  treat_missing_data  = "breaching"
  alarm_actions       = var.alarm_actions
  ok_actions          = var.alarm_actions
}
