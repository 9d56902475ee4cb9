# Prometheus rules for Ark. Each cluster is one scrape job whose name starts with "ark".
# Every alert has a section of its name in docs/runbook.md, and a case in ark.rules.test.yml.
#
# "critical" means that guests suffer or data is at risk now; "warning" can wait for the morning.

groups:
  - name: ark-records
    rules:
      - record: volume:ark_latency_seconds:p99_5m
        expr: >-
          histogram_quantile(0.99,
            sum by (job, volume, op, le) (rate(ark_volume_latency_seconds_bucket[5m])))
      # Without the instance, so that the trend outlives a change of leader.
      - record: pool:ark_available_bytes:max
        expr: max by (job, pool) (ark_pool_available_bytes)
      # Infinite while the pool is not filling.
      - record: pool:ark_full_in_seconds:1h
        expr: >-
          pool:ark_available_bytes:max / (-deriv(pool:ark_available_bytes:max[1h]) > 0)
          or pool:ark_available_bytes:max + Inf

  - name: ark-guests
    rules:
      - alert: ArkVolumeStalled
        expr: max by (job, volume) (ark_volume_longest_wait_seconds) > 10
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: A request to volume {{ $labels.volume }} has waited {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#arkvolumestalled
      - alert: ArkVolumeErrors
        expr: sum by (job, volume) (increase(ark_volume_errors_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Requests to volume {{ $labels.volume }} have failed.
          runbook: docs/runbook.md#arkvolumeerrors
      - alert: ArkVolumeSlow
        expr: >-
          volume:ark_latency_seconds:p99_5m{op!="zero"} > 0.1
          unless on (job, volume) ark_volume_limited == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.op }} p99 of volume {{ $labels.volume }} is {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#arkvolumeslow

  - name: ark-history
    rules:
      - alert: ArkNewestPointOld
        expr: max by (job, volume) (ark_volume_newest_point_age_seconds) > 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The newest restorable point of volume {{ $labels.volume }} is {{ $value | humanizeDuration }} old.
          runbook: docs/runbook.md#arknewestpointold
      - alert: ArkHistoryStalled
        expr: max by (job, volume) (ark_volume_protection{state="stalled"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Volume {{ $labels.volume }} is gaining no history.
          runbook: docs/runbook.md#arkhistorystalled
      # A gap in one store alone loses no point.
      - alert: ArkHistoryGap
        expr: time() - (min by (job, volume) (ark_history_last_gap_timestamp_seconds) > 0) < 3600
        labels: {severity: warning}
        annotations:
          summary: The history of volume {{ $labels.volume }} has a new gap.
          runbook: docs/runbook.md#arkhistorygap
      - alert: ArkHistoryDegraded
        expr: count by (job) (ark_volume_history_copies < ark_volume_history_homes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} volume(s) are recorded by fewer stores than they should be.'
          runbook: docs/runbook.md#arkhistorydegraded
      - alert: ArkRestoreStalled
        expr: max by (job) (ark_restores_stalled) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} restored volume(s) are not being filled.'
          runbook: docs/runbook.md#arkrestorestalled

  - name: ark-redundancy
    rules:
      - alert: ArkPoolUnavailable
        expr: max by (job, pool) (ark_pool_copies < ark_pool_write_quorum)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Part of pool {{ $labels.pool }} has too few copies to serve guests.
          runbook: docs/runbook.md#arkpoolunavailable
      - alert: ArkPoolDegraded
        expr: max by (job, pool) ((ark_pool_copies < ark_pool_replicas) >= ark_pool_write_quorum)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Part of pool {{ $labels.pool }} has fewer copies than it should.
          runbook: docs/runbook.md#arkpooldegraded
      - alert: ArkBlocksLost
        expr: >-
          max by (job) (ark_scrub_lost_blocks) > 0
          or sum by (job) (increase(ark_chunk_lost_blocks_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Some blocks have no intact copy.
          runbook: docs/runbook.md#arkblockslost
      - alert: ArkDeviceFailing
        expr: >-
          max by (job, instance) (ark_chunk_device_failed + ark_chunk_device_stalled) > 0
          or max by (job, instance) (ark_chunk_report_age_seconds) > 10
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Device {{ $labels.instance }} has failed or hangs.
          runbook: docs/runbook.md#arkdevicefailing
      - alert: ArkDeviceRotting
        expr: sum by (job, instance) (increase(ark_chunk_mended_blocks_total[1d])) > 10
        labels: {severity: warning}
        annotations:
          summary: Device {{ $labels.instance }} had more than 10 rotten blocks in a day.
          runbook: docs/runbook.md#arkdevicerotting

  - name: ark-space
    rules:
      # A trend of a few minutes, as in a new cluster's first import, predicts nothing.
      - alert: ArkPoolFillingUp
        expr: pool:ark_full_in_seconds:1h < 24 * 3600
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: At this rate pool {{ $labels.pool }} is full within a day.
          runbook: docs/runbook.md#arkpoolfillingup
      - alert: ArkDeviceNearlyFull
        expr: max by (job, instance) (ark_chunk_used_bytes / ark_chunk_capacity_bytes) > 0.9
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Device {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          runbook: docs/runbook.md#arkdevicenearlyfull
      - alert: ArkStoreFillingUp
        expr: ark_store_full_in_seconds < 24 * 3600
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: At this rate store {{ $labels.instance }} is full within a day.
          runbook: docs/runbook.md#arkstorefillingup
      - alert: ArkStoreTroubled
        expr: ark_store_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Store {{ $labels.instance }} is full, damaged or unable to merge.
          runbook: docs/runbook.md#arkstoretroubled

  - name: ark-daemons
    rules:
      # The second half covers a job whose managers are all down.
      - alert: ArkNoLeader
        expr: >-
          max by (job) (ark_manager_leader) == 0
          or (max by (job) (up{job=~"ark.*"}) unless max by (job) (ark_manager_leader))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No manager leads, so nothing can be opened or fail over.
          runbook: docs/runbook.md#arknoleader
      # Its own metrics are gone with it, so none of the alerts on history can speak for its volumes.
      - alert: ArkAgentDown
        expr: max by (job, member) (ark_member_up{role="agent"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Agent {{ $labels.member }} is down, and its guests gain no history.
          runbook: docs/runbook.md#arkagentdown
      - alert: ArkDaemonDown
        expr: up{job=~"ark.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} does not answer Prometheus.'
          runbook: docs/runbook.md#arkdaemondown
      - alert: ArkClusterUnhealthy
        expr: max by (job) (ark_cluster_health) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The cluster has not been healthy for half an hour.
          runbook: docs/runbook.md#arkclusterunhealthy
      # A certificate is renewed with 60 days left, unless its holder has a shorter period.
      - alert: ArkCertificateExpiring
        expr: >-
          min by (job, instance) (ark_certificate_expiry_timestamp_seconds
            and changes(ark_certificate_expiry_timestamp_seconds[1d]) == 0) - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.instance }} expires within 14 days.
          runbook: docs/runbook.md#arkcertificateexpiring
