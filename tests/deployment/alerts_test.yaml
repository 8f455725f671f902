# promtool test rules tests/deployment/alerts_test.yaml
# Each case has one fault, and lists every alert that fires. The clock starts at 0, so earlier times are negative.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: all is well, with a slow site, a finished run, a brief outage and a restore
    interval: 1m
    input_series:
      - { series: 'up{job="surlon-site"}', values: 1x10 0 1x60 }
      - { series: 'up{job="other"}', values: 0x60 }
      - { series: 'surlon_check_failing{check="data"}', values: 1x2 0x60 }
      - { series: 'surlon_check_failing{check="disk"}', values: 0x60 }
      - { series: 'surlon_disk_free_bytes{instance="small"}', values: 1000000000x60 }
      - { series: 'surlon_disk_size_bytes{instance="small"}', values: 2000000000x60 }
      - { series: 'surlon_disk_free_bytes{instance="huge"}', values: 500000000000x60 }
      - { series: 'surlon_disk_size_bytes{instance="huge"}', values: 9000000000000x60 }
      - { series: 'surlon_site_up{site="a"}', values: 1x10 0x5 1x60 }
      - { series: 'surlon_run_running{run="moving"}', values: 1x60 }
      - { series: 'surlon_run_halted{run="moving"}', values: 0x20 1x5 0x60 }
      - { series: 'surlon_run_waiting{run="moving",site="a"}', values: 1x60 }
      - { series: 'surlon_run_last_trip_timestamp_seconds{run="moving"}', values: 0+60x60 }
      - { series: 'surlon_run_errors_total{run="moving",code="restored"}', values: _x30 1x30 }
      - { series: 'surlon_run_running{run="done"}', values: 0x60 }
      - { series: 'surlon_run_halted{run="done"}', values: 0x60 }
      - { series: 'surlon_run_last_trip_timestamp_seconds{run="done"}', values: 0x60 }
      - { series: 'surlon_restarts_total{process="nginx"}', values: 0x30 1x30 }
      - { series: surlon_certificate_expiry_timestamp_seconds, values: 2600000x60 }
      - { series: surlon_authority_expiry_timestamp_seconds, values: 15600000x60 }
      - { series: surlon_node_certificate_expiry_timestamp_seconds, values: 2600000x60 }
      - { series: surlon_node_authority_expiry_timestamp_seconds, values: 15600000x60 }
      - { series: surlon_node_approval_expiry_timestamp_seconds, values: 1220000x60 }
      - { series: surlon_node_connected, values: 1x10 0x5 1x60 }
      - { series: 'surlon_node_replies_total{code="ok"}', values: 0+9x60 }
      - { series: 'surlon_node_replies_total{code="restored"}', values: 0x30 1x30 }
      - { series: 'surlon_node_epsilon_spent{instance="a"}', values: 7x60 }
      - { series: 'surlon_node_epsilon_left{instance="a"}', values: 3x60 }
      - { series: 'surlon_node_delta_spent{instance="a"}', values: 0.00007x60 }
      - { series: 'surlon_node_delta_left{instance="a"}', values: 0.00003x60 }
      - { series: 'surlon_node_epsilon_spent{instance="no cap"}', values: 0x60 }
      - { series: 'surlon_node_epsilon_left{instance="no cap"}', values: 0x60 }
      - { series: surlon_node_study_warned, values: 0x60 }
      - { series: surlon_node_offers, values: 0x60 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: [] }

  - name: a daily backup
    interval: 5m
    input_series:
      - { series: surlon_last_backup_timestamp_seconds, values: -90000x300 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 25h, exp_samples: [] }

  - name: a process that is gone or frozen
    interval: 1m
    input_series:
      - { series: 'up{job="surlon-site"}', values: 1x9 0x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 11m, exp_samples: [] }
      - { expr: *firing, eval_time: 13m, exp_samples: [{ labels: '{alertname="SurlonProcessDown"}', value: 1 }] }

  - name: a site that is connected and cannot answer
    interval: 1m
    input_series:
      - { series: surlon_node_connected, values: 1x30 }
      - { series: 'surlon_check_failing{check="ledger"}', values: 0x9 1x10 0x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
      - { expr: *firing, eval_time: 16m, exp_samples: [{ labels: '{alertname="SurlonUnhealthy"}', value: 1 }] }
      - { expr: *firing, eval_time: 25m, exp_samples: [] }

  - name: a full disk
    interval: 1m
    input_series:
      - { series: 'surlon_check_failing{check="disk"}', values: 0x9 1x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: [{ labels: '{alertname="SurlonDiskFull"}', value: 1 }] }

  - name: a disk that fills
    interval: 1m
    input_series:
      - { series: surlon_disk_free_bytes, values: 20000000000x9 5000000000x30 }
      - { series: surlon_disk_size_bytes, values: 100000000000x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 24m, exp_samples: [] }
      - { expr: *firing, eval_time: 26m, exp_samples: [{ labels: '{alertname="SurlonDiskFilling"}', value: 1 }] }

  - name: an old backup
    interval: 5m
    input_series:
      - { series: surlon_last_backup_timestamp_seconds, values: -700000x300 }
    promql_expr_test:
      - { expr: *firing, eval_time: 23h, exp_samples: [] }
      - { expr: *firing, eval_time: 25h, exp_samples: [{ labels: '{alertname="SurlonBackupOld"}', value: 1 }] }

  - name: a site that is not connected
    interval: 1m
    input_series:
      - { series: 'surlon_site_up{site="a"}', values: 1x9 0x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 19m, exp_samples: [] }
      - { expr: *firing, eval_time: 21m, exp_samples: [{ labels: '{alertname="SurlonSiteDown"}', value: 1 }] }

  - name: a site that is connected and silent
    interval: 1m
    input_series:
      - { series: 'surlon_run_running{run="r"}', values: 1x60 }
      - { series: 'surlon_run_halted{run="r"}', values: 0x60 }
      - { series: 'surlon_run_last_trip_timestamp_seconds{run="r"}', values: 0x60 }
      - { series: 'surlon_site_up{site="a"}', values: 1x60 }
      - { series: 'surlon_run_waiting{run="r",site="a"}', values: 1x60 }
    promql_expr_test:
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
      - { expr: *firing, eval_time: 16m, exp_samples: [{ labels: '{alertname="SurlonSiteSilent"}', value: 1 }] }

  - name: a run that stands still
    interval: 1m
    input_series:
      - { series: 'surlon_run_running{run="r"}', values: 1x60 }
      - { series: 'surlon_run_halted{run="r"}', values: 0x60 }
      - { series: 'surlon_run_last_trip_timestamp_seconds{run="r"}', values: 0x60 }
    promql_expr_test:
      - { expr: *firing, eval_time: 29m, exp_samples: [] }
      - { expr: *firing, eval_time: 31m, exp_samples: [{ labels: '{alertname="SurlonRunStalled"}', value: 1 }] }

  - name: a run whose process was killed
    interval: 1m
    input_series:
      - { series: 'surlon_run_running{run="r"}', values: 1x60 }
      - { series: 'surlon_run_halted{run="r"}', values: 0x9 1x50 }
      - { series: 'surlon_run_last_trip_timestamp_seconds{run="r"}', values: 0x60 }
    promql_expr_test:
      - { expr: *firing, eval_time: 19m, exp_samples: [] }
      - { expr: *firing, eval_time: 40m, exp_samples: [{ labels: '{alertname="SurlonRunHalted"}', value: 1 }] }

  - name: a refusal, at the coordinator
    interval: 1m
    input_series:
      - { series: 'surlon_run_errors_total{site="a",code="policy"}', values: _x10 1x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 12m, exp_samples: [{ labels: '{alertname="SurlonRunRefused"}', value: 1 }] }
      - { expr: *firing, eval_time: 30m, exp_samples: [] }

  - name: a child that keeps stopping
    interval: 1m
    input_series:
      - { series: 'surlon_restarts_total{process="nginx"}', values: 0x10 1+1x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: [{ labels: '{alertname="SurlonRestarting"}', value: 1 }] }

  - name: a certificate with 30 days left
    interval: 1m
    input_series:
      - { series: surlon_certificate_expiry_timestamp_seconds, values: 2592600x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="SurlonCertificateExpiring"}', value: 1 }] }

  - name: an authority with 180 days left
    interval: 1m
    input_series:
      - { series: surlon_authority_expiry_timestamp_seconds, values: 15552600x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="SurlonAuthorityExpiring"}', value: 1 }] }

  - name: a node that is cut off
    interval: 1m
    input_series:
      - { series: surlon_node_connected, values: 1x9 0x20 }
      - { series: 'surlon_check_failing{check="link"}', values: 0x9 1x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 19m, exp_samples: [] }
      - { expr: *firing, eval_time: 21m, exp_samples: [{ labels: '{alertname="SurlonNodeDisconnected"}', value: 1 }] }

  - name: a refusal, at the site
    interval: 1m
    input_series:
      - { series: 'surlon_node_replies_total{code="mask_used"}', values: 0x9 1x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 12m, exp_samples: [{ labels: '{alertname="SurlonNodeRefusing"}', value: 1 }] }
      - { expr: *firing, eval_time: 30m, exp_samples: [] }

  - name: a nearly spent ε at one site, and δ at another
    interval: 1m
    input_series:
      - { series: 'surlon_node_epsilon_spent{instance="a"}', values: 4x9 8x10 }
      - { series: 'surlon_node_epsilon_left{instance="a"}', values: 6x9 2x10 }
      - { series: 'surlon_node_delta_spent{instance="b"}', values: 0.00004x9 0.00008x10 }
      - { series: 'surlon_node_delta_left{instance="b"}', values: 0.00006x9 0.00002x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="SurlonBudgetNearlySpent"}', value: 2 }] }

  - name: data that seem to be in another unit
    interval: 1m
    input_series:
      - { series: 'surlon_node_study_warned{study="s"}', values: 0x9 1x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="SurlonStudyWarning"}', value: 1 }] }

  - name: an approval with 14 days left
    interval: 1m
    input_series:
      - { series: 'surlon_node_approval_expiry_timestamp_seconds{study="s"}', values: 1210200x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="SurlonApprovalExpiring"}', value: 1 }] }

  - name: an expiring certificate at one site, and authority at another
    interval: 1m
    input_series:
      - { series: 'surlon_node_certificate_expiry_timestamp_seconds{instance="a"}', values: 2592600x20 }
      - { series: 'surlon_node_authority_expiry_timestamp_seconds{instance="b"}', values: 15552600x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="SurlonNodeTrustExpiring"}', value: 2 }] }

  - name: an offer
    interval: 1m
    input_series:
      - { series: surlon_node_offers, values: 0x9 1x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="SurlonStudyOffered"}', value: 1 }] }
