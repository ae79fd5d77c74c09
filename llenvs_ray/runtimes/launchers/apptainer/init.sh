# shellcheck shell=bash disable=SC2154  # users.sh is sent ahead of this file.
# A container's first process, as root. $1 is the image's user, $2 the working directory, and the rest the command.
#
# The environment variables come on standard input, once the network is up. They are not passed through Apptainer, which
# would evaluate them as shell and add its own.

echo ready
mapfile -d '' wanted
find_user "$1" >&2 || exit 126
[[ -d $2 ]] || mkdir -p -- "$2"
cd -- "$2" || exit 126
hash env || exit 126
exec "${BASH_CMDS[env]}" -i "HOME=$home" "${wanted[@]}" "${become[@]}" "${@:3}" </dev/null >/dev/null 2>&1
