# shellcheck shell=bash
# Runs in the channel, for a runtime whose files cannot be read from outside. Prints two digests: of the files without
# their times, and of the times. Then come the checksums of the files that were written since the container started,
# which are the only ones that it reads. It gives up before the engine would take the channel for dead.

hash find sort xargs sha256sum timeout 2>/dev/null || return
since=/dev/fd  # The runtime makes this link as the container starts.
[[ -e started ]] && since=started
tops=(/)
[[ $(</proc/self/mounts) == *' /tmp '* ]] && tops+=(/tmp)

timeout 50 find "${tops[@]}" -xdev '(' -path /proc -o -path /sys -o -path /dev ')' -prune -o \
    -fprintf names '%p %y %m %U:%G %l\0' -cnewer "$since" -fprintf times '%p %T@ %C@\0' -type f -fprint0 written &&
    timeout 50 xargs -0 -r -a written sha256sum -z -- >sums &&
    sort -z names sums | sha256sum && sort -z times | sha256sum && head -c 4000000 sums
status=$?
rm -f names sums times written
return $status
