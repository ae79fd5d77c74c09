# shellcheck shell=bash disable=SC2034
# Sent ahead of the scripts that run something as another user.

# Sets uid, gid, home and become (a command prefix) for a user given as Docker takes one: name or number, then :group.
find_user() {
    local wanted=${1%%:*} name id group folder groups=--clear-groups
    found_user='' uid=$wanted gid=0 home=/ become=()
    while IFS=: read -r name _ id group _ folder _; do
        if [[ $wanted == "$name" || $wanted == "$id" ]]; then
            uid=$id gid=$group home=$folder groups=--init-groups
            break
        fi
    done </etc/passwd
    [[ $uid == root ]] && uid=0
    [[ $1 == *:* ]] && gid=${1#*:} groups=--clear-groups
    [[ $uid == *[!0-9]* ]] && { echo "the image has no user $wanted"; return 1; }
    [[ $uid:$gid == 0:0 ]] && return
    hash setpriv || { echo "the image needs setpriv (util-linux) to run commands as $1"; return 1; }
    become=("${BASH_CMDS[setpriv]}" --reuid "$uid" --regid "$gid" "$groups" --)
}
