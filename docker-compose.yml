# docker/make-env && docker compose up --build --detach
# docker compose exec api ckptforge keys add NAME
# Add `--profile gpu` for a GPU worker. docs/deployment.md lists what .env may set.
name: ckptforge

x-ckptforge: &ckptforge
  build:
    context: .
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - &checkpoints ${CHECKPOINTS:-./examples}:/checkpoints:ro
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

x-store: &store
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run docker/make-env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run docker/make-env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://s3:8333
  CKPTFORGE_OUTPUT_ROOT: s3://models/outputs

x-settings: &settings
  <<: *store
  CKPTFORGE_DATABASE_URL: postgresql://ckptforge:${POSTGRES_PASSWORD:?run docker/make-env}@postgres:5432/ckptforge
  CKPTFORGE_BROKER_URL: redis://:${REDIS_PASSWORD:?run docker/make-env}@redis:6379/0
  CKPTFORGE_READ_ROOTS: ${CKPTFORGE_READ_ROOTS:-/checkpoints,s3://models,hf://}
  CKPTFORGE_WRITE_ROOTS: ${CKPTFORGE_WRITE_ROOTS:-s3://models}
  CKPTFORGE_MEMORY_BUDGET: ${CKPTFORGE_MEMORY_BUDGET:-}
  CKPTFORGE_THREADS: ${CKPTFORGE_THREADS:-}
  CKPTFORGE_SPREAD_BYTES: ${CKPTFORGE_SPREAD_BYTES:-}
  CKPTFORGE_LOG_FORMAT: ${CKPTFORGE_LOG_FORMAT:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-probe: &probe
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 60s

x-worker: &worker
  <<: *ckptforge
  environment: *settings
  stop_grace_period: 60s # to abort a running job's uploads and hand it back
  healthcheck:
    <<: *probe
    test: [CMD, python, /opt/ckptforge/worker_is_alive.py]
    interval: 30s
    timeout: 20s

services:
  api:
    <<: *ckptforge
    command: ckptforge serve --host 0.0.0.0 --port 8000 --workers 0
    environment:
      <<: *settings
      CKPTFORGE_KEYS_FILE: /keys/keys.yaml
      CKPTFORGE_API_KEYS: ${CKPTFORGE_API_KEYS:?run docker/make-env}
      CKPTFORGE_WEBHOOK_SECRET: ${CKPTFORGE_WEBHOOK_SECRET:-}
      CKPTFORGE_WEBHOOK_HOSTS: ${CKPTFORGE_WEBHOOK_HOSTS:-}
      CKPTFORGE_S3_PUBLIC_URL: ${CKPTFORGE_S3_PUBLIC_URL:-http://localhost:${S3_PORT:-8333}}
    volumes:
      - *checkpoints
      - keys:/keys
    ports:
      - ${LISTEN_ON:-127.0.0.1}:${API_PORT:-8000}:8000
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]

  worker:
    <<: *worker
    command: ckptforge worker --device cpu

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: ckptforge worker --device cuda:0
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  bucket:
    <<: *ckptforge
    command: python /opt/ckptforge/create_bucket.py
    environment: *store
    restart: on-failure
    volumes: []
    depends_on:
      s3: {condition: service_healthy}

  postgres:
    image: postgres:18.6
    user: postgres
    restart: unless-stopped
    command: postgres -h 0.0.0.0 -p 5432
    environment:
      POSTGRES_USER: ckptforge
      POSTGRES_DB: ckptforge
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env}
    volumes:
      - ledger:/var/lib/postgresql
    healthcheck:
      <<: *probe
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, ckptforge]

  redis: # it holds nothing that the ledger does not, so it has no volume
    image: redis:8.8.0
    user: redis
    restart: unless-stopped
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?run docker/make-env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run docker/make-env}
    healthcheck:
      <<: *probe
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, -p, "6379", ping]

  seaweedfs:
    image: chrislusf/seaweedfs:4.48
    user: seaweed
    restart: unless-stopped
    entrypoint: [weed]
    # Only its S3 API asks for credentials, and its gRPC port listens wherever that does. So it gets no network.
    network_mode: none
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1
      -master.port=9333 -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024
      -volume.port=8080 -volume.max=0 -volume.preStopSeconds=0 -filer.port=8888
      -s3 -s3.ip.bind=127.0.0.1 -s3.port=8334 -s3.port.iceberg=0 -s3.localSocket=/tmp/s3.sock
    environment:
      AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run docker/make-env}
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run docker/make-env}
    volumes:
      - objects:/data
      - socket:/tmp
    stop_grace_period: 30s
    healthcheck:
      <<: *probe
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8334/healthz"]

  s3: # passes the S3 API alone on, from SeaweedFS's socket
    image: alpine/socat:1.8.1.3
    user: "1000" # as `seaweed`, who owns the socket
    restart: unless-stopped
    cap_drop: [ALL]
    entrypoint: [socat]
    command: [-b262144, "TCP-LISTEN:8333,bind=0.0.0.0,fork,reuseaddr,nodelay,backlog=256", "UNIX-CONNECT:/tmp/s3.sock"]
    ports:
      - ${LISTEN_ON:-127.0.0.1}:${S3_PORT:-8333}:8333
    volumes:
      - socket:/tmp
    depends_on:
      seaweedfs: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, socat, /dev/null, "UNIX-CONNECT:/tmp/s3.sock"]

volumes:
  keys:
  ledger:
  objects:
  socket:
