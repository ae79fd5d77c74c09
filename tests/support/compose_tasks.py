"""Writes Harbor tasks that have a compose file."""

from support.host import IS_ROOT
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
CONVERTED = """
services:
  main:
    build: {context: "${CONTEXT_DIR}/..", dockerfile: "${CONTEXT_DIR}/Dockerfile"}
    image: ${MAIN_IMAGE_NAME}
    command: [sh, -c, sleep infinity]
    network_mode: ${NETWORK_MODE:-bridge}
    environment: ["TEST_DIR=${TEST_DIR}", ROLE=main]
    volumes: ["${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}", "${CONTEXT_DIR}/../tests:/tests"]
    deploy: {resources: {limits: {cpus: "${CPUS}", memory: "${MEMORY}"}}}
"""
"""What the compose files of public task sets ask for, most of which Harbor's converter wrote."""
FILES = f"""FROM {BASE}
WORKDIR /srv
RUN echo files >name && rm /usr/bin/bash
CMD ["python3", "-m", "http.server", "80"]
"""
_VAULT_USER = 0 if IS_ROOT else 1000
"""CRIU cannot dump another user's process for a root without `CAP_SYS_RESOURCE`, as in a CI container."""
VAULT = {
    FILE: f"""
services:
  main:
    volumes: [data:/data]
    depends_on: {{seed: {{condition: service_completed_successfully}}}}
  vault:
    build: vault
    volumes: [data:/data, {{type: tmpfs, target: /scratch}}]
    healthcheck: {{test: "[ $$(id -u) = {_VAULT_USER} ] && [ -e ready ] && grep -q :1B58 /proc/net/tcp"}}
  seed:
    image: {BASE}
    command: sh -c 'echo once >>/data/seeded'
    volumes: [data:/data]
    depends_on: {{vault: {{condition: service_healthy}}}}
volumes:
  data:
""",
    "environment/vault/Dockerfile": f"""FROM {BASE}
RUN mkdir /data /own && echo image >/data/origin && echo ........ >/data/mapped && chown -R {_VAULT_USER} /data /own
COPY vault.py /
USER {_VAULT_USER}
WORKDIR /own
CMD ["python3", "/vault.py"]
""",
    "environment/vault/vault.py": """
import mmap, os, secrets, socket, time
token, listener = secrets.token_hex(8), socket.create_server(("", 7000))
log, mapped = open("/data/log", "ab", 0), mmap.mmap(os.open("/data/mapped", os.O_RDWR), 8)
open("ready", "w").close()
client = listener.accept()[0]
for line in client.makefile("rb"):
    log.write(line[:9].strip() + b"\\n")
    mapped[:4] = line[:4].ljust(4)
    print(line[:9], flush=True)
    counts = []
    for path in ("count", "/scratch/count"):
        with open(path, "a") as file:
            file.write(".")
        counts.append(os.path.getsize(path))
    while line == b"wait\\n" and not os.path.exists("/data/go"):
        time.sleep(0.02)
    origin = open("/data/origin").read().strip()
    words = [token, len(line) - 1, socket.gethostname(), origin, *counts, line[:9].decode().strip()]
    client.sendall(" ".join(map(str, words)).encode() + b"\\n")
""",
}
"""A sidecar that answers each line with a token from its memory, and keeps state in a volume, a tmpfs and its root."""


def compose_task(folder, compose, test=None, **settings):
    files = {FILE: compose, "environment/site/name": "web\n", "environment/files/Other.Dockerfile": FILES}
    return write_task(folder, test or passes_if("curl -sf web/mine"), files=files, **settings)
