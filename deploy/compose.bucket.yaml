# A job that lives in a bucket, with a small S3 server to try it on. docs/deploy.md has the rest.
#
#   docker compose -f compose.bucket.yaml up
name: paceline-bucket

x-paceline: &paceline
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: [BASE_IMAGE, BUILD_IMAGE]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# No port is published, so only these containers reach the server.
x-credentials: &credentials
  AWS_ACCESS_KEY_ID: example
  AWS_SECRET_ACCESS_KEY: example-secret

services:
  node:
    <<: *paceline
    command: paceline join s3://jobs/example -- ${TRAINER:-fashion-mnist}
    environment:
      <<: *credentials
      AWS_ENDPOINT_URL: http://s3:8333
      PACELINE_KEY: /key/job.key
      # Each replica would otherwise take every core of the machine.
      OMP_NUM_THREADS: ${OMP_NUM_THREADS:-1}
      # These come from your shell or from .env, if they are set there.
      PACELINE_WORKERS:
      PACELINE_EXACT:
      PACELINE_MODE:
      PACELINE_MIN_NODES:
      PACELINE_CHECKPOINT_EVERY:
      PACELINE_PATIENCE:
      PACELINE_PLAIN_BULK:
    volumes: ["key:/key:ro"]
    # It exits with 0 when the job has ended. The limit is for a job that fails each time.
    restart: on-failure:10
    # A little more than --grace.
    stop_grace_period: 130s
    # It also makes `down` stop the nodes first, which need the bucket to save.
    depends_on:
      key: {condition: service_completed_successfully}
      s3: {condition: service_healthy}
    deploy:
      replicas: 2

  # The job does not keep its key, so a new one will do at any start.
  key:
    <<: *paceline
    command: paceline keygen --if-missing /key/job.key
    volumes: ["key:/key"]

  s3:
    image: ${S3_IMAGE:-chrislusf/seaweedfs:4.18}
    entrypoint: [weed, mini, -dir=/data, -ip=127.0.0.1, -ip.bind=0.0.0.0]
    command: [-admin.ui=false, -webdav=false, -master.telemetry=false]
    environment: *credentials
    volumes: ["bucket:/data"]
    # The first check that finds the server awake makes the bucket.
    healthcheck:
      test: >-
        echo s3.bucket.list | weed shell | grep -qw jobs ||
        { echo s3.bucket.create -name jobs | weed shell; false; }
      interval: 3s
      timeout: 10s
      start_period: 60s

volumes:
  key:
  bucket:
