# shellcheck shell=bash
# Runs in the channel. Lists the files that lie outside the container's root filesystem: those of every tmpfs, and the
# mounted files that are named as arguments. Each entry is a description, two spaces and a path, and ends in a NUL.
# It fails where that cannot be done in full.
hash find sha256sum timeout 2>/dev/null || return
tops=("$@")
while read -r _ path kind _; do
    printf -v path '%b' "$path"
    [[ $kind == mqueue ]] && compgen -G "$path/*" >/dev/null && return 1  # Reading a queue's messages would take them.
    [[ $kind == tmpfs && -d $path && $path != @(/proc/*|/sys/*) ]] && tops+=("$path")
done </proc/self/mounts
timeout 50 find "${tops[@]}" -xdev '(' -path '/dev/.llenvs*' -o -path /dev/pts ')' -prune -o \
    -printf '%y %m %U:%G %l  %p\0' -type f -exec sha256sum -z -- '{}' +
