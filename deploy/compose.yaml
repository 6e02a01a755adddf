# One server on the CPU, with Prometheus and Grafana: docker compose up --build --wait
# Settings and keys go in .env beside this file, as NIBBLE_* variables. See docs/deployment.md.
name: nibble

services:
  nibble:
    image: nibble
    pull_policy: never  # It is built here. The name means nothing on a registry.
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [NIBBLE_COMMIT]
    command: [serve]
    env_file:
      - {path: .env, required: false}
    environment:
      NIBBLE_MODEL: ${NIBBLE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      NIBBLE_QUANTIZATION: ${NIBBLE_QUANTIZATION:-int4}
      NIBBLE_API_KEY: ${NIBBLE_API_KEY:-}
      NIBBLE_ADMIN_KEY: ${NIBBLE_ADMIN_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:8000:8000
      - ${BIND_ADDRESS:-127.0.0.1}:50051:50051
    volumes:
      - models:/models
      - state:/var/lib/nibble
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Keep this above the shutdown delay and timeout together.
    stop_grace_period: 90s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      # Anyone who reaches the port may look, and nobody can log in with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/nibble.json
    volumes:
      - ./grafana:/etc/grafana/provisioning:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 2m
    depends_on:
      prometheus: {condition: service_healthy}
    restart: unless-stopped

  # docker compose run --rm load
  load:
    profiles: [load]
    image: nibble
    pull_policy: never
    entrypoint: [nibble, bench, "--url=http://nibble:8000"]
    command: ["--concurrency=1,4,16", --input-len=256, --output-len=64]
    environment:
      NIBBLE_API_KEY: ${NIBBLE_API_KEY:-}
    healthcheck: {disable: true}
    depends_on:
      nibble: {condition: service_healthy}

volumes:
  models:
  state:
  prometheus:
