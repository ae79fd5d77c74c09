# shellcheck shell=bash
# Runs in the channel of a fresh container, as root. $1 is the policy's user and $2 its directory.
# shellcheck disable=SC2154  # find_user sets uid and gid.

find_user "$1" || return
mkdir -p /logs/agent /logs/artifacts /logs/verifier && chmod 777 /logs/agent /logs/artifacts /logs/verifier || return
[[ -d $2 ]] || { mkdir -p -- "$2" && chown -- "$uid:$gid" "$2"; }
