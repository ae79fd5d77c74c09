# shellcheck shell=bash disable=SC2034
# Sent ahead of the scripts that run something as another user.

setpriv_program=''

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
    [[ $setpriv_program ]] || find_setpriv || {
        echo "the image needs util-linux's setpriv to run commands as $1 (BusyBox's cannot change users)"
        return 1
    }
    become=("$setpriv_program" --reuid "$uid" --regid "$gid" "$groups" --)
}

# BusyBox's may come first on the PATH. It does not know --version either.
find_setpriv() {
    local folder folders
    IFS=: read -r -a folders <<<"$PATH"
    for folder in "${folders[@]}"; do
        if [[ $folder == /* && -x $folder/setpriv ]] && "$folder/setpriv" --version &>/dev/null </dev/null; then
            setpriv_program=$folder/setpriv
            return
        fi
    done
    return 1
}
