# promtool test rules tests/lab/alerts.yml
rule_files:
  - ../../config/prometheus/rules/site.yml
  - ../../config/prometheus/rules/recording.yml
  - ../../config/prometheus/rules/alerts.yml
group_eval_order:
  [healthctl-site, healthctl-recording, healthctl-recording-slow, healthctl-cluster, healthctl-node, healthctl-node-slow]
evaluation_interval: 1m

tests:
  - name: a closed node is one alert, linked to its weightiest reason, until it opens
    interval: 1m
    input_series:
      - series: healthctl_gate_denial{node="a", rack="r1", gate="prolog", check="hbm", code="HBM_REMAP", reason="FAILED", scope="node", status="fail"}
        values: 1x5 stale
      - series: healthctl_gate_denial{node="a", rack="r1", gate="prolog", check="gpu", code="CHECK_ERROR", reason="STALE", scope="agent", status="error"}
        values: 1x5 stale
      # Only observed, only at another gate, and in maintenance.
      - series: healthctl_finding{node="b", check="hbm", code="HBM_REMAP", reason="FAILED", scope="node", status="fail"}
        values: 1x9
      - series: healthctl_gate_denial{node="c", gate="validate", check="hbm", code="HBM_REMAP", reason="FAILED", scope="node", status="fail"}
        values: 1x9
      - series: healthctl_gate_denial{node="d", gate="prolog", check="agent", code="MAINTENANCE", reason="PAUSED", scope="node", status="fail"}
        values: 1x9
      - series: healthctl_gate_denial{node="d", gate="prolog", check="hbm", code="HBM_REMAP", reason="FAILED", scope="node", status="fail"}
        values: 1x9
    alert_rule_test:
      - { alertname: HealthctlNodeClosed, eval_time: 1m }
      - alertname: HealthctlNodeClosed
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, node: a, rack: r1 }
            exp_annotations:
              summary: "a takes no jobs: CHECK_ERROR[STALE] HBM_REMAP[FAILED]"
              runbook_url: docs/reasons.md#hbm_remap-failed
      - { alertname: HealthctlNodeClosed, eval_time: 7m }
      - { alertname: HealthctlSharedOutage, eval_time: 3m }
      - { alertname: HealthctlCheckBroken, eval_time: 3m }

  - name: a drill reaches the operator
    interval: 1m
    input_series:
      - series: healthctl_gate_denial{node="a", gate="prolog", check="agent", code="MAINTENANCE", reason="DRILL", scope="node", status="fail"}
        values: 1x5
    alert_rule_test:
      - alertname: HealthctlNodeClosed
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, node: a }
            exp_annotations:
              summary: "a takes no jobs: MAINTENANCE[DRILL]"
              runbook_url: docs/reasons.md#maintenance-drill

  - name: a storage outage is one alert, and hides no node's own fault
    interval: 1m
    input_series:
      - series: healthctl_gate_denial{node="a", gate="prolog", check="vast", code="VAST_NOT_READY", reason="HUNG", scope="shared", status="fail"}
        values: 1x40
      - series: healthctl_gate_denial{node="b", gate="prolog", check="vast", code="VAST_NOT_READY", reason="HUNG", scope="shared", status="fail"}
        values: 1x14 stale
      - series: healthctl_gate_denial{node="c", gate="prolog", check="vast", code="VAST_NOT_READY", reason="TRANSPORT_DEGRADED", scope="shared", status="fail"}
        values: 1x14 stale
      - series: healthctl_gate_denial{node="c", gate="prolog", check="xid", code="XID_ERROR", reason="79", scope="node", status="fail"}
        values: 1x14 stale
      - series: healthctl_probes_stuck{node="a", check="vast"}
        values: 1x40
      - series: healthctl_probes_stuck{node="a", check="gpu"}
        values: 0x40
    alert_rule_test:
      - alertname: HealthctlSharedOutage
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, code: VAST_NOT_READY, scope: shared }
            exp_annotations:
              summary: "VAST_NOT_READY on 3 nodes: look at what they share, not at the nodes"
              runbook_url: docs/reasons.md#vast_not_ready-hung
      - alertname: HealthctlNodeClosed
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, node: c }
            exp_annotations:
              summary: "c takes no jobs: VAST_NOT_READY[TRANSPORT_DEGRADED] XID_ERROR[79]"
              runbook_url: docs/reasons.md#xid_error-79
      - { alertname: HealthctlProbeStuck, eval_time: 12m }
      # The storage is back, and one node is left behind.
      - { alertname: HealthctlSharedOutage, eval_time: 30m }
      - alertname: HealthctlNodeClosed
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, node: a }
            exp_annotations:
              summary: "a takes no jobs: VAST_NOT_READY[HUNG]"
              runbook_url: docs/reasons.md#vast_not_ready-hung
      - alertname: HealthctlProbeStuck
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, node: a, check: vast }
            exp_annotations:
              summary: A probe of vast on a will not end
              runbook_url: docs/reasons.md#check_error-timeout

  - name: a check that breaks everywhere is one alert, and so is the fleet guard
    interval: 1m
    input_series:
      - { series: 'up{job="healthctl", node="a"}', values: 1x9 }
      - series: healthctl_gate_denial{node="a", gate="prolog", check="gpu", code="CHECK_ERROR", reason="CRASHED", scope="agent", status="error"}
        values: 1x9
      - series: healthctl_gate_denial{node="b", gate="prolog", check="gpu", code="CHECK_ERROR", reason="CRASHED", scope="agent", status="error"}
        values: 1x9
      - series: healthctl_gate_denial{node="c", gate="prolog", check="gpu", code="CHECK_ERROR", reason="CRASHED", scope="agent", status="error"}
        values: 1x9
      - series: healthctl_finding{node="d", check="agent", code="AGENT", reason="FLEET_GUARD", subject="CHECK_ERROR[CRASHED]", scope="shared", status="warn"}
        values: _ _ 1x7
      - series: healthctl_finding{node="e", check="agent", code="AGENT", reason="FLEET_GUARD", subject="CHECK_ERROR[CRASHED]", scope="shared", status="warn"}
        values: _ _ 1x7
    alert_rule_test:
      - alertname: HealthctlCheckBroken
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, check: gpu, scope: agent }
            exp_annotations:
              summary: The check gpu cannot run on 3 nodes, and has closed them
              runbook_url: docs/reasons.md#check_error-crashed
      - { alertname: HealthctlNodeClosed, eval_time: 5m }
      - { alertname: HealthctlFleetGuardTripped, eval_time: 1m }
      - alertname: HealthctlFleetGuardTripped
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, subject: "CHECK_ERROR[CRASHED]" }
            exp_annotations:
              summary: So many nodes are drained for CHECK_ERROR[CRASHED] that 2 more keep taking jobs
              runbook_url: docs/reasons.md#agent-fleet_guard

  - name: one silent agent is named, a restart is not, and many are counted
    interval: 1m
    input_series:
      - { series: 'up{job="healthctl", node="a", rack="r1"}', values: 0x30 }
      - { series: 'up{job="healthctl", node="b"}', values: 1x4 0 1x4 0x20 }
      - { series: 'healthctl_gate_open{node="b", gate="prolog"}', values: 1x4 stale 1x4 stale }
      - { series: 'up{job="healthctl", node="c"}', values: 1x10 0x20 }
      - { series: 'healthctl_gate_open{node="c", gate="prolog"}', values: 1x10 stale }
      - { series: 'up{job="another", node="d"}', values: 0x30 }
    alert_rule_test:
      - { alertname: HealthctlAgentDown, eval_time: 4m }
      - alertname: HealthctlAgentDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, node: a, rack: r1 }
            exp_annotations:
              summary: The agent on a does not answer
              runbook_url: docs/reasons.md#agent_down-prolog
      - { alertname: HealthctlManyAgentsDown, eval_time: 8m }
      - alertname: HealthctlManyAgentsDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "3 agents are silent: look at the network, the power or the last rollout"
              runbook_url: docs/reasons.md#agent_down-prolog
      - { alertname: HealthctlAgentDown, eval_time: 25m }

  - name: an agent is stale when all its checks stop, unless it is paused
    interval: 1m
    input_series:
      - { series: 'healthctl_check_last_run_timestamp_seconds{node="a", check="gpu"}', values: 0x20 }
      - { series: 'healthctl_check_last_run_timestamp_seconds{node="b", check="gpu"}', values: 0+60x20 }
      - { series: 'healthctl_check_last_run_timestamp_seconds{node="b", check="all_reduce"}', values: 0x20 }
      - { series: 'healthctl_check_last_run_timestamp_seconds{node="c", check="gpu"}', values: 0x20 }
      - series: healthctl_finding{node="c", check="agent", code="MAINTENANCE", reason="PAUSED", scope="node", status="fail"}
        values: 1x20
    alert_rule_test:
      - { alertname: HealthctlAgentStale, eval_time: 10m }
      - alertname: HealthctlAgentStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, node: a }
            exp_annotations:
              summary: The agent on a answers, but its checks have stopped or its clock is wrong
              runbook_url: docs/reasons.md#check_error-stale

  - name: repeat offenders, be they nodes or parts, and a rejected config
    interval: 1m
    input_series:
      - series: healthctl_finding{node="a", check="agent", code="REPEAT_OFFENDER", reason="DRAINS", scope="node", status="fail"}
        values: 1x5 stale
      - series: healthctl_finding{node="b", check="hbm", code="HBM_REMAP", reason="REPEAT_OFFENDER", scope="node", status="fail"}
        values: 1x5 stale
      - series: healthctl_finding{node="c", check="hbm", code="HBM_REMAP", reason="PENDING", scope="node", status="fail"}
        values: 1x20
      - series: healthctl_finding{node="a", check="agent", code="AGENT", reason="CONFIG_REJECTED", scope="agent", status="warn"}
        values: 1x20
      - series: healthctl_finding{node="b", check="agent", code="AGENT", reason="CONFIG_REJECTED", scope="agent", status="warn"}
        values: 1x20
    alert_rule_test:
      - alertname: HealthctlRepeatOffender
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, node: a, code: REPEAT_OFFENDER, reason: DRAINS }
            exp_annotations:
              summary: "a keeps failing, and needs repair: REPEAT_OFFENDER[DRAINS]"
              runbook_url: docs/reasons.md#repeat_offender-drains
          - exp_labels: { severity: warning, node: b, code: HBM_REMAP, reason: REPEAT_OFFENDER }
            exp_annotations:
              summary: "b keeps failing, and needs repair: HBM_REMAP[REPEAT_OFFENDER]"
              runbook_url: docs/reasons.md#hbm_remap-repeat_offender
      - { alertname: HealthctlRepeatOffender, eval_time: 10m }
      - { alertname: HealthctlAgentWarning, eval_time: 10m }
      - alertname: HealthctlAgentWarning
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, code: AGENT, reason: CONFIG_REJECTED }
            exp_annotations:
              summary: AGENT[CONFIG_REJECTED] on 2 of the nodes
              runbook_url: docs/reasons.md#agent-config_rejected

  - name: parts near the end of their life
    interval: 1m
    input_series:
      - { series: 'healthctl_hbm_banks{node="a", gpu="g0", spare_rows="low"}', values: 0x20 1x20 }
      - { series: 'healthctl_hbm_banks{node="a", gpu="g0", spare_rows="partial"}', values: 4x41 }
      - { series: 'healthctl_nvme_endurance_used_ratio{node="a", drive="d0"}', values: 0.89x20 0.9x20 }
      - { series: 'healthctl_nvme_available_spare_ratio{node="a", drive="d0"}', values: 0.5x20 0.15x20 }
      - { series: 'healthctl_nvme_available_spare_threshold_ratio{node="a", drive="d0"}', values: 0.1x41 }
      - { series: 'healthctl_nvme_available_spare_ratio{node="a", drive="d1"}', values: 1x41 }
      - { series: 'healthctl_nvme_available_spare_threshold_ratio{node="a", drive="d1"}', values: 0.99x41 }
    alert_rule_test:
      - { alertname: HealthctlSpareRowsRunningOut, eval_time: 20m }
      - { alertname: HealthctlDriveWearingOut, eval_time: 20m }
      - { alertname: HealthctlDriveSpareRunningOut, eval_time: 20m }
      - alertname: HealthctlSpareRowsRunningOut
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: info, node: a, gpu: g0 }
            exp_annotations:
              summary: GPU g0 of a has a memory bank with one spare row or none
              runbook_url: docs/reasons.md#hbm_remap-spares_exhausted
      - alertname: HealthctlDriveWearingOut
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: info, node: a, drive: d0 }
            exp_annotations:
              summary: Drive d0 of a has used 90% of its life
              runbook_url: docs/reasons.md#nvme_unhealthy-worn
      - alertname: HealthctlDriveSpareRunningOut
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: info, node: a, drive: d0 }
            exp_annotations:
              summary: Drive d0 of a has 15% of its spare blocks
              runbook_url: docs/reasons.md#nvme_unhealthy-spare_low

  - name: drains add up across a reboot, and those from before the first scrape are not taken for new
    interval: 1m
    input_series:
      - series: healthctl_hardware_drains_total{node="a", check="xid"}
        values: 0 1 1 stale _x20 2 2 3 3
      - series: healthctl_hardware_drains_total{node="b", check="xid"}
        values: 7x30
    promql_expr_test:
      - expr: sum_over_time(node:healthctl_hardware_drains:new[30d])
        eval_time: 30m
        exp_samples:
          - { labels: '{node="a"}', value: 3 }

  - name: much of a partition closed for the nodes' own faults is critical, and two nodes are not
    interval: 1m
    input_series:
      - { series: 'healthctl_gate_open{node="gpu0", gate="prolog"}', values: 0x5 }
      - { series: 'healthctl_slurm_partition_info{node="gpu0", partition="gpu"}', values: 1x5 }
      - { series: 'healthctl_gate_open{node="gpu1", gate="prolog"}', values: 0x5 }
      - { series: 'healthctl_slurm_partition_info{node="gpu1", partition="gpu"}', values: 1x5 }
      - { series: 'healthctl_gate_open{node="gpu2", gate="prolog"}', values: 1x5 }
      - { series: 'healthctl_slurm_partition_info{node="gpu2", partition="gpu"}', values: 1x5 }
      - { series: 'healthctl_gate_open{node="gpu3", gate="prolog"}', values: 1x5 }
      - { series: 'healthctl_slurm_partition_info{node="gpu3", partition="gpu"}', values: 1x5 }
      - { series: 'healthctl_gate_open{node="cpu0", gate="prolog"}', values: 0x5 }
      - { series: 'healthctl_slurm_partition_info{node="cpu0", partition="cpu"}', values: 1x5 }
      - { series: 'healthctl_gate_open{node="cpu1", gate="prolog"}', values: 0x5 }
      - { series: 'healthctl_slurm_partition_info{node="cpu1", partition="cpu"}', values: 1x5 }
      - { series: 'healthctl_slurm_in_service{node="gpu2", state="DOWN+DRAIN"}', values: 0x5 }
      - series: healthctl_gate_denial{node="gpu0", gate="prolog", check="vast", code="VAST_NOT_READY", reason="NOT_MOUNTED", scope="node", status="fail"}
        values: 1x5
    alert_rule_test:
      - { alertname: HealthctlPartitionClosed, eval_time: 1m }
      - alertname: HealthctlPartitionClosed
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, partition: gpu }
            exp_annotations:
              summary: "3 nodes of partition gpu take no jobs: look for one cause"
              runbook_url: docs/reasons.md#vast_not_ready-not_mounted

  - name: a healthy node that stays out of service
    interval: 1m
    input_series:
      - series: healthctl_slurm_healthy_but_out{node="a", obstacle="down"}
        values: 1x40
      - series: healthctl_finding{node="a", check="agent", code="AGENT", reason="OUT_OF_SERVICE", scope="agent", status="warn"}
        values: 1x40
    alert_rule_test:
      - { alertname: HealthctlHealthyButOut, eval_time: 29m }
      - { alertname: HealthctlAgentWarning, eval_time: 31m }
      - alertname: HealthctlHealthyButOut
        eval_time: 31m
        exp_alerts:
          - exp_labels: { severity: warning, node: a, obstacle: down }
            exp_annotations:
              summary: "a is healthy but out of service (down): see healthctl status"
              runbook_url: docs/reasons.md#agent-out_of_service
