# The pipeline on one machine, for development: see docs/contributing.md#local-servers.
name: snapshot-streams

x-stage: &stage
  build:
    context: .
    dockerfile: ops/Dockerfile
  environment: &servers
    STREAMS_KAFKA: kafka:9092
    STREAMS_REDIS_URL: redis://redis:6379/0
    STREAMS_DATABASE_URL: postgresql://streams:${POSTGRES_PASSWORD:-streams}@postgres:5432/streams
  volumes:
    - ./examples/quickstart:/feeds:ro
  depends_on:
    kafka: { condition: service_healthy }
    redis: { condition: service_healthy }
    postgres: { condition: service_healthy }
  # The port is open to the other containers only: it is not published.
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/ready')"]
    interval: 10s
    timeout: 5s
    start_period: 60s
  init: true
  restart: unless-stopped
  stop_grace_period: 30s

services:
  poller:
    <<: *stage
    command: [poll, /feeds/feed.toml, --metrics-port, "9464", --metrics-host, 0.0.0.0]

  differ:
    <<: *stage
    command: [diff, /feeds/feed.toml, --metrics-port, "9464", --metrics-host, 0.0.0.0]

  ledger-writer:
    <<: *stage
    command: [ledger, write, /feeds/feed.toml, --metrics-port, "9464", --metrics-host, 0.0.0.0]

  # See docs/console.md. In a container it must listen beyond loopback, so it needs a token.
  console:
    <<: *stage
    command: [console, /feeds/feed.toml, --host, 0.0.0.0]
    environment:
      <<: *servers
      STREAMS_CONSOLE_TOKENS: developer:operator:${CONSOLE_TOKEN:-streams-development}
    ports:
      - 127.0.0.1:${CONSOLE_HOST_PORT:-8470}:8470
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/sign-in')"]
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on: {} # a server that is down is one of its findings

  # With `--profile monitoring`: see docs/operations.md.
  monitor:
    <<: *stage
    profiles: [monitoring]
    command: [monitor, /feeds/feed.toml, --metrics-port, "9464", --metrics-host, 0.0.0.0]
    depends_on: {} # a server that is down is one of its findings

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    ports:
      - 127.0.0.1:${PROMETHEUS_HOST_PORT:-19090}:9090
    volumes:
      - ./ops/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./ops/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/streams.json
    ports:
      - 127.0.0.1:${GRAFANA_HOST_PORT:-13000}:3000
    volumes:
      - ./ops/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./ops/monitoring/grafana/providers:/etc/grafana/provisioning/dashboards:ro
      - ./ops/monitoring/grafana/dashboards:/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

  kafka:
    image: apache/kafka:4.1.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      # Clients are sent on to the advertised address, which differs for containers and the host.
      KAFKA_LISTENERS: INTERNAL://:9092,HOST://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:9092,HOST://127.0.0.1:${KAFKA_HOST_PORT:-19092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports:
      - 127.0.0.1:${KAFKA_HOST_PORT:-19092}:19092
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]
      interval: 10s
      timeout: 15s
      retries: 6
      start_period: 60s
    restart: unless-stopped
    stop_grace_period: 30s

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports:
      - 127.0.0.1:${REDIS_HOST_PORT:-16379}:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: streams
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-streams}
      POSTGRES_DB: streams
      POSTGRES_INITDB_ARGS: --encoding=UTF8
    ports:
      - 127.0.0.1:${POSTGRES_HOST_PORT:-15432}:5432
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the temporary server of the first start answers on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, streams]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

volumes:
  kafka:
  redis:
  postgres:
  prometheus:
