# One job on one machine: `docker compose up` in this folder. docs/deploy.md has the rest.
name: paceline

x-common: &common
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: [BASE_IMAGE, BUILD_IMAGE]
  # Both exit with 0 when the job has ended. The limit is for a job that fails each time.
  restart: on-failure:10
  # A node may take a minute to hand its work on.
  stop_grace_period: 90s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 5s
  timeout: 10s
  start_period: 30s

services:
  coord:
    <<: *common
    command: sh -c 'paceline keygen --if-missing /key/job.key && exec paceline coord'
    environment:
      PACELINE_KEY: /key/job.key
      PACELINE_LISTEN: 0.0.0.0:7400
      PACELINE_HTTP: 0.0.0.0:7480
      # No web site may read the dashboard through your browser, under a name of its own.
      PACELINE_HTTP_NAMES: coord,${COMPOSE_PROJECT_NAME:-paceline}-coord-1,${DASHBOARD_NAMES:-}
      PACELINE_DIR: /job
      # A complete copy, from which any number of nodes can resume.
      PACELINE_CHECKPOINT_DIR: /checkpoints
      # These come from your shell or from .env, if they are set there.
      PACELINE_EXACT:
      PACELINE_MODE:
      PACELINE_MIN_NODES:
      PACELINE_CHECKPOINT_EVERY:
      PACELINE_PATIENCE:
      PACELINE_PLAIN_BULK:
    # The dashboard has no password, so only this machine may see it.
    ports: ["127.0.0.1:${DASHBOARD_PORT:-7480}:7480"]
    volumes:
      - key:/key
      - job:/job
      - checkpoints:/checkpoints
    healthcheck:
      <<: *health
      test: [CMD, paceline, ping]

  node:
    <<: *common
    command: paceline node --pool /nodes -- ${TRAINER:-fashion-mnist}
    environment:
      PACELINE_KEY: /key/job.key
      PACELINE_COORD: coord:7400
      PACELINE_LISTEN: 0.0.0.0:7401
      PACELINE_WORKERS:
      # Each replica would otherwise take every core of the machine.
      OMP_NUM_THREADS: ${OMP_NUM_THREADS:-1}
    volumes:
      - key:/key:ro
      - nodes:/nodes
      - checkpoints:/checkpoints
    healthcheck:
      <<: *health
      test: [CMD, paceline, ping, "127.0.0.1:7401"]
    # The key is there by then. It also makes `down` stop the nodes first, which need the
    # coordinator to save.
    depends_on:
      coord:
        condition: service_healthy
    deploy:
      replicas: 2

volumes:
  key:
  job:
  nodes:
  checkpoints:
