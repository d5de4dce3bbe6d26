# Copy to /etc/grafana/provisioning/datasources/, unless Grafana already has your Prometheus.
apiVersion: 1
datasources:
  - name: healthctl
    uid: healthctl
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      timeInterval: 30s  # the scrape interval
