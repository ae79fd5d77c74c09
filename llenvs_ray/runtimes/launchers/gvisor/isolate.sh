# shellcheck shell=bash
# Runs a command where /tests and /logs/verifier are its own, and clears up after it. $1 is set to show /tests to the
# other processes too. It runs as root with SYS_ADMIN, which under gVisor gives no power outside the sandbox. The other
# processes lack that capability, so they cannot look into this one's root, working directory or memory.

undo=() made=()
clear_up() {
    ((${#undo[@]})) && umount -l "${undo[@]}"
    ((${#made[@]})) && rmdir "${made[@]}"
} 2>/dev/null
trap clear_up EXIT

# A mount point cannot be renamed or removed. The policy's processes may be changing the same path meanwhile.
pin() {
    local path=$1 tries
    shift
    for ((tries = 0; tries < 50; tries++)); do
        [[ -L $path || (-e $path && ! -d $path) ]] && rm -f -- "$path"
        [[ -d $path ]] || { mkdir -- "$path" && made=("$path" "${made[@]}"); }
        [[ ! -L $path ]] && mount "$@" "$path" "$path" && [[ $(</proc/self/mounts) == *" $path "* ]] || continue
        undo=("$path" "${undo[@]}")
        return
    done
    exit 1
}

hash mount umount unshare mkdir ln || exit
if [[ $1 ]]; then pin /tests -t tmpfs -o ro,mode=755; else pin /tests -o rbind; fi
pin /logs -o rbind
pin /logs/verifier -o rbind

# gVisor lets any root process open another's descriptors. So the others get a /proc that lists no later process.
entries=(/proc/*)
real=/dev/.llenvs/proc-$RANDOM$RANDOM
mkdir "$real" && mount -t proc proc "$real" && mount -t tmpfs -o mode=555 proc /proc || exit
undo=(/proc "$real" "${undo[@]}") made+=("$real")
for number in "${!entries[@]}"; do [[ ${entries[number]} == "/proc/$$" ]] && unset 'entries[number]'; done
ln -s "${entries[@]/#\/proc/$real}" /proc || exit

# shellcheck disable=SC2016  # The inner shell expands these.
unshare -m bash -c '
    umount /proc && mount -t tmpfs -o mode=777 logs /logs/verifier || exit
    if [[ $0 ]]; then mount -o remount,bind,rw /tests; else mount -t tmpfs -o mode=755 tests /tests; fi && exec "$@"
' "$@"
