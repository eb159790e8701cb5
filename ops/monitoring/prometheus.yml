# For the compose profile. Each name gives one address for each replica of its service.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: snapshot-streams
    dns_sd_configs:
      - { names: [poller, differ, ledger-writer, monitor], type: A, port: 9464 }
