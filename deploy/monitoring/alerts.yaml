# Name the scrape jobs surlon-coordinator and surlon-site.
groups:
  - name: surlon
    rules:
      - alert: SurlonProcessDown
        expr: up{job=~"surlon-.+"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer." }

  - name: surlon-coordinator
    rules:
      - alert: SurlonSiteDown
        expr: surlon_site_up == 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.site }} is not connected." }
      - alert: SurlonRunStalled
        expr: time() - surlon_run_last_trip_timestamp_seconds > 1800 and surlon_run_running == 1
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.study }} has stood still for 30 minutes. See `surlon server status`." }
      - alert: SurlonRunRefused
        # A run's first refusal begins its series, and increase() does not see that.
        expr: surlon_run_errors_total unless surlon_run_errors_total offset 15m or increase(surlon_run_errors_total[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.site }} refused {{ $labels.study }} with the code {{ $labels.code }}." }
      - alert: SurlonRestarting
        expr: increase(surlon_restarts_total[15m]) > 2
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.process }} keeps restarting." }
      - alert: SurlonCertificateExpiring
        expr: surlon_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: { severity: warning }
        annotations: { summary: "The certificate expires within 30 days. Run `surlon server renew`." }

  - name: surlon-site
    rules:
      - alert: SurlonNodeDisconnected
        expr: surlon_node_connected == 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot reach the coordinator. Run `surlon site test`." }
      - alert: SurlonNodeRefusing
        expr: increase(surlon_node_replies_total{code!~"ok|withheld"}[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} replied {{ $labels.code }}. Its log says why." }
