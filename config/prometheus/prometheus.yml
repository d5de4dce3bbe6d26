# A whole config for a Prometheus of healthctl's own. To use one that you have, copy rule_files and the job.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - rules/*.yml

# To send the alerts to an Alertmanager:
# alerting: { alertmanagers: [static_configs: [targets: ["localhost:9093"]]] }

scrape_configs:
  # The rules rely on this job name, and on the labels node and rack.
  - job_name: healthctl
    # For agents with tls_cert_file and token_file:
    # scheme: https
    # tls_config: { ca_file: /etc/prometheus/healthctl-ca.pem }
    # authorization: { credentials_file: /etc/prometheus/healthctl-token }
    file_sd_configs:
      - files: [targets/*.yml]
    relabel_configs:
      # Unless the target sets it, node is its host.
      - source_labels: [node, __address__]
        regex: ';(.+?)(:\d+)?'
        target_label: node
      - source_labels: [__address__]
        regex: '([^:]+)'
        replacement: '${1}:19400'
        target_label: __address__
