# shellcheck shell=bash
# Runs in the channel, for a runtime whose files cannot be read from outside. Prints two digests: of the files without
# their times, and of the times. Only files that were written since the container started are read.

hash find sort xargs sha256sum 2>/dev/null || return
since=/dev/fd  # The runtime makes this link as the container starts.
[[ -e started ]] && since=started
tops=(/)
[[ $(</proc/self/mounts) == *' /tmp '* ]] && tops+=(/tmp)

find "${tops[@]}" -xdev '(' -path /proc -o -path /sys -o -path /dev ')' -prune -o -fprintf names '%p %y %m %U:%G %l\0' \
    -cnewer "$since" -fprintf times '%p %T@ %C@\0' -type f -fprint0 written 2>/dev/null
status=$?
if ((status == 0)); then
    { sort -z names; sort -z written | xargs -0 -r sha256sum -- 2>/dev/null; } | sha256sum
    sort -z times | sha256sum
fi
rm -f names times written
return $status
