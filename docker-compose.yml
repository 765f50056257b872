name: evomesh

x-container: &container
  restart: unless-stopped
  logging:
    driver: json-file
    options:
      max-size: 10m
      max-file: "3"

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 60s

# Settings come from your shell or from .env, if there is one; env.example describes them.
x-settings: &settings
  NATS_URL: nats://nats:4222
  EVOMESH_URL: http://rl-coordinator:8114 # for commands that are run in a container
  LOG_LEVEL: ${LOG_LEVEL:-}
  EVOMESH_LOG_FORMAT: ${EVOMESH_LOG_FORMAT:-}
  EVOMESH_WIRE: ${EVOMESH_WIRE:-}
  EVOMESH_STARTED_IS_REQUEST: ${EVOMESH_STARTED_IS_REQUEST:-}
  EVOMESH_LEASE_SECONDS: ${EVOMESH_LEASE_SECONDS:-}
  AGENTGYM_BASE_MODEL: ${AGENTGYM_BASE_MODEL:-}
  EVOMESH_PRIVATE_NETWORK: "true" # the ports are published on loopback alone
  EVOMESH_API_TOKEN: ${EVOMESH_API_TOKEN:-}
  EVOMESH_ALLOWED_HOSTS: ${EVOMESH_ALLOWED_HOSTS:-}
  EVOMESH_ARTIFACTS: ${EVOMESH_ARTIFACTS:-}
  AWS_ENDPOINT_URL: ${AWS_ENDPOINT_URL:-}
  AWS_REGION: ${AWS_REGION:-}
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:-}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:-}
  AWS_SESSION_TOKEN: ${AWS_SESSION_TOKEN:-}

# For the profile `postgres`, set DATABASE_URL=postgresql://postgres@postgres/postgres.
x-database: &database
  DATABASE_URL: ${DATABASE_URL:-}
  EVOMESH_DATABASE_SCHEMA: ${EVOMESH_DATABASE_SCHEMA:-}
  EVOMESH_DATABASE_SHARED: ${EVOMESH_DATABASE_SHARED:-}

x-supabase: &supabase
  SUPABASE_URL: ${SUPABASE_URL:-}
  SUPABASE_SERVICE_ROLE_KEY: ${SUPABASE_SERVICE_ROLE_KEY:-${SUPABASE_SERVICE_KEY:-${SUPABASE_KEY:-}}}

x-process: &process
  <<: *container
  build:
    context: .
    dockerfile: deploy/Dockerfile
    target: service
  volumes:
    - state:/data
  depends_on:
    - nats
  healthcheck:
    <<: *healthcheck
    test:
      - CMD
      - python
      - -c
      - import os, urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:" + os.environ["EVOMESH_PORT"] + "/healthz")

services:
  nats:
    <<: *container
    image: nats:2.12-alpine
    command: ["sh", "/start.sh", "--jetstream", "--store_dir", "/data", "--http_port", "8222"]
    environment:
      EVOMESH_API_TOKEN: ${EVOMESH_API_TOKEN:-}
    ports:
      - 127.0.0.1:4222:4222
    volumes:
      - nats:/data
      - ./deploy/nats/start.sh:/start.sh:ro
    healthcheck:
      <<: *healthcheck
      # A full disk turns JetStream off for good, so the server is stopped, and Docker starts it again.
      test:
        - CMD-SHELL
        - >-
          if wget -q -Y off -O - http://127.0.0.1:8222/jsz | grep -q '"disabled": *true'; then kill 1; fi;
          wget -q -Y off -O /dev/null http://127.0.0.1:8222/healthz

  evo-controller:
    <<: *process
    command: ["evomesh", "serve", "controller"]
    environment:
      <<: [*settings, *database, *supabase]
      EVOMESH_PORT: 8113
      AGENTGYM_ENABLE: ${AGENTGYM_ENABLE:-}
      AGENTGYM_TRIGGER_ON_PLATEAU: ${AGENTGYM_TRIGGER_ON_PLATEAU:-}
      AGENTGYM_TRIGGER_ON_NEW_CONSTELLATION: ${AGENTGYM_TRIGGER_ON_NEW_CONSTELLATION:-}
      AGENTGYM_PLATEAU_WINDOW: ${AGENTGYM_PLATEAU_WINDOW:-}
      EVOMESH_TARGET_FITNESS: ${EVOMESH_TARGET_FITNESS:-}
      EVOSWARM_POLL_SECONDS: ${EVOSWARM_POLL_SECONDS:-}
      AGENTGYM_PERIODIC_TRAINING_INTERVAL: ${AGENTGYM_PERIODIC_TRAINING_INTERVAL:-}
      EVOSWARM_SAMPLE_LIMIT: ${EVOSWARM_SAMPLE_LIMIT:-}
      EVOSWARM_NAMESPACE: ${EVOSWARM_NAMESPACE:-}
      EVOMESH_COOLDOWN_SECONDS: ${EVOMESH_COOLDOWN_SECONDS:-}
      EVOMESH_DAILY_RUNS: ${EVOMESH_DAILY_RUNS:-}
      AGENTGYM_HORIZON_SCHEDULE: ${AGENTGYM_HORIZON_SCHEDULE:-}
      AGENTGYM_HORIZON_EPOCH_THRESHOLDS: ${AGENTGYM_HORIZON_EPOCH_THRESHOLDS:-}
      AGENTGYM_DEFAULT_ALGORITHM: ${AGENTGYM_DEFAULT_ALGORITHM:-}
      AGENTGYM_DEFAULT_HORIZON: ${AGENTGYM_DEFAULT_HORIZON:-}
      AGENTGYM_DEFAULT_EPOCHS: ${AGENTGYM_DEFAULT_EPOCHS:-}
      AGENTGYM_DEFAULT_BATCH_SIZE: ${AGENTGYM_DEFAULT_BATCH_SIZE:-}
      AGENTGYM_DEFAULT_LR: ${AGENTGYM_DEFAULT_LR:-}
      AGENTGYM_DEFAULT_KL_COEF: ${AGENTGYM_DEFAULT_KL_COEF:-}
      AGENTGYM_TASK_SUCCESS_WEIGHT: ${AGENTGYM_TASK_SUCCESS_WEIGHT:-}
      AGENTGYM_RETRIEVAL_QUALITY_WEIGHT: ${AGENTGYM_RETRIEVAL_QUALITY_WEIGHT:-}
      AGENTGYM_CGP_FITNESS_WEIGHT: ${AGENTGYM_CGP_FITNESS_WEIGHT:-}
      AGENTGYM_EFFICIENCY_WEIGHT: ${AGENTGYM_EFFICIENCY_WEIGHT:-}
      AGENTGYM_PBT_POPULATION_SIZE: ${AGENTGYM_PBT_POPULATION_SIZE:-}
      AGENTGYM_PBT_EVAL_INTERVAL: ${AGENTGYM_PBT_EVAL_INTERVAL:-}
      AGENTGYM_PBT_EXPLOIT_STRATEGY: ${AGENTGYM_PBT_EXPLOIT_STRATEGY:-}
      AGENTGYM_PBT_EXPLORE_STRATEGY: ${AGENTGYM_PBT_EXPLORE_STRATEGY:-}
    ports:
      - 127.0.0.1:8113:8113

  rl-coordinator:
    <<: *process
    command: ["evomesh", "serve", "coordinator"]
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: service
      args:
        EXTRAS: ${EVOMESH_TRACKERS:-}
    environment:
      <<: [*settings, *database, *supabase]
      EVOMESH_PORT: 8114
      EVOMESH_ALLOWED_MODELS: ${EVOMESH_ALLOWED_MODELS:-}
      EVOMESH_WEBHOOK_URL: ${EVOMESH_WEBHOOK_URL:-}
      EVOMESH_TRACKERS: ${EVOMESH_TRACKERS:-}
      EVOMESH_TRACKER_PROJECT: ${EVOMESH_TRACKER_PROJECT:-}
      EVOMESH_DASHBOARD_URL: ${EVOMESH_DASHBOARD_URL:-http://127.0.0.1:8114}
      MLFLOW_TRACKING_URI: ${MLFLOW_TRACKING_URI:-}
      MLFLOW_TRACKING_TOKEN: ${MLFLOW_TRACKING_TOKEN:-}
      MLFLOW_TRACKING_USERNAME: ${MLFLOW_TRACKING_USERNAME:-}
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:-}
      WANDB_API_KEY: ${WANDB_API_KEY:-}
      WANDB_BASE_URL: ${WANDB_BASE_URL:-}
      WANDB_ENTITY: ${WANDB_ENTITY:-}
      WANDB_MODE: ${WANDB_MODE:-}
      EVOMESH_MAX_QUEUE: ${EVOMESH_MAX_QUEUE:-}
      EVOMESH_MAX_IMPORT_GB: ${EVOMESH_MAX_IMPORT_GB:-}
      EVOMESH_DISK_BUDGET_GB: ${EVOMESH_DISK_BUDGET_GB:-}
      EVOMESH_WORKER_WAIT_SECONDS: ${EVOMESH_WORKER_WAIT_SECONDS:-}
      EVOMESH_MODEL_SERVERS: ${EVOMESH_MODEL_SERVERS:-} # for a judge of recorded calls
      EVOMESH_VLLM_SERVERS: ${EVOMESH_VLLM_SERVERS:-}
    ports:
      - 127.0.0.1:8114:8114

  hf-publisher:
    <<: *process
    command: ["evomesh", "serve", "publisher"]
    environment:
      <<: [*settings, *database]
      EVOMESH_PORT: 8115
      HF_TOKEN: ${HF_TOKEN:-}
      HF_ORG: ${HF_ORG:-}
      EVOMESH_PUBLISH_TO: ${EVOMESH_PUBLISH_TO:-}
      EVOMESH_HUB_PRIVATE: ${EVOMESH_HUB_PRIVATE:-}
      EVOMESH_PUBLISH_ATTEMPTS: ${EVOMESH_PUBLISH_ATTEMPTS:-}
    ports:
      - 127.0.0.1:8115:8115

  worker: &worker
    <<: *process
    stop_grace_period: 1m
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: worker
    environment:
      <<: *settings
      EVOMESH_PORT: 8116
      EVOMESH_DRAIN_SECONDS: ${EVOMESH_DRAIN_SECONDS:-}
      EVOMESH_MODEL_ALIASES: ${EVOMESH_MODEL_ALIASES:-}
      EVOMESH_MODEL_SERVERS: ${EVOMESH_MODEL_SERVERS:-}
      EVOMESH_VLLM_SERVERS: ${EVOMESH_VLLM_SERVERS:-}
      EVOMESH_PRECISION: ${EVOMESH_PRECISION:-}
      EVOMESH_PLUGINS: /plugins
      EVOMESH_ENV_SERVERS: ${EVOMESH_ENV_SERVERS:-}
      AGENTGYM_ENV_URL: ${AGENTGYM_ENV_URL:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8116:8116
    volumes:
      - state:/data
      - models:/cache
      - type: bind
        source: ${EVOMESH_PLUGINS:-./plugins}
        target: /plugins
        read_only: true

  inference-server:
    <<: *process
    stop_grace_period: 1m
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: worker
    command: ["evomesh", "serve", "inference"]
    environment:
      <<: *settings
      EVOMESH_PORT: 8112
      EVOMESH_DRAIN_SECONDS: ${EVOMESH_DRAIN_SECONDS:-}
      EVOMESH_MODEL_ALIASES: ${EVOMESH_MODEL_ALIASES:-}
      EVOMESH_PRECISION: ${EVOMESH_PRECISION:-}
      EVOMESH_SERVING_QUEUE: ${EVOMESH_SERVING_QUEUE:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8112:8112
    volumes:
      - state:/data
      - models:/cache

  # Runs go to this worker first, and `worker` takes what is left. It needs NVIDIA's container toolkit.
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    ports:
      - 127.0.0.1:8117:8116
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  # docs/vllm.md has the value of EVOMESH_VLLM_SERVERS for it. It publishes no port, since a caller can load adapters.
  vllm:
    <<: *container
    profiles: [vllm]
    image: vllm/vllm-openai:v0.32.0
    command:
      - ${AGENTGYM_BASE_MODEL:-Qwen/Qwen3-8B}
      - --enable-lora
      - --max-lora-rank=64
      - --max-loras=4
      - --logprobs-mode=processed_logprobs
      - --structured-outputs-config.backend=guidance
      - --gpu-memory-utilization=0.4 # the rest of the card is for the worker
      - --max-model-len=16384
    environment:
      VLLM_ALLOW_RUNTIME_LORA_UPDATING: "1"
      VLLM_NO_USAGE_STATS: "1"
      HF_TOKEN: ${HF_TOKEN:-}
    shm_size: 4gb
    volumes:
      - state:/data:ro
      - vllm:/root/.cache
    healthcheck:
      <<: *healthcheck
      start_period: 30m # it downloads the model
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8000/health")
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  postgres:
    <<: *container
    profiles: [postgres]
    image: postgres:17
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust # it publishes no port
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *healthcheck
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "postgres"]

  prometheus:
    <<: *container
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *healthcheck
      test: ["CMD", "wget", "-q", "-Y", "off", "-O", "/dev/null", "http://127.0.0.1:9090/-/ready"]

  # Anonymous and read-only, with no sign-in. It keeps no state.
  grafana:
    <<: *container
    profiles: [grafana]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/evomesh.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    depends_on:
      - prometheus

volumes:
  nats:
  state:
  models:
  postgres:
  prometheus:
  vllm:
