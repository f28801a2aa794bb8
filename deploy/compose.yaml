# With DDPM_PREP_TOKEN set, start one of the two:
#
#   docker compose -f deploy/compose.yaml up --detach --wait cpu
#   docker compose -f deploy/compose.yaml up --detach --wait cuda
name: ddpm-prep

x-server: &server
  environment:
    DDPM_PREP_TOKEN: ${DDPM_PREP_TOKEN:?set it to the token that callers must send}
    DDPM_PREP_METRICS_PORT: "9464"
    HF_TOKEN: ${HF_TOKEN:-} # for gated models
  # Loopback only, because there is no TLS here and Docker's published ports bypass firewalls.
  ports:
    - 127.0.0.1:50051:50051
    - 127.0.0.1:9464:9464
  volumes:
    - cache:/cache
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # After a CUDA fault the server drains and exits, in order to be restarted.
  restart: unless-stopped
  stop_grace_period: 35s # longer than --grace-seconds
  logging:
    driver: local # rotates its files, which the default does not

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: .., target: cpu }

  cuda:
    <<: *server
    profiles: [cuda]
    build: { context: .., target: cuda }
    command: [serve, --model=cifar10=google/ddpm-cifar10-32]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  cache:
