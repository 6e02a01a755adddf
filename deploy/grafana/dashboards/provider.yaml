apiVersion: 1
providers:
  - name: nibble
    type: file
    options:
      path: $GF_PATHS_PROVISIONING/dashboards
