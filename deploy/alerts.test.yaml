# promtool test rules deploy/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a mirror that vanishes or has only a standby has no holder
    interval: 1m
    input_series:
      - { series: 'dsql_mirror_lease_holder{job="well", instance="a"}', values: 1+0x30 }
      - { series: 'dsql_mirror_lease_holder{job="well", instance="b"}', values: 0+0x30 }
      - { series: 'dsql_mirror_lease_holder{job="gone"}', values: 1 1 stale }
      - { series: 'dsql_mirror_lease_holder{job="waiting"}', values: 0+0x30 }
    alert_rule_test:
      - { alertname: DsqlMirrorNoHolder, eval_time: 4m }
      - alertname: DsqlMirrorNoHolder
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: gone, severity: critical }
            exp_annotations: { summary: "gone: no worker holds the lease" }
          - exp_labels: { job: waiting, severity: critical }
            exp_annotations: { summary: "waiting: no worker holds the lease" }

  - name: only a source that expires can near its retention
    interval: 1m
    input_series:
      - { series: 'dsql_mirror_lag_seconds{job="kinesis"}', values: 50000+0x10 }
      - { series: 'dsql_mirror_source_retention_seconds{job="kinesis"}', values: 86400+0x10 }
      - { series: 'dsql_mirror_lag_seconds{job="files"}', values: 50000+0x10 }
      - { series: 'dsql_mirror_source_retention_seconds{job="files"}', values: 0+0x10 }
    alert_rule_test:
      - alertname: DsqlMirrorLagNearRetention
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: kinesis, severity: critical }
            exp_annotations: { summary: "kinesis: behind by over half of the stream's retention" }

  - name: a table that stays stopped is named, and one that recovers is not
    interval: 1m
    input_series:
      - { series: 'dsql_mirror_table_state{job="m", table="stuck", state="failing"}', values: 1+0x10 }
      - { series: 'dsql_mirror_table_state{job="m", table="brief", state="failing"}', values: 1 1 0+0x8 }
      - { series: 'dsql_mirror_table_state{job="m", table="held", state="paused"}', values: 1+0x10 }
      - { series: 'dsql_mirror_table_retention_left_seconds{job="m", table="stuck"}', values: 80000+0x10 }
      - { series: 'dsql_mirror_table_retention_left_seconds{job="m", table="held"}', values: 3600+0x10 }
    alert_rule_test:
      - alertname: DsqlMirrorTableFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: m, table: stuck, severity: critical }
            exp_annotations: { summary: "m: stuck keeps failing; `dsql-mirror status` says why" }
      - alertname: DsqlMirrorTablePaused
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: m, table: held, severity: warning }
            exp_annotations: { summary: "m: held is paused" }
      - alertname: DsqlMirrorTableNearRetention
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: m, table: held, severity: critical }
            exp_annotations: { summary: "m: records that held lacks leave the stream in 1h 0m 0s" }

  - name: one failed commit stays quiet and many do not
    interval: 1m
    input_series:
      - { series: 'dsql_mirror_commit_failures_total{job="once"}', values: 0 1+0x20 }
      - { series: 'dsql_mirror_commit_failures_total{job="often"}', values: 0+1x20 }
    alert_rule_test:
      - { alertname: DsqlMirrorCommitFailures, eval_time: 4m }
      - alertname: DsqlMirrorCommitFailures
        eval_time: 12m
        exp_alerts:
          - exp_labels: { job: often, severity: warning }
            exp_annotations: { summary: "often: commits keep failing" }
