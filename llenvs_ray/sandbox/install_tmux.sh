#!/bin/sh
# Adds tmux with the image's package manager, unless it is there. Runs as root.
has() { command -v "$1" >/dev/null; }

has tmux && exit
if has apt-get; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends tmux
elif has apk; then
    apk add --no-cache tmux
else
    for manager in dnf microdnf yum zypper; do
        has $manager && exec $manager install -y tmux
    done
    echo 'The image has no tmux, and no package manager that the engine knows.'
    exit 1
fi
