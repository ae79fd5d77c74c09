#!/bin/sh
# Stands in for Podman during a migration, which squashes an image in a container and takes no options for it.
command=$1
shift
# shellcheck disable=SC2086
exec "$REAL_PODMAN" "$command" $RUN_OPTIONS "$@"
