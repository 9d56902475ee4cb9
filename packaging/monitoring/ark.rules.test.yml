# promtool test rules ark.rules.test.yml
#
# Each case has a series that must fire beside one that must not, and looks before and after the
# alert is due.

rule_files: [ark.rules.yml]
evaluation_interval: 30s

tests:
  - name: a request that hangs, but not a failover's pause
    interval: 1m
    input_series:
      - {series: 'ark_volume_longest_wait_seconds{job="ark", volume="db"}', values: 0 0 20 80 140 0}
      - {series: 'ark_volume_longest_wait_seconds{job="ark", volume="web"}', values: 0 0 3 3 3 0}
    alert_rule_test:
      - {alertname: ArkVolumeStalled, eval_time: 2m}
      - alertname: ArkVolumeStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: ark, volume: db, severity: critical}
            exp_annotations:
              summary: A request to volume db has waited 1m 20s.
              runbook: docs/runbook.md#arkvolumestalled
      - {alertname: ArkVolumeStalled, eval_time: 5m}

  - name: new errors, but not old ones
    interval: 1m
    input_series:
      - {series: 'ark_volume_errors_total{job="ark", volume="db", op="write"}', values: 0 0 0 1x20}
      - {series: 'ark_volume_errors_total{job="ark", volume="web", op="write"}', values: 7x23}
    alert_rule_test:
      - {alertname: ArkVolumeErrors, eval_time: 2m}
      - alertname: ArkVolumeErrors
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: ark, volume: db, severity: critical}
            exp_annotations:
              summary: Requests to volume db have failed.
              runbook: docs/runbook.md#arkvolumeerrors
      - {alertname: ArkVolumeErrors, eval_time: 15m}

  - name: a slow volume, unless it is limited on purpose
    interval: 1m
    input_series:
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="db", op="write", le="0.1"}', values: 0+0x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="db", op="write", le="0.25"}', values: 0+1000x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="db", op="write", le="+Inf"}', values: 0+1000x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="web", op="write", le="0.1"}', values: 0+995x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="web", op="write", le="0.25"}', values: 0+1000x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="web", op="write", le="+Inf"}', values: 0+1000x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="capped", op="write", le="0.1"}', values: 0+0x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="capped", op="write", le="0.25"}', values: 0+1000x30}
      - {series: 'ark_volume_latency_seconds_bucket{job="ark", volume="capped", op="write", le="+Inf"}', values: 0+1000x30}
      - {series: 'ark_volume_limited{job="ark", volume="capped"}', values: 1x30}
      - {series: 'ark_volume_limited{job="ark", volume="db"}', values: 0x30}
    alert_rule_test:
      - {alertname: ArkVolumeSlow, eval_time: 10m}
      - alertname: ArkVolumeSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: ark, volume: db, op: write, severity: warning}
            exp_annotations:
              summary: The write p99 of volume db is 248.5ms.
              runbook: docs/runbook.md#arkvolumeslow

  - name: a point that ages, but not one that is old for a moment
    interval: 1m
    input_series:
      - {series: 'ark_volume_newest_point_age_seconds{job="ark", volume="db"}', values: 0+60x10}
      - {series: 'ark_volume_newest_point_age_seconds{job="ark", volume="web"}', values: 0x7 90000 0 0}
    alert_rule_test:
      - {alertname: ArkNewestPointOld, eval_time: 7m}
      - alertname: ArkNewestPointOld
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: ark, volume: db, severity: critical}
            exp_annotations:
              summary: The newest restorable point of volume db is 8m 0s old.
              runbook: docs/runbook.md#arknewestpointold

  - name: stalled history, but not one that is catching up
    interval: 1m
    input_series:
      - {series: 'ark_volume_protection{job="ark", volume="db", state="stalled"}', values: 0 1x5}
      - {series: 'ark_volume_protection{job="ark", volume="web", state="stalled"}', values: 0x6}
      - {series: 'ark_volume_protection{job="ark", volume="web", state="catching-up"}', values: 1x6}
    alert_rule_test:
      - {alertname: ArkHistoryStalled, eval_time: 2m}
      - alertname: ArkHistoryStalled
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: ark, volume: db, severity: critical}
            exp_annotations:
              summary: Volume db is gaining no history.
              runbook: docs/runbook.md#arkhistorystalled

  - name: a gap in every store, for an hour
    interval: 1m
    input_series:
      - {series: 'ark_history_last_gap_timestamp_seconds{job="ark", volume="db", instance="store-1"}', values: 0x4 290x70}
      - {series: 'ark_history_last_gap_timestamp_seconds{job="ark", volume="db", instance="store-2"}', values: 0x4 295x70}
      - {series: 'ark_history_last_gap_timestamp_seconds{job="ark", volume="web", instance="store-1"}', values: 0x4 290x70}
      - {series: 'ark_history_last_gap_timestamp_seconds{job="ark", volume="web", instance="store-2"}', values: 0x75}
    alert_rule_test:
      - {alertname: ArkHistoryGap, eval_time: 4m}
      - alertname: ArkHistoryGap
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: ark, volume: db, severity: warning}
            exp_annotations:
              summary: The history of volume db has a new gap.
              runbook: docs/runbook.md#arkhistorygap
      - {alertname: ArkHistoryGap, eval_time: 70m}

  - name: history with a copy too few
    interval: 1m
    input_series:
      - {series: 'ark_volume_history_copies{job="ark", volume="db"}', values: 2 1x20}
      - {series: 'ark_volume_history_homes{job="ark", volume="db"}', values: 2x21}
      - {series: 'ark_volume_history_copies{job="ark", volume="web"}', values: 1x21}
      - {series: 'ark_volume_history_homes{job="ark", volume="web"}', values: 1x21}
    alert_rule_test:
      - {alertname: ArkHistoryDegraded, eval_time: 10m}
      - alertname: ArkHistoryDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: ark, severity: warning}
            exp_annotations:
              summary: 1 volume(s) are recorded by fewer stores than they should be.
              runbook: docs/runbook.md#arkhistorydegraded

  - name: a fill that stays stuck
    interval: 1m
    input_series:
      - {series: 'ark_restores_stalled{job="ark"}', values: 0 2x15}
      - {series: 'ark_restores_stalled{job="ark-2"}', values: 0x16}
    alert_rule_test:
      - {alertname: ArkRestoreStalled, eval_time: 5m}
      - alertname: ArkRestoreStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: ark, severity: warning}
            exp_annotations:
              summary: 2 restored volume(s) are not being filled.
              runbook: docs/runbook.md#arkrestorestalled

  - name: pools that lose one copy, two, and none
    interval: 1m
    input_series:
      - {series: 'ark_pool_copies{job="ark", pool="thin"}', values: 3 2x20}
      - {series: 'ark_pool_replicas{job="ark", pool="thin"}', values: 3x21}
      - {series: 'ark_pool_write_quorum{job="ark", pool="thin"}', values: 2x21}
      - {series: 'ark_pool_copies{job="ark", pool="dead"}', values: 3 1x20}
      - {series: 'ark_pool_replicas{job="ark", pool="dead"}', values: 3x21}
      - {series: 'ark_pool_write_quorum{job="ark", pool="dead"}', values: 2x21}
      - {series: 'ark_pool_copies{job="ark", pool="whole"}', values: 3x21}
      - {series: 'ark_pool_replicas{job="ark", pool="whole"}', values: 3x21}
      - {series: 'ark_pool_write_quorum{job="ark", pool="whole"}', values: 2x21}
      - {series: 'ark_pool_copies{job="ark", pool="local"}', values: 1x21}
      - {series: 'ark_pool_replicas{job="ark", pool="local"}', values: 1x21}
      - {series: 'ark_pool_write_quorum{job="ark", pool="local"}', values: 1x21}
    alert_rule_test:
      - {alertname: ArkPoolUnavailable, eval_time: 1m}
      - alertname: ArkPoolUnavailable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: ark, pool: dead, severity: critical}
            exp_annotations:
              summary: Part of pool dead has too few copies to serve guests.
              runbook: docs/runbook.md#arkpoolunavailable
      - {alertname: ArkPoolDegraded, eval_time: 10m}
      - alertname: ArkPoolDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: ark, pool: thin, severity: warning}
            exp_annotations:
              summary: Part of pool thin has fewer copies than it should.
              runbook: docs/runbook.md#arkpooldegraded

  - name: lost blocks, found by a scrub or by a guest
    interval: 1m
    input_series:
      - {series: 'ark_scrub_lost_blocks{job="ark"}', values: 0 0 4 4}
      - {series: 'ark_scrub_lost_blocks{job="ark-2"}', values: 0x3}
      - {series: 'ark_chunk_lost_blocks_total{job="ark-2"}', values: 0 0 1 1}
      - {series: 'ark_chunk_lost_blocks_total{job="ark-3"}', values: 5x3}
    alert_rule_test:
      - {alertname: ArkBlocksLost, eval_time: 1m}
      - alertname: ArkBlocksLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: ark, severity: critical}
            exp_annotations:
              summary: Some blocks have no intact copy.
              runbook: docs/runbook.md#arkblockslost
          - exp_labels: {job: ark-2, severity: critical}
            exp_annotations:
              summary: Some blocks have no intact copy.
              runbook: docs/runbook.md#arkblockslost

  - name: a device that fails, one that hangs, a stuck thread, and a hiccup
    interval: 1m
    input_series:
      - {series: 'ark_chunk_device_failed{job="ark", instance="a"}', values: 0 1x3}
      - {series: 'ark_chunk_device_stalled{job="ark", instance="a"}', values: 0x4}
      - {series: 'ark_chunk_report_age_seconds{job="ark", instance="a"}', values: 0x4}
      - {series: 'ark_chunk_device_failed{job="ark", instance="b"}', values: 0x4}
      - {series: 'ark_chunk_device_stalled{job="ark", instance="b"}', values: 0 1x3}
      - {series: 'ark_chunk_report_age_seconds{job="ark", instance="b"}', values: 0x4}
      - {series: 'ark_chunk_device_failed{job="ark", instance="c"}', values: 0x4}
      - {series: 'ark_chunk_device_stalled{job="ark", instance="c"}', values: 0x4}
      - {series: 'ark_chunk_report_age_seconds{job="ark", instance="c"}', values: 0+60x4}
      - {series: 'ark_chunk_device_failed{job="ark", instance="d"}', values: 0x4}
      - {series: 'ark_chunk_device_stalled{job="ark", instance="d"}', values: 0 0 0 1 0}
      - {series: 'ark_chunk_report_age_seconds{job="ark", instance="d"}', values: 0x4}
    alert_rule_test:
      - {alertname: ArkDeviceFailing, eval_time: 1m}
      - alertname: ArkDeviceFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: ark, instance: a, severity: warning}
            exp_annotations:
              summary: Device a has failed or hangs.
              runbook: docs/runbook.md#arkdevicefailing
          - exp_labels: {job: ark, instance: b, severity: warning}
            exp_annotations:
              summary: Device b has failed or hangs.
              runbook: docs/runbook.md#arkdevicefailing
          - exp_labels: {job: ark, instance: c, severity: warning}
            exp_annotations:
              summary: Device c has failed or hangs.
              runbook: docs/runbook.md#arkdevicefailing

  - name: much rot, but not a block or two
    interval: 1m
    input_series:
      - {series: 'ark_chunk_mended_blocks_total{job="ark", instance="a"}', values: 0+1x30}
      - {series: 'ark_chunk_mended_blocks_total{job="ark", instance="b"}', values: 0 2x29}
    alert_rule_test:
      - {alertname: ArkDeviceRotting, eval_time: 5m}
      - alertname: ArkDeviceRotting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: ark, instance: a, severity: warning}
            exp_annotations:
              summary: Device a had more than 10 rotten blocks in a day.
              runbook: docs/runbook.md#arkdevicerotting

  - name: a pool that fills through a change of leader, beside a slow, a still and an emptying one
    interval: 1m
    input_series:
      - {series: 'ark_pool_available_bytes{job="ark", pool="fast", instance="m1"}', values: 60000-60x39 stale}
      - {series: 'ark_pool_available_bytes{job="ark", pool="fast", instance="m2"}', values: _x40 57600-60x50}
      - {series: 'ark_pool_available_bytes{job="ark", pool="slow", instance="m1"}', values: 6000000-60x90}
      - {series: 'ark_pool_available_bytes{job="ark", pool="still", instance="m1"}', values: 5000x90}
      - {series: 'ark_pool_available_bytes{job="ark", pool="freed", instance="m1"}', values: 5000+60x90}
    alert_rule_test:
      - {alertname: ArkPoolFillingUp, eval_time: 30m}
      - alertname: ArkPoolFillingUp
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: ark, pool: fast, severity: warning}
            exp_annotations:
              summary: At this rate pool fast is full within a day.
              runbook: docs/runbook.md#arkpoolfillingup
    promql_expr_test:
      - expr: round(pool:ark_full_in_seconds:1h)
        eval_time: 70m
        exp_samples:
          - {labels: '{job="ark", pool="fast"}', value: 55800}
          - {labels: '{job="ark", pool="slow"}', value: 5995800}
          - {labels: '{job="ark", pool="still"}', value: .inf}
          - {labels: '{job="ark", pool="freed"}', value: .inf}

  - name: one full share of a device is enough
    interval: 1m
    input_series:
      - {series: 'ark_chunk_used_bytes{job="ark", instance="a", server="1"}', values: 80 95x5}
      - {series: 'ark_chunk_capacity_bytes{job="ark", instance="a", server="1"}', values: 100x6}
      - {series: 'ark_chunk_used_bytes{job="ark", instance="a", server="2"}', values: 10x6}
      - {series: 'ark_chunk_capacity_bytes{job="ark", instance="a", server="2"}', values: 100x6}
      - {series: 'ark_chunk_used_bytes{job="ark", instance="b", server="3"}', values: 89x6}
      - {series: 'ark_chunk_capacity_bytes{job="ark", instance="b", server="3"}', values: 100x6}
    alert_rule_test:
      - {alertname: ArkDeviceNearlyFull, eval_time: 2m}
      - alertname: ArkDeviceNearlyFull
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: ark, instance: a, severity: critical}
            exp_annotations:
              summary: Device a is 95% full.
              runbook: docs/runbook.md#arkdevicenearlyfull

  - name: a store that fills, and one in trouble
    interval: 1m
    input_series:
      - {series: 'ark_store_full_in_seconds{job="ark", instance="a"}', values: 80000-60x70}
      - {series: 'ark_store_full_in_seconds{job="ark", instance="b"}', values: 900000x70}
      - {series: 'ark_store_problems{job="ark", instance="a"}', values: 0x70}
      - {series: 'ark_store_problems{job="ark", instance="b"}', values: 1x70}
    alert_rule_test:
      - {alertname: ArkStoreFillingUp, eval_time: 30m}
      - alertname: ArkStoreFillingUp
        eval_time: 65m
        exp_alerts:
          - exp_labels: {job: ark, instance: a, severity: warning}
            exp_annotations:
              summary: At this rate store a is full within a day.
              runbook: docs/runbook.md#arkstorefillingup
      - {alertname: ArkStoreTroubled, eval_time: 5m}
      - alertname: ArkStoreTroubled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: ark, instance: b, severity: warning}
            exp_annotations:
              summary: Store b is full, damaged or unable to merge.
              runbook: docs/runbook.md#arkstoretroubled

  - name: managers that all stand by, that are all dead, and that take over
    interval: 1m
    input_series:
      - {series: 'ark_manager_leader{job="ark", instance="m1"}', values: 1 0x5}
      - {series: 'up{job="ark", instance="m1"}', values: 1x6}
      - {series: 'ark_manager_leader{job="ark-2", instance="m1"}', values: 1 stale}
      - {series: 'up{job="ark-2", instance="m1"}', values: 1 0x5}
      - {series: 'ark_manager_leader{job="ark-3", instance="m1"}', values: 1 0x5}
      - {series: 'ark_manager_leader{job="ark-3", instance="m2"}', values: 0 1x5}
      - {series: 'up{job="ark-3", instance="m2"}', values: 1x6}
      - {series: 'up{job="node", instance="h"}', values: 0x6}
    alert_rule_test:
      - {alertname: ArkNoLeader, eval_time: 1m}
      - alertname: ArkNoLeader
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: ark, severity: critical}
            exp_annotations:
              summary: No manager leads, so nothing can be opened or fail over.
              runbook: docs/runbook.md#arknoleader
          - exp_labels: {job: ark-2, severity: critical}
            exp_annotations:
              summary: No manager leads, so nothing can be opened or fail over.
              runbook: docs/runbook.md#arknoleader
      - {alertname: ArkDaemonDown, eval_time: 3m}
      - alertname: ArkDaemonDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: ark-2, instance: m1, severity: warning}
            exp_annotations:
              summary: m1 does not answer Prometheus.
              runbook: docs/runbook.md#arkdaemondown

  - name: a dead agent, in a cluster that stays degraded
    interval: 1m
    input_series:
      - {series: 'ark_member_up{job="ark", role="agent", member="h1"}', values: 1 0x40}
      - {series: 'ark_member_up{job="ark", role="agent", member="h2"}', values: 1x41}
      - {series: 'ark_member_up{job="ark", role="chunk", member="c"}', values: 0x41}
      - {series: 'ark_cluster_health{job="ark"}', values: 0 1x40}
      - {series: 'ark_cluster_health{job="ark-2"}', values: 0x41}
    alert_rule_test:
      - {alertname: ArkAgentDown, eval_time: 2m}
      - alertname: ArkAgentDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: ark, member: h1, severity: critical}
            exp_annotations:
              summary: Agent h1 is down, and its guests gain no history.
              runbook: docs/runbook.md#arkagentdown
      - {alertname: ArkClusterUnhealthy, eval_time: 20m}
      - alertname: ArkClusterUnhealthy
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: ark, severity: warning}
            exp_annotations:
              summary: The cluster has not been healthy for half an hour.
              runbook: docs/runbook.md#arkclusterunhealthy

  - name: a certificate that is not being renewed
    interval: 5m
    input_series:
      - {series: 'ark_certificate_expiry_timestamp_seconds{job="ark", instance="a"}', values: 864000x30}
      - {series: 'ark_certificate_expiry_timestamp_seconds{job="ark", instance="b"}', values: 5184000x30}
      - {series: 'ark_certificate_expiry_timestamp_seconds{job="ark", instance="c"}', values: 3600+300x30}
    alert_rule_test:
      - {alertname: ArkCertificateExpiring, eval_time: 30m}
      - alertname: ArkCertificateExpiring
        eval_time: 2h
        exp_alerts:
          - exp_labels: {job: ark, instance: a, severity: warning}
            exp_annotations:
              summary: The certificate of a expires within 14 days.
              runbook: docs/runbook.md#arkcertificateexpiring
