rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="surlon-site",instance="a"}', values: 1x10 0x50 }
      - { series: 'surlon_site_up{site="a"}', values: 1x10 0x50 }
      - { series: 'surlon_run_running{study="stuck"}', values: 1x60 }
      - { series: 'surlon_run_running{study="done"}', values: 0x60 }
      - { series: 'surlon_run_last_trip_timestamp_seconds{study="stuck"}', values: 0x60 }
      - { series: 'surlon_run_last_trip_timestamp_seconds{study="done"}', values: 0x60 }
      - { series: 'surlon_run_errors_total{study="s",site="a",code="policy"}', values: _x30 1x30 }
      - { series: 'surlon_restarts_total{process="nginx"}', values: 0x30 1+1x30 }
      - { series: surlon_certificate_expiry_timestamp_seconds, values: 2593200x60 }
      - { series: 'surlon_node_connected{instance="a"}', values: 1x10 0x50 }
      - { series: 'surlon_node_replies_total{instance="a",code="ok"}', values: 0+9x60 }
      - { series: 'surlon_node_replies_total{instance="a",code="mask_used"}', values: 0x30 1x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 9m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="SurlonProcessDown"}', value: 1 }
          - { labels: '{alertname="SurlonSiteDown"}', value: 1 }
          - { labels: '{alertname="SurlonRunStalled"}', value: 1 }
          - { labels: '{alertname="SurlonRunRefused"}', value: 1 }
          - { labels: '{alertname="SurlonRestarting"}', value: 1 }
          - { labels: '{alertname="SurlonCertificateExpiring"}', value: 1 }
          - { labels: '{alertname="SurlonNodeDisconnected"}', value: 1 }
          - { labels: '{alertname="SurlonNodeRefusing"}', value: 1 }
      - { expr: 'ALERTS{alertname=~"SurlonRunRefused|SurlonNodeRefusing"}', eval_time: 55m, exp_samples: [] }
