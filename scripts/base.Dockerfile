# The base image for machines without mmdebstrap.
FROM docker.io/library/debian:bookworm-slim
ARG PACKAGES
ENV LANG=C.UTF-8
RUN apt-get update && apt-get install -y --no-install-recommends $PACKAGES && rm -rf /var/lib/apt/lists/*
