apiVersion: 1
providers:
  - { name: snapshot-streams, type: file, options: { path: /dashboards } }
