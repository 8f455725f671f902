# Three hospitals with synthetic patients, a coordinator, Prometheus and Grafana, on one machine:
#   docker compose -f deploy/compose.trial.yaml up --detach
#   docker compose -f deploy/compose.trial.yaml exec coordinator surlon server run coordinator study.toml --out run
name: surlon-trial

x-after-set-up: &after-set-up
  networks: [federation]
  depends_on:
    set-up: { condition: service_completed_successfully }

x-hospital: &hospital
  <<: *after-set-up
  extends: { file: services.yaml, service: site }
  environment: { OMP_NUM_THREADS: "1" }

services:
  set-up:
    extends: { file: services.yaml, service: confined }
    build: { context: .., dockerfile: deploy/Dockerfile, target: trial }
    command: [/trial, coordinator, "8443", 0.0.0.0]
    network_mode: none
    volumes:
      - coordinator:/trial/coordinator
      - site-a:/trial/a
      - site-b:/trial/b
      - site-c:/trial/c
      - data-a:/trial/data-a
      - data-b:/trial/data-b
      - data-c:/trial/data-c

  coordinator:
    <<: *after-set-up
    extends: { file: services.yaml, service: coordinator }
    volumes: ["coordinator:/var/lib/surlon"]

  hospital-a:
    <<: *hospital
    volumes: ["site-a:/var/lib/surlon", "data-a:/trial/data-a:ro"]
  hospital-b:
    <<: *hospital
    volumes: ["site-b:/var/lib/surlon", "data-b:/trial/data-b:ro"]
  hospital-c:
    <<: *hospital
    volumes: ["site-c:/var/lib/surlon", "data-c:/trial/data-c:ro"]

  prometheus:
    image: prom/prometheus:v2.53.0
    networks: [federation, default]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./trial/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring:/etc/monitoring:ro

  grafana:
    image: grafana/grafana:11.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./trial/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/surlon.yaml:ro
      - ./trial/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/surlon.yaml:ro
      - ./monitoring:/etc/monitoring:ro

networks:
  federation: { internal: true }

volumes: { coordinator: {}, site-a: {}, site-b: {}, site-c: {}, data-a: {}, data-b: {}, data-c: {} }
