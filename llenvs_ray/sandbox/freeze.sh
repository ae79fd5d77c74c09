# shellcheck shell=bash
# Hides a grading from the processes of a container that cannot be copied. Runs in the channel; $1 names a function.
# $2 is set where the verifier has a /tests and a /logs/verifier of its own, so that servers may keep running.
# shellcheck disable=SC2154  # limits.sh opens $never.

hidden_paths=(/tests /logs/verifier) spares_servers=${2-}
[[ $spares_servers ]] && hidden_paths=()

# Sets the caller's state, parent, group and name to those of process $1.
describe() {
    local line='' fields
    read -r -d '' line <"/proc/$1/stat"
    [[ $line ]] || return 1
    # shellcheck disable=SC2206  # These fields are numbers and one letter.
    fields=(${line##*) })
    state=${fields[0]} parent=${fields[1]} group=${fields[2]} name=${line#*(}
    name=${name%)*}
} 2>/dev/null

# Sets `others` to all processes, oldest first, except PID 1, the channel's, and those of a runtime's exec.
find_others() {
    local folder pid top own_group state parent group name threads
    describe $$ && own_group=$group
    others=()
    for folder in /proc/[0-9]*; do
        pid=${folder##*/} top=${folder##*/} threads=("$folder"/task/*)
        describe "$pid" && [[ $pid != 1 && $group != "$own_group" ]] || continue
        [[ $state == Z ]] && ((${#threads[@]} <= 1)) && continue
        while ((parent > 1)); do
            top=$parent
            describe "$top" || parent=1
        done
        ((parent == 0)) || others[pid]=$pid
    done
}

# Records the processes that the task itself started. They are never frozen, because its tests may need them.
note_services() {
    local pid others state parent group name
    find_others
    for pid in "${others[@]}"; do
        describe "$pid" && printf '%s %q\n' "$pid" "$name"
    done >services
    return 0
}

is_service() {
    local state parent group name noted=''
    { read -r -d '' noted <services; } 2>/dev/null
    describe "$1" && printf -v name '%s %q' "$1" "$name" && [[ $'\n'$noted$'\n' == *$'\n'"$name"$'\n'* ]]
}

# Another user's process counts as holding one: its descriptors are hidden, and such a daemon is usually a server.
holds_socket() {
    local descriptor
    [[ -e /proc/$1/root ]] || return 0
    for descriptor in "/proc/$1"/fd/*; do [[ -S $descriptor ]] && return; done
}

# Succeeds if process $1 or one of its ancestors is in `servers`.
is_of_server() {
    local state parent=$1 group name
    while ((parent > 1)); do
        [[ ${servers[parent]} ]] && return
        describe "$parent" || return
    done
    return 1
}

# Finds the policy's servers, which the tests may call. The engine's tmux is left out, as it would wake its shell.
find_servers() {
    local pid others state parent group name tmux=''
    servers=()
    [[ $spares_servers ]] || return 0
    { read -r pid <shell/pid; } 2>/dev/null && describe "$pid" && tmux=$parent
    find_others
    for pid in "${others[@]}"; do
        [[ $pid != "$tmux" ]] && holds_socket "$pid" && servers[pid]=1
    done
}

# Stops the policy's processes one by one, parents first. Otherwise a shell would see its job stop, and carry on.
freeze() {
    local pid others state parent group name rounds tries path moving=1
    frozen=() found_stopped=()
    find_servers
    for ((rounds = 0; moving && rounds < 50; rounds++)); do
        moving=0
        find_others
        for pid in "${others[@]}"; do
            is_service "$pid" || is_of_server "$pid" && continue
            describe "$pid" || continue
            [[ $state == [Tt] || ($state == Z && ${frozen[pid]}) ]] && found_stopped[pid]=1 && continue
            kill -STOP "$pid" 2>/dev/null && frozen[pid]=$pid moving=1
            for ((tries = 0; tries < 200; tries++)); do
                describe "$pid" && [[ $state != [TtZ] ]] || break
                read -r -t 0.002 -u "$never"
            done
        done
    done
    ((moving)) && { echo 'some of its processes do not stop'; return 1; }
    # An inotify watch or a link follows a folder that is moved, so the tests get new folders that nothing watches.
    for path in "${hidden_paths[@]}"; do
        rm -rf -- "$path.aside" || return
        [[ ! -e $path && ! -L $path ]] || mv -T -- "$path" "$path.aside" || return
    done
}

# Kills what the tests left running and removes their files, and only then resumes the frozen processes.
thaw() {
    local pid others state parent group name rounds path order=() left=1
    for ((rounds = 0; left && rounds < 500; rounds++)); do
        left=0
        find_others
        for pid in "${others[@]}"; do
            describe "$pid" || continue
            if [[ ${frozen[pid]}${found_stopped[pid]} ]]; then
                [[ $state == [TtZ] ]] || { echo "its process $name ran while the tests were there"; return 1; }
            elif ! is_service "$pid" && ! is_service "$parent" && ! is_of_server "$pid"; then
                kill -KILL "$pid" 2>/dev/null && left=1
            fi
        done
        ((left)) && read -r -t 0.01 -u "$never"
    done
    ((left)) && { echo 'a process of the tests does not end'; return 1; }
    for path in "${hidden_paths[@]}"; do
        rm -rf -- "$path"
        [[ ! -e $path && ! -L $path ]] || { echo "$path cannot be removed"; return 1; }
        [[ ! -e $path.aside && ! -L $path.aside ]] || mv -T -- "$path.aside" "$path" || return
    done
    for pid in "${frozen[@]}"; do order=("$pid" "${order[@]}"); done
    kill -CONT "${order[@]}" 2>/dev/null
    return 0
}

"$1"
