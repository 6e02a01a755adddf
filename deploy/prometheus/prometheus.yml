global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: nibble
    # The name has one address for each replica.
    dns_sd_configs:
      - {names: [nibble], type: A, port: 8000, refresh_interval: 5s}
