# shellcheck shell=bash
# Keeps the channel alive at the container's process and memory limits, on cgroups v2 and v1. It uses only builtins.

find_limits() {
    local file value
    process_count='' most_memory='' oom_margin=''
    exec {never}<> <(:)
    for file in /sys/fs/cgroup{,/pids}/pids.max; do
        read -r value <"$file" && [[ $value != max ]] && most_processes=$value process_count=${file%.max}.current
    done
    for file in /sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes}; do
        read -r value <"$file" && [[ $value != max && ${#value} -lt 16 ]] && most_memory=$value memory=${file%/*}
    done
    [[ $most_memory ]] || return 0
    # The OOM killer should pick commands first, then the channel, and PID 1 last, because the death of PID 1
    # would look like a kill from outside. The margin makes a process seem 8 MB larger, in thousandths of the limit.
    oom_margin=$((8000000000 / most_memory + 1))
    ((oom_margin < 500)) || oom_margin=500
    echo $oom_margin >/proc/$$/oom_score_adj
    return 0
}

# Bash exits if it cannot fork, so the channel first checks the process limit. It waits up to two seconds for room.
has_room() {
    local count tries
    [[ $process_count ]] || return 0
    for ((tries = 0; tries < 20; tries++)); do
        read -r count <"$process_count"
        ((count < most_processes - 16)) && return
        read -r -t 0.1 -u "$never"
    done
    return 75
}

# Succeeds if nine tenths of the memory limit are in use, not counting the file cache.
is_full() {
    local used name bytes
    [[ $most_memory ]] || return 1
    read -r used <"$memory/memory.current" || read -r used <"$memory/memory.usage_in_bytes" || return
    while read -r name bytes; do
        [[ $name == active_file || $name == inactive_file ]] && ((used -= bytes))
    done <"$memory/memory.stat"
    ((used * 10 >= most_memory * 9))
}
