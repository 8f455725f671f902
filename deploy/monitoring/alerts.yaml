# Name the scrape jobs surlon-coordinator and surlon-site. docs/monitoring.md says what to do about each alert.
groups:
  - name: surlon
    rules:
      - alert: SurlonProcessDown
        expr: up{job=~"surlon-.+"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer." }
      - alert: SurlonUnhealthy
        # The link and the disk have alerts of their own.
        expr: surlon_check_failing{check!~"link|disk"} == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} fails its {{ $labels.check }} check. Its `health` command says why." }
      - alert: SurlonDiskFull
        expr: surlon_check_failing{check="disk"} == 1
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The disk of {{ $labels.instance }} is full, or cannot be written." }
      - alert: SurlonDiskFilling
        expr: surlon_disk_free_bytes < 0.1 * surlon_disk_size_bytes and surlon_disk_free_bytes < 10 * 2^30
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B of disk left." }
      - alert: SurlonBackupOld
        # The time is 0 until the first backup, so a new folder has a day for that.
        expr: time() - surlon_last_backup_timestamp_seconds > 7 * 86400
        for: 1d
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has no backup from the last week." }

  - name: surlon-coordinator
    rules:
      - alert: SurlonSiteDown
        expr: surlon_site_up == 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.site }} is not connected." }
      - alert: SurlonSiteSilent
        # Only while no round trip ends: the slowest site of a run that moves is waited for most of the time.
        expr: surlon_run_waiting == 1 and ignoring (site) time() - surlon_run_last_trip_timestamp_seconds > 900
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.site }} has kept {{ $labels.study }} waiting for 15 minutes." }
      - alert: SurlonRunStalled
        expr: time() - surlon_run_last_trip_timestamp_seconds > 1800 and surlon_run_running == 1 unless surlon_run_halted == 1
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.study }} has stood still for 30 minutes. See `surlon server status`." }
      - alert: SurlonRunHalted
        expr: surlon_run_halted == 1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.study }} was killed or has stopped. The same `surlon server run` resumes it." }
      - alert: SurlonRunRefused
        # A run's first refusal begins its series, and increase() does not see that. After `restored` a run goes on.
        expr: >-
          surlon_run_errors_total{code!="restored"} unless surlon_run_errors_total offset 15m
          or increase(surlon_run_errors_total{code!="restored"}[15m]) > 0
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
      - alert: SurlonAuthorityExpiring
        expr: surlon_authority_expiry_timestamp_seconds - time() < 180 * 86400
        labels: { severity: warning }
        annotations: { summary: "The certificate authority expires within 180 days. See `surlon server status`." }

  - name: surlon-site
    rules:
      - alert: SurlonNodeDisconnected
        expr: surlon_node_connected == 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot reach the coordinator. Run `surlon site test`." }
      - alert: SurlonNodeRefusing
        expr: increase(surlon_node_replies_total{code!~"ok|withheld|restored"}[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} replied {{ $labels.code }}. Its log says why." }
      - alert: SurlonBudgetNearlySpent
        # A fifth or less of the cap is left. A site whose cap is 0 has spent nothing.
        expr: >-
          surlon_node_epsilon_spent > 0 and surlon_node_epsilon_left <= 0.2501 * surlon_node_epsilon_spent
          or surlon_node_delta_spent > 0 and surlon_node_delta_left <= 0.2501 * surlon_node_delta_spent
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has spent four fifths of its privacy budget. See `surlon site status`." }
      - alert: SurlonStudyWarning
        expr: surlon_node_study_warned == 1
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has a warning about study {{ $labels.study }}. See `surlon site status`." }
      - alert: SurlonApprovalExpiring
        expr: surlon_node_approval_expiry_timestamp_seconds - time() < 14 * 86400
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }}: the approval of the unfinished study {{ $labels.study }} ends within 14 days." }
      - alert: SurlonNodeTrustExpiring
        expr: >-
          surlon_node_certificate_expiry_timestamp_seconds - time() < 30 * 86400
          or surlon_node_authority_expiry_timestamp_seconds - time() < 180 * 86400
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} will lose the coordinator to an expiry. See `surlon site status`." }
      - alert: SurlonStudyOffered
        expr: surlon_node_offers > 0
        labels: { severity: info }
        annotations: { summary: "{{ $labels.instance }} has been offered a study. `surlon site status` names its file." }
