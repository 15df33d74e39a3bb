# A whole fleet on one host. See docs/guides/fleet.md. It needs Docker Engine 26 or later.
#
#   sudo install -m 644 executor.apparmor /etc/apparmor.d/deadreckon   # these two on a host with AppArmor
#   sudo apparmor_parser -r /etc/apparmor.d/deadreckon
#   docker compose up --detach --wait --scale executor=3
#   docker compose run --rm cli doctor
#
# There are no default passwords: `init` makes every secret on the first start, and each service mounts only its own.
name: deadreckon

x-check: &check {interval: 5s, timeout: 3s, retries: 3, start_period: 2m, start_interval: 1s}

x-nats: &nats
  image: nats:2.15.1-alpine
  restart: unless-stopped
  depends_on: {init: {condition: service_completed_successfully}}

x-program: &program
  build: .
  pull_policy: build
  init: true
  cap_drop: [ALL]

x-service: &service
  <<: *program
  restart: unless-stopped
  stop_grace_period: 40s # longer than drain_seconds
  depends_on: {control: {condition: service_healthy}}
  healthcheck: {<<: *check, test: [CMD, wget, -qO/dev/null, "http://127.0.0.1:9464/healthz"]}

x-connection: &connection
  DEADRECKON_HOME: /data
  DEADRECKON_NATS_URL: tls://nats-1:4222,tls://nats-2:4222,tls://nats-3:4222
  DEADRECKON_REPLICAS: "3"
  DEADRECKON_STORE: s3://deadreckon

x-settings: &settings
  <<: *connection
  DEADRECKON_LISTEN: 0.0.0.0:9464
  DEADRECKON_LOG_FORMAT: json
  DEADRECKON_SECRETS: ${DEADRECKON_SECRETS:-}

x-store-owner: &store-owner
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_SHARED_CREDENTIALS_FILE: /fleet/control/aws-credentials

x-control-login: &control-login
  DEADRECKON_NATS_CREDENTIALS: /fleet/control
  DEADRECKON_NATS_CA: /fleet/control/ca.pem

x-sources: &sources ${DEADRECKON_SOURCES:-./examples}:/sources:ro

services:
  init:
    <<: *program
    command: [fleet, init, /fleet, --nodes, "nats-1,nats-2,nats-3"]
    volumes: ["fleet:/fleet"]

  nats-1:
    <<: *nats
    command: [--config, /fleet/nats-1/nats.conf, --store_dir, /data, --http_port, "8222"]
    ports: ["127.0.0.1:4222:4222"]
    volumes:
      - nats-1:/data
      - {type: volume, source: fleet, target: /fleet/nats-1, read_only: true, volume: {subpath: nats-1}}
    healthcheck: {<<: *check, test: [CMD, wget, -qO/dev/null, "http://nats-1:8222/healthz?js-enabled-only=true"]}

  nats-2:
    <<: *nats
    command: [--config, /fleet/nats-2/nats.conf, --store_dir, /data, --http_port, "8222"]
    volumes:
      - nats-2:/data
      - {type: volume, source: fleet, target: /fleet/nats-2, read_only: true, volume: {subpath: nats-2}}
    healthcheck: {<<: *check, test: [CMD, wget, -qO/dev/null, "http://nats-2:8222/healthz?js-enabled-only=true"]}

  nats-3:
    <<: *nats
    command: [--config, /fleet/nats-3/nats.conf, --store_dir, /data, --http_port, "8222"]
    volumes:
      - nats-3:/data
      - {type: volume, source: fleet, target: /fleet/nats-3, read_only: true, volume: {subpath: nats-3}}
    healthcheck: {<<: *check, test: [CMD, wget, -qO/dev/null, "http://nats-3:8222/healthz?js-enabled-only=true"]}

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    depends_on: {init: {condition: service_completed_successfully}}
    # Only its S3 gateway asks for credentials, so the rest stays on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -s3.config=/fleet/store/s3.json
      - -s3.iam.config=/fleet/store/iam.json
    volumes:
      - store:/data
      - {type: volume, source: fleet, target: /fleet/store, read_only: true, volume: {subpath: store}}
    healthcheck: {<<: *check, test: [CMD, wget, -qO/dev/null, "http://seaweedfs:8333/healthz"]}

  bucket:
    <<: *program
    command: [fleet, bucket]
    depends_on: {seaweedfs: {condition: service_healthy}}
    environment: {<<: [*connection, *store-owner]}
    volumes:
      - /data
      - {type: volume, source: fleet, target: /fleet/control, read_only: true, volume: {subpath: control}}

  control:
    <<: *service
    command: [serve, control]
    env_file: [{path: notify.env, required: false}] # DEADRECKON_NOTIFY
    depends_on:
      bucket: {condition: service_completed_successfully}
      nats-1: {condition: service_healthy}
      nats-2: {condition: service_healthy}
      nats-3: {condition: service_healthy}
    environment:
      <<: [*settings, *store-owner, *control-login]
      DEADRECKON_REQUIRE_TOKENS: "true"
      DEADRECKON_STORE_ROLE: arn:aws:iam::role/worker
    volumes:
      - /data
      - {type: volume, source: fleet, target: /fleet/control, read_only: true, volume: {subpath: control}}
      - {type: volume, source: fleet, target: /data/keys, volume: {subpath: keys}}

  agent:
    <<: *service
    command: [serve, agent]
    env_file: [{path: model.env, required: false}] # OPENAI_API_KEY and the like
    environment:
      <<: *settings
      DEADRECKON_NATS_CREDENTIALS: /fleet/agent
      DEADRECKON_NATS_CA: /fleet/agent/ca.pem
    volumes:
      - /data
      - *sources
      - {type: volume, source: fleet, target: /fleet/agent, read_only: true, volume: {subpath: agent}}

  # The executors and their snapshotter are one host: one disk, one name, and one table of processes.
  snapshotter:
    <<: *service
    command: [serve, snapshotter]
    hostname: worker
    environment:
      <<: *settings
      DEADRECKON_NATS_CREDENTIALS: /fleet/snapshotter
      DEADRECKON_NATS_CA: /fleet/snapshotter/ca.pem
    volumes:
      - work:/data
      - *sources
      - {type: volume, source: fleet, target: /fleet/snapshotter, read_only: true, volume: {subpath: snapshotter}}

  executor:
    <<: *service
    command: [serve, executor, --sandbox]
    hostname: worker
    pid: service:snapshotter
    depends_on: {snapshotter: {condition: service_healthy, restart: true}}
    # Docker's own profiles forbid the namespaces and mounts that bubblewrap makes. Ours is executor.apparmor.
    security_opt: [seccomp=unconfined, "apparmor=${DEADRECKON_APPARMOR:-deadreckon-executor}", systempaths=unconfined]
    env_file: [{path: tools.env, required: false}] # what your tools need
    environment:
      <<: *settings
      DEADRECKON_NATS_CREDENTIALS: /fleet/executor
      DEADRECKON_NATS_CA: /fleet/executor/ca.pem
      DEADRECKON_FOLDERS: /sources
      DEADRECKON_TOOLS: ${DEADRECKON_TOOLS:-}
    volumes:
      - work:/data
      - *sources
      - {type: volume, source: fleet, target: /fleet/executor, read_only: true, volume: {subpath: executor}}

  reconciler:
    <<: *service
    command: [serve, reconciler]
    environment:
      <<: *settings
      DEADRECKON_NATS_CREDENTIALS: /fleet/reconciler
      DEADRECKON_NATS_CA: /fleet/reconciler/ca.pem
    volumes:
      - /data
      - {type: volume, source: fleet, target: /fleet/reconciler, read_only: true, volume: {subpath: reconciler}}

  projector:
    <<: *service
    command: [serve, projector]
    environment:
      <<: *settings
      DEADRECKON_NATS_CREDENTIALS: /fleet/projector
      DEADRECKON_NATS_CA: /fleet/projector/ca.pem
      # Each of these is passed on if it is set. See docs/guides/tracing.md.
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_EXPORTER_OTLP_PROTOCOL:
      OTEL_EXPORTER_OTLP_COMPRESSION:
      OTEL_EXPORTER_OTLP_TIMEOUT:
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
      OTEL_EXPORTER_OTLP_TRACES_HEADERS:
      OTEL_EXPORTER_OTLP_TRACES_PROTOCOL:
      OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT:
      OTEL_RESOURCE_ATTRIBUTES:
      OTEL_SDK_DISABLED:
      OTEL_SERVICE_NAME:
      OTEL_TRACES_EXPORTER:
      OTEL_TRACES_SAMPLER:
      OTEL_TRACES_SAMPLER_ARG:
    volumes:
      - /data
      - {type: volume, source: fleet, target: /fleet/projector, read_only: true, volume: {subpath: projector}}

  cli:
    <<: *program
    profiles: [by-hand]
    environment:
      <<: *connection
      DEADRECKON_NATS_CA: /fleet/admin/ca.pem
      DEADRECKON_TOKEN_FILE: /fleet/admin/token
    volumes:
      - /data
      - *sources
      - {type: volume, source: fleet, target: /fleet/admin, read_only: true, volume: {subpath: admin}}

  backup:
    <<: *program
    profiles: [by-hand]
    entrypoint: [deadreckon, backup]
    environment: {<<: [*connection, *control-login]}
    volumes:
      - /data
      - backups:/backups
      - {type: volume, source: fleet, target: /fleet/control, read_only: true, volume: {subpath: control}}
      - {type: volume, source: fleet, target: /data/keys, volume: {subpath: keys}}

volumes: {fleet: {}, nats-1: {}, nats-2: {}, nats-3: {}, store: {}, work: {}, backups: {}}
