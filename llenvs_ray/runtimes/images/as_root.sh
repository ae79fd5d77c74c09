# shellcheck shell=bash
# Runs a command in a new user namespace that has this one's ids, each as itself.
#
# Apptainer looks up its id in the namespace above. Unless that is 0, it can give all of an image's files to root.

same_ids() { sed -E 's/^ *([0-9]+) +[0-9]+/\1 \1/' "/proc/self/$1" >"/proc/$$/$1"; }

coproc { read -r && same_ids uid_map && same_ids gid_map && echo; }
exec 3>"/dev/fd/${COPROC[1]}" 4<"/dev/fd/${COPROC[0]}"  # Plain copies would close at an exec.
exec unshare --user bash -c 'echo >&3 && read -r <&4 && exec "$@" 3>&- 4<&-' bash "$@"
