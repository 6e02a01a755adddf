# Replicas behind HAProxy: docker compose -f compose.yaml -f compose.replicas.yaml up --build --wait
services:
  nibble:
    ports: !reset []
    environment:
      NIBBLE_SHUTDOWN_DELAY: 2  # Longer than HAProxy takes to see that /ready has changed.
    deploy:
      replicas: ${REPLICAS:-2}

  haproxy:
    image: haproxy:3.2-alpine
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:8000:8000
      - ${BIND_ADDRESS:-127.0.0.1}:50051:50051
    environment:
      LISTEN_HTTP: ":8000"
      LISTEN_GRPC: ":50051"
      NAME_SERVER: 127.0.0.11:53  # Docker's, which gives the address of every replica.
      REPLICA_HTTP_PORT: 8000
      REPLICA_GRPC_PORT: 50051
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8000/ready"]
      interval: 5s
      start_period: 1m
    depends_on:
      nibble: {condition: service_healthy}
    restart: unless-stopped
    stop_grace_period: 90s

  load:
    entrypoint: [nibble, bench, "--url=http://haproxy:8000"]
    depends_on:
      haproxy: {condition: service_healthy}
