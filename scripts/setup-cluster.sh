#!/usr/bin/env bash
# Installs what the cluster tests run on. As root, that is Slurm, a registry and podman-hpc's helpers.
# For any other user, it is Apptainer.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

# podman-hpc runs mksquashfs inside the image, so it must be static. It also needs a newer one than Debian 12 has.
build_mksquashfs() {
    local work=$PWD/.tools/squashfs
    apt_install gcc libc6-dev zlib1g-dev liblz4-dev xz-utils
    say 'building a static mksquashfs into .venv/bin'
    trixie_apt "$work" source --download-only squashfs-tools
    tar -x -f "$work"/squashfs-tools_*.orig.tar.* -C "$work"
    quietly make -j 2 -C "$work"/*/squashfs-tools LZ4_SUPPORT=1 EXTRA_LDFLAGS=-static mksquashfs
    cp "$work"/*/squashfs-tools/mksquashfs .venv/bin/mksquashfs.static
    rm -rf "$work"
}

if ((EUID == 0)); then
    { has slurmd && has squashfuse && has fuse-overlayfs && has curl && has docker-registry; } ||
        apt_install slurmctld slurmd slurm-client munge squashfuse fuse-overlayfs inotify-tools curl \
            docker-registry apache2-utils
    has mksquashfs.static || [[ -x .venv/bin/mksquashfs.static ]] || build_mksquashfs
elif ! has apptainer && [[ ! -x .venv/apptainer/bin/apptainer ]]; then
    has micromamba || fail 'the cluster tests need Apptainer, or micromamba to install it from conda-forge'
    say 'installing Apptainer into .venv/apptainer'
    quietly micromamba create -y -r "$PWD/.tools/mamba" -p "$PWD/.venv/apptainer" -c conda-forge apptainer=1.4.5
fi
