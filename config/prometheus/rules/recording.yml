# What the alerts and the fleet dashboard read. Order matters: a rule may use those above it.
#
# A "code" is 0 skip, 1 pass or open, 2 warn, 3 error, 4 fail or closed, 5 silent.
groups:
  - name: healthctl-recording
    rules:
      - record: node:healthctl_gate:code
        expr: |
          4 - 3 * min by (node, rack) (healthctl_gate_open{gate="prolog"})
          or 5 * group by (node, rack) (up{job="healthctl"})

      # Why each closed node is closed. The weights order the reasons as the gate does.
      - record: node_reason:healthctl_denial:weight
        expr: |
          max by (node, rack, check, code, reason, scope, status) (
              4 * healthctl_gate_denial{gate="prolog", check="agent"}
              or 3 * healthctl_gate_denial{gate="prolog", status="fail", scope="node"}
              or 2 * healthctl_gate_denial{gate="prolog", status="fail"}
              or healthctl_gate_denial{gate="prolog"}
          )

      # With the denials, since no check says of itself that it is stale.
      - record: node_reason:healthctl_finding:present
        expr: |
          group by (node, rack, check, code, reason, scope, status) (
              healthctl_finding{status!="pass"} or node_reason:healthctl_denial:weight
          )

      - record: node_check:healthctl_status:code
        expr: |
          4 * group by (node, rack, check) (node_reason:healthctl_finding:present{status="fail"})
          or 3 * group by (node, rack, check) (
              node_reason:healthctl_finding:present{status="error"} or healthctl_check_status{status="error"} == 1
          )
          or 2 * group by (node, rack, check) (node_reason:healthctl_finding:present{status="warn"})
          or max by (node, rack, check) (healthctl_check_status{status="pass"})

      # Sorts nodes by their gate, then by their worst check.
      - record: node:healthctl_trouble:rank
        expr: |
          10 * node:healthctl_gate:code + max by (node, rack) (node_check:healthctl_status:code)
          or 10 * node:healthctl_gate:code

      # The grid of the whole fleet, so that its panel need not read every check of every node.
      - record: node_check:healthctl_status:top200
        expr: |
          (node_check:healthctl_status:code or label_replace(node:healthctl_gate:code, "check", "prolog gate", "", ""))
          and on (node) topk(200, node:healthctl_trouble:rank)

      - record: rack:healthctl_nodes:count
        expr: sum by (rack) (node:healthctl_gate:code == bool 1)
        labels:
          state: open
      - record: rack:healthctl_nodes:count
        expr: sum by (rack) (node:healthctl_gate:code == bool 4)
        labels:
          state: closed
      - record: rack:healthctl_nodes:count
        expr: sum by (rack) (node:healthctl_gate:code == bool 5)
        labels:
          state: silent

      - record: rack:healthctl_waived_nodes:count
        expr: |
          count by (rack) ((node:healthctl_gate:code == 1) and on (node) healthctl_gate_waived{gate="prolog"})

      - record: rack_scope:healthctl_faulty_nodes:count
        expr: |
          count by (rack, scope) (
              group by (node, rack, scope) (
                  node_reason:healthctl_finding:present{status=~"fail|error", code!="MAINTENANCE"}
              )
          )

      - record: rack_reason:healthctl_nodes:count
        expr: count by (rack, check, code, reason, scope, status) (node_reason:healthctl_finding:present)

      # 1 for a node that takes no jobs, but for planned work. Nodes whose agent has not asked Slurm have no partition.
      - record: node_partition:healthctl_closed:bool
        expr: |
          (
              group by (node, partition) (healthctl_slurm_partition_info)
              or on (node) group by (node) (node:healthctl_gate:code < 5)
          )
          * on (node) group_left () (
              0 * group by (node) (node_reason:healthctl_denial:weight{code="MAINTENANCE", reason="PAUSED"})
              or group by (node) (node:healthctl_gate:code == 4 or healthctl_slurm_in_service == 0)
              or 0 * group by (node) (node:healthctl_gate:code)
          )

      # Troubles too wide to be any one node's. By code, since one storage outage shows as several reasons.
      - record: code:healthctl_outage:nodes
        expr: |
          count by (code, scope) (
              group by (node, code, scope) (node_reason:healthctl_finding:present{scope="shared", status="fail"})
          ) >= scalar(healthctl:outage_nodes:min)

      - record: check:healthctl_broken:nodes
        expr: |
          count by (check, scope) (
              group by (node, check, scope) (node_reason:healthctl_denial:weight{scope="agent"})
          ) >= scalar(healthctl:mass_nodes:min)

      - record: job:healthctl_mass_silence:nodes
        expr: count(node:healthctl_gate:code == 5) >= scalar(healthctl:mass_nodes:min)

      - record: node:healthctl_hardware_drains:sum
        expr: sum by (node, rack) (healthctl_hardware_drains_total)

      # A sample only where the count has grown, so that a month of them is cheap to add up. It compares with the sum's
      # previous value, which may be from before a reboot.
      - record: node:healthctl_hardware_drains:new
        expr: node:healthctl_hardware_drains:sum - last_over_time(node:healthctl_hardware_drains:sum[1h] offset 1ms) > 0

  # These read a series for every check or part of every node, and are in no hurry. Keep the interval below half of
  # Prometheus's five minutes of lookback.
  - name: healthctl-recording-slow
    interval: 2m
    rules:
      # By the node's own clock. Maintenance stops the checks on purpose.
      - record: node:healthctl_result_age:seconds
        expr: |
          time() - max by (node, rack) (healthctl_check_last_run_timestamp_seconds)
          unless on (node) node_reason:healthctl_finding:present{code="MAINTENANCE", reason="PAUSED"}

      # The leaders of each rack, which hold those of any choice of racks.
      - record: node_drive:healthctl_endurance_used:top10
        expr: topk by (rack) (10, max by (node, rack, drive) (healthctl_nvme_endurance_used_ratio) > 0)

      - record: node_gpu:healthctl_remapped_rows:top10
        expr: |
          topk by (rack) (10, sum by (node, rack, gpu) (max without (check) (healthctl_hbm_remapped_rows)) > 0)
