apiVersion: 1
providers:
  - name: nibble
    options:
      path: $GF_PATHS_PROVISIONING/dashboards
