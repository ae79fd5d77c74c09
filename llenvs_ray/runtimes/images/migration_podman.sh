#!/bin/sh
# Wraps Podman during `podman-hpc migrate`, which squashes an image in a container but accepts no options for it.
command=$1
shift
# shellcheck disable=SC2086
exec "$REAL_PODMAN" "$command" $RUN_OPTIONS "$@"
