# shellcheck shell=bash
# Sets up a fresh container, as root. $1 is the policy's user and $2 is its working directory. The other arguments
# are the other users that the task names, who need not exist yet.
# shellcheck disable=SC2154  # find_user sets uid and gid.

for other in "${@:3}"; do
    [[ $other == ?(0|root)?(:0) ]] || find_user 1:1 >/dev/null || find_user "$other" || return
done
find_user "$1" || return
mkdir -p /logs/agent /logs/artifacts /logs/verifier && chmod 777 /logs/agent /logs/artifacts /logs/verifier || return
[[ -d $2 ]] || { mkdir -p -- "$2" && chown -- "$uid:$gid" "$2"; }
