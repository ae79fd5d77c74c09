# shellcheck shell=bash disable=SC2154  # users.sh is sent ahead of this file.
# A sandbox's first process, as root. $1 is the image's user, and the rest is the command that it becomes.
#
# A restore kills all that descends from `runsc exec`. So the attached process, and with it every command, descends from
# here and talks over the sandbox's own standard streams.

(
    printf llenvs-ray >/proc/$BASHPID/comm
    cd / && read -r -d '' count && mapfile -d '' -n "$count" argv || exit
    exec 3>&2 2>/dev/null
    set -m
    while :; do
        "${argv[@]}" 2>&3 3>&- &
        wait $!
        status=$?
        kill -KILL -- "-$!"
        ((status == 76)) || exit
    done
) <&0 &
exec </dev/null >/dev/null 2>&1
find_user "$1" || exit 126
export HOME=${HOME:-$home}
exec "${become[@]}" "${@:2}"
