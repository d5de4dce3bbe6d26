# Copy to /etc/grafana/provisioning/dashboards/, and the dashboards to the path below.
apiVersion: 1
providers:
  - name: healthctl
    folder: healthctl
    type: file
    options:
      path: /var/lib/grafana/dashboards/healthctl
