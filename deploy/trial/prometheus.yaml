global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
  - ../monitoring/alerts.yaml
scrape_configs:
  - job_name: surlon-coordinator
    static_configs:
      - targets: ["coordinator:9470"]
  - job_name: surlon-site
    static_configs:
      - targets: ["hospital-a:9472", "hospital-b:9472", "hospital-c:9472"]
