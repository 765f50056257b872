apiVersion: 1
providers:
  - name: evomesh
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
