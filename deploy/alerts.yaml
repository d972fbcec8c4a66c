# Prometheus rules. Scrape each mirror, with its standby, as a job of its own, as the chart does.
# docs/operations.md says what to do about each alert.
groups:
  - name: dsql-mirror
    rules:
      - alert: DsqlMirrorNoHolder
        # A dead worker reports nothing, so this remembers for a day which mirrors there were.
        expr: |
          group by (namespace, job) (max_over_time(dsql_mirror_lease_holder[1d]))
            unless group by (namespace, job) (dsql_mirror_lease_holder == 1)
          or absent_over_time(dsql_mirror_lease_holder[1d])
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.job }}: no worker holds the lease" }

      - alert: DsqlMirrorUnhealthy
        expr: min by (namespace, job) (dsql_mirror_healthy) == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.job }}: in trouble; `dsql-mirror status` gives the remedy" }

      - alert: DsqlMirrorTableFailing
        expr: max by (namespace, job, table) (dsql_mirror_table_state{state="failing"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.job }}: {{ $labels.table }} keeps failing; `dsql-mirror status` says why" }

      - alert: DsqlMirrorTablePaused
        # A pause that nobody asked for also makes the mirror unhealthy, which pages.
        expr: max by (namespace, job, table) (dsql_mirror_table_state{state="paused"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: {{ $labels.table }} is paused" }

      - alert: DsqlMirrorTableNearRetention
        expr: min by (namespace, job, table) (dsql_mirror_table_retention_left_seconds) < 6 * 3600
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }}: records that {{ $labels.table }} lacks leave the stream in {{ $value | humanizeDuration }}"

      - alert: DsqlMirrorLagging
        expr: max by (namespace, job) (dsql_mirror_lag_seconds) > 600
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: {{ $value | humanizeDuration }} behind the stream" }

      - alert: DsqlMirrorLagNearRetention
        # A source of files has a retention of 0, and loses nothing.
        expr: max by (namespace, job) (dsql_mirror_lag_seconds / (dsql_mirror_source_retention_seconds > 0)) > 0.5
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.job }}: behind by over half of the stream's retention" }

      - alert: DsqlMirrorCommitFailures
        # The wait is longer than the window, so one failure that a retry mends stays quiet.
        expr: sum by (namespace, job) (increase(dsql_mirror_commit_failures_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: commits keep failing" }

      - alert: DsqlMirrorDeadLetters
        expr: max by (namespace, job) (dsql_mirror_dead_letters) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: {{ $value }} records could not be applied" }

      - alert: DsqlMirrorRescuedValues
        expr: sum by (namespace, job) (increase(dsql_mirror_rescued_values_total[1h])) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: values that fit no column went to _cdc_rescued" }

      - alert: DsqlMirrorUpstreamNotActive
        expr: min by (namespace, job, stream) (dsql_mirror_upstream_active) == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.job }}: the DSQL stream {{ $labels.stream }} is not ACTIVE" }

      - alert: DsqlMirrorVerifyDifferences
        expr: max by (namespace, job, table) (dsql_mirror_verify_differences) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: {{ $value }} rows of {{ $labels.table }} differ from the database" }

      - alert: DsqlMirrorLateChanges
        expr: sum by (namespace, job) (increase(dsql_mirror_late_changes_total[1h])) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: changes came later than commit.allowed_lateness" }

      - alert: DsqlMirrorForcedReleases
        expr: sum by (namespace, job) (increase(dsql_mirror_forced_releases_total[1h])) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: published transactions that may not be whole" }

      - alert: DsqlMirrorMemory
        expr: max by (namespace, job) (dsql_mirror_memory_bytes / dsql_mirror_memory_limit_bytes) > 1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.job }}: using {{ $value | humanizePercentage }} of limits.memory" }
