# A router, two replicas and Valkey. Set the four secrets below in the environment, or in docker/.env.
name: preheat

x-preheat: &preheat
  build:
    context: ..
    dockerfile: docker/Dockerfile
  restart: unless-stopped
  stop_grace_period: 1m

x-secrets: &secrets
  ADMIN_KEY: ${ADMIN_KEY:?set ADMIN_KEY}
  TEAM_KEY: ${TEAM_KEY:?set TEAM_KEY}
  SALT_KEY: ${SALT_KEY:?set SALT_KEY}

x-replica: &replica
  <<: *preheat
  command: [--config, /config/replica.toml]
  environment:
    <<: *secrets
    PREHEAT_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    PREHEAT_SHARED_CACHE: &valkey valkey://:${VALKEY_PASSWORD:?set VALKEY_PASSWORD, in letters and digits}@valkey:6379
  shm_size: 4gb  # a GGUF model's slot files pass through /dev/shm, which otherwise has 64 MB
  depends_on: [valkey]

services:
  router:
    <<: *preheat
    command: [--config, /config/router.toml]
    environment:
      <<: *secrets
      PREHEAT_SHARED_CACHE: *valkey  # so that a purge changes the salts on every router
    volumes: [./config:/config:ro, router:/cache]
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [replica-a, replica-b]

  replica-a:
    <<: *replica
    volumes: [./config:/config:ro, cache-a:/cache, models:/models]

  replica-b:
    <<: *replica
    volumes: [./config:/config:ro, cache-b:/cache, models:/models]

  valkey:
    image: valkey/valkey:9
    command: [valkey-server, /config/valkey.conf, --requirepass, "${VALKEY_PASSWORD}"]
    volumes: [./config:/config:ro]
    restart: unless-stopped

volumes:
  router:
  cache-a:
  cache-b:
  models:
