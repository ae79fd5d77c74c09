#!/usr/bin/env bash
# Builds the disks of the QEMU guests in .tools/sites, and runs tests/sites on them. Arguments go to pytest.
# It needs root, and creates the user llenvs-site, whose home folder becomes the guests' second disk.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

readonly DISKS=$PWD/.tools/sites SITE_USER=llenvs-site
readonly PACKAGES=(linux-image-cloud-amd64 systemd-sysv udev dbus dbus-user-session libpam-systemd openssh-server
    ca-certificates curl iproute2 procps podman crun netavark uidmap fuse3 fuse-overlayfs squashfuse inotify-tools)

# system_disk SUITE PACKAGE...: a stock Debian that lets root and the user in over SSH. It is built once.
system_disk() {
    local suite=$1 tree=$DISKS/tree recipe
    recipe="${PACKAGES[*]} $* $(id $SITE_USER) $(grep "^$SITE_USER:" /etc/subuid)"
    [[ $(cat "$DISKS/$suite.recipe" 2>/dev/null) != "$recipe" ]] || return 0
    say "building a guest with Debian $suite"
    rm -rf "$tree"
    debootstrap --variant=minbase --include="${PACKAGES[*]} ${*:2}" "$suite" "$tree"
    chroot "$tree" groupadd --gid "$(id -g $SITE_USER)" $SITE_USER
    chroot "$tree" useradd --uid "$(id -u $SITE_USER)" --gid $SITE_USER --shell /bin/bash --password '*' $SITE_USER
    for file in subuid subgid; do grep "^$SITE_USER:" /etc/$file >"$tree/etc/$file"; done
    cp "$DISKS/key.pub" "$tree/etc/ssh/authorized_keys"
    echo 'AuthorizedKeysFile /etc/ssh/authorized_keys' >"$tree/etc/ssh/sshd_config.d/key.conf"
    printf '[Match]\nMACAddress=52:54:00:12:34:56\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' \
        >"$tree/etc/systemd/network/ssh.network"
    quietly chroot "$tree" systemctl enable systemd-networkd
    rm -f "$tree"/etc/systemd/system/*.wants/{slurm,munge,nfs,rpcbind,podman,apt-daily,e2scrub}*
    echo 'nameserver 10.0.2.3' >"$tree/etc/resolv.conf"
    echo guest >"$tree/etc/hostname"
    echo '127.0.0.1 localhost guest' >"$tree/etc/hosts"
    mkdir -p "$tree/home/$SITE_USER"
    echo "/dev/vdb /home/$SITE_USER ext4 defaults 0 0" >"$tree/etc/fstab"
    cp "$tree"/boot/vmlinuz-* "$DISKS/$suite.kernel"
    cp "$tree"/boot/initrd.img-* "$DISKS/$suite.initrd"
    pack "$tree" "$DISKS/$suite.ext4"
    echo "$recipe" >"$DISKS/$suite.recipe"
}

# The user's installation of this checkout, with the tools and the base image. A guest would take minutes to load that.
home_disk() {
    local tree=$DISKS/tree home=/home/$SITE_USER
    local storage=.local/share/containers/storage
    rm -rf "$tree"
    cp -al $home "$tree"
    rm -rf "$tree"/{.cache/uv,.mamba,llenvs-ray/.tools/mamba,$storage/libpod}
    cp .venv/bin/mksquashfs.static "$tree/llenvs-ray/.venv/bin"
    pack "$tree" "$DISKS/home.ext4"
}

pack() {
    rm -f "$2"
    quietly mkfs.ext4 -O ^has_journal -E root_owner="$(stat -c %u:%g "$1")" -d "$1" "$2" 12G
    rm -rf "$1"
}

((EUID == 0)) || fail 'building the guests needs root'
{ has qemu-system-x86_64 && has ssh && has mkfs.ext4 && has mmdebstrap; } ||
    apt_install qemu-system-x86 openssh-client e2fsprogs mmdebstrap
scripts/setup-cluster.sh
mkdir -p "$DISKS"
[[ -f $DISKS/key ]] || ssh-keygen -q -t ed25519 -N '' -f "$DISKS/key"
scripts/as-user.sh $SITE_USER env UV_COMPILE_BYTECODE=1 sh -ec '
    make setup
    scripts/setup-cluster.sh
    # For the guest that has neither Podman nor slirp4netns.
    LLENVS_RAY_TOOLS=~/tools .venv/bin/llenvs-ray setup criu runsc slirp4netns
    PYTHONPATH=tests .venv/bin/python -m sites.prepare_image ~/images
    .venv/bin/python -m compileall -q llenvs_ray tests benchmarks'
system_disk bookworm slirp4netns slurmctld slurmd slurm-client munge nfs-kernel-server
system_disk trixie passt
home_disk
exec .venv/bin/pytest tests/sites "$@"
