# What a site sets. The other rule files read these series, and need no editing.
groups:
  - name: healthctl-site
    rules:
      # Where your copy of healthctl's docs/ is served, without a final slash. Alerts link below it.
      - record: healthctl:docs:info
        expr: vector(1)
        labels:
          url: docs

      # A shared failure on this many nodes is one alert for the cluster.
      - record: healthctl:outage_nodes:min
        expr: vector(3)

      # So are this many silent agents, or this many nodes closed by a check that cannot run.
      - record: healthctl:mass_nodes:min
        expr: clamp_min(0.1 * count(up{job="healthctl"}), 3)

      # Much of a partition is closed at this share of its nodes, and at least 3. Keep it below the fleet guard's.
      - record: healthctl:partition_closed:min
        expr: vector(0.2)

      # An agent is stale when none of its checks has given a result for this long.
      - record: healthctl:stale_seconds:min
        expr: vector(600)

      # A drive's life is running out at this share of its endurance,
      - record: healthctl:drive_endurance_used:min
        expr: vector(0.9)

      # or with its spare blocks less than this above the drive's own floor.
      - record: healthctl:drive_spare_margin:min
        expr: vector(0.1)
