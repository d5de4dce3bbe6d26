# Each runbook_url is the remedy of the alert's reason, below the address in site.yml.
groups:
  - name: healthctl-cluster
    rules:
      - alert: HealthctlSharedOutage
        expr: code:healthctl_outage:nodes
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.code }} on {{ $value }} nodes: look at what they share, not at the nodes"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#
            {{- range printf "topk(1, sum by (code, reason) (rack_reason:healthctl_nodes:count{code=%q, scope='shared', status='fail'}))" $labels.code | query }}
            {{- .Labels.code | toLower }}-{{ .Labels.reason | toLower }}{{ end }}

      - alert: HealthctlCheckBroken
        expr: check:healthctl_broken:nodes
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The check {{ $labels.check }} cannot run on {{ $value }} nodes, and has closed them"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#
            {{- range printf "topk(1, count by (code, reason) (node_reason:healthctl_denial:weight{check=%q, scope='agent'}))" $labels.check | query }}
            {{- .Labels.code | toLower }}-{{ .Labels.reason | toLower }}{{ end }}

      # Whatever the scope: a mistaken config closes every node with a fault of its own.
      - alert: HealthctlPartitionClosed
        expr: |
          sum by (partition) (node_partition:healthctl_closed:bool) >= 3
          and avg by (partition) (node_partition:healthctl_closed:bool) >= scalar(healthctl:partition_closed:min)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value }} nodes of {{ with $labels.partition }}partition {{ . }}{{ else }}the cluster{{ end }}
            take no jobs: look for one cause
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#
            {{- range query "topk(1, count by (code, reason) (node_reason:healthctl_denial:weight))" }}
            {{- .Labels.code | toLower }}-{{ .Labels.reason | toLower }}{{ end }}

      - alert: HealthctlFleetGuardTripped
        expr: count by (subject) (healthctl_finding{code="AGENT", reason="FLEET_GUARD"})
        labels:
          severity: critical
        annotations:
          summary: "So many nodes are drained for {{ $labels.subject }} that {{ $value }} more keep taking jobs"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#agent-fleet_guard

      - alert: HealthctlManyAgentsDown
        expr: job:healthctl_mass_silence:nodes
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} agents are silent: look at the network, the power or the last rollout"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#agent_down-prolog

      # A bad config reaches every node at once, so these are counted too.
      - alert: HealthctlAgentWarning
        expr: |
          sum by (code, reason) (rack_reason:healthctl_nodes:count{code="AGENT", reason!~"FLEET_GUARD|OUT_OF_SERVICE"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.code }}[{{ $labels.reason }}] on {{ $value }} of the nodes"
          runbook_url: &own_reason >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#
            {{- $labels.code | toLower }}-{{ $labels.reason | toLower }}

  - name: healthctl-node
    rules:
      # One alert however many reasons, and none for a node that only shares an outage or is in maintenance.
      - alert: HealthctlNodeClosed
        expr: |
          group by (node, rack) (
              node_reason:healthctl_denial:weight
              unless on (code, scope) code:healthctl_outage:nodes
              unless on (check, scope) check:healthctl_broken:nodes
          )
          unless on (node) node_reason:healthctl_denial:weight{code="MAINTENANCE", reason="PAUSED"}
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.node }} takes no jobs:
            {{- range printf "node_reason:healthctl_denial:weight{node=%q}" $labels.node | query | sortByLabel "code" }}
            {{ .Labels.code }}[{{ .Labels.reason }}]{{ end }}
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#
            {{- range printf "topk(1, node_reason:healthctl_denial:weight{node=%q})" $labels.node | query }}
            {{- .Labels.code | toLower }}-{{ .Labels.reason | toLower }}{{ end }}

      - alert: HealthctlHealthyButOut
        expr: group by (node, rack, obstacle) (healthctl_slurm_healthy_but_out)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} is healthy but out of service ({{ $labels.obstacle }}): see healthctl status"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#agent-out_of_service

      - alert: HealthctlAgentDown
        expr: node:healthctl_gate:code == 5 unless on () job:healthctl_mass_silence:nodes
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.node }} does not answer"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#agent_down-prolog

      - alert: HealthctlAgentStale
        expr: node:healthctl_result_age:seconds > scalar(healthctl:stale_seconds:min)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.node }} answers, but its checks have stopped or its clock is wrong"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#check_error-stale

      - alert: HealthctlRepeatOffender
        expr: |
          group by (node, rack, code, reason) (
              node_reason:healthctl_finding:present{code="REPEAT_OFFENDER"}
              or node_reason:healthctl_finding:present{reason="REPEAT_OFFENDER"}
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} keeps failing, and needs repair: {{ $labels.code }}[{{ $labels.reason }}]"
          runbook_url: *own_reason

  # These read a series for every check or part of every node, and wait ten minutes or more anyway.
  - name: healthctl-node-slow
    interval: 2m
    rules:
      # A storage outage leaves a stuck probe on every node.
      - alert: HealthctlProbeStuck
        expr: |
          max by (node, rack, check) (healthctl_probes_stuck > 0)
          unless on (node, check) (
              node_reason:healthctl_finding:present and on (code, scope) code:healthctl_outage:nodes
          )
          unless on (check) check:healthctl_broken:nodes
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A probe of {{ $labels.check }} on {{ $labels.node }} will not end"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#check_error-timeout

      - alert: HealthctlSpareRowsRunningOut
        expr: sum by (node, rack, gpu) (healthctl_hbm_banks{spare_rows=~"low|none"}) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} has a memory bank with one spare row or none"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#hbm_remap-spares_exhausted

      - alert: HealthctlDriveWearingOut
        expr: |
          max by (node, rack, drive) (healthctl_nvme_endurance_used_ratio)
          >= scalar(healthctl:drive_endurance_used:min)
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Drive {{ $labels.drive }} of {{ $labels.node }} has used {{ $value | humanizePercentage }} of its life"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#nvme_unhealthy-worn

      # A drive with all its spare blocks is well, even if its own floor is close to that.
      - alert: HealthctlDriveSpareRunningOut
        expr: |
          min by (node, rack, drive) (
              (healthctl_nvme_available_spare_ratio < 1)
              < healthctl_nvme_available_spare_threshold_ratio + scalar(healthctl:drive_spare_margin:min)
          )
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Drive {{ $labels.drive }} of {{ $labels.node }} has {{ $value | humanizePercentage }} of its spare blocks"
          runbook_url: >-
            {{ range query "healthctl:docs:info" }}{{ .Labels.url }}{{ end }}/reasons.md#nvme_unhealthy-spare_low
