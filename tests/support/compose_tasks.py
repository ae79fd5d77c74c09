"""Writes Harbor tasks that have a compose file."""

from support.tasks import BASE, passes_if, write_task

FILE = "environment/docker-compose.yaml"
SHOP = f"""
x-check: &check
  test: curl -sf localhost
  interval: 500ms
  retries: 60
services:
  main:
    working_dir: /work
    environment: [ROLE=main, "PRICE=$$5", "FROM_HOST=${{FROM_HOST:-none}}"]
    volumes: ["shared:/shared:ro", "./site:/site", "${{HOST_VERIFIER_LOGS_PATH}}:${{ENV_VERIFIER_LOGS_PATH}}"]
    depends_on:
      web: {{condition: service_healthy}}
      seed: {{condition: service_completed_successfully}}
  web:
    image: {BASE}
    entrypoint: [sh, -c]
    command: ["sleep 1; exec python3 -m http.server 80"]
    working_dir: /site
    volumes: [{{type: bind, source: ./site, target: /site}}]
    expose: [80]
    healthcheck: *check
  files:
    build: {{context: files, dockerfile: Other.Dockerfile}}
    healthcheck: *check
  seed:
    image: {BASE}
    command: sh -c 'until curl -s files/name >/shared/seen; do sleep .1; done; echo $$FLAG >>/shared/seen'
    environment: {{FLAG: no}}
    volumes: [shared:/shared]
    depends_on: [files]
volumes:
  shared:
"""
FILES = f"""FROM {BASE}
WORKDIR /srv
RUN echo files >name && rm /usr/bin/bash
CMD ["python3", "-m", "http.server", "80"]
"""


def compose_task(folder, compose, test=None, **settings):
    files = {FILE: compose, "environment/site/name": "web\n", "environment/files/Other.Dockerfile": FILES}
    return write_task(folder, test or passes_if("curl -sf web/mine"), files=files, **settings)
