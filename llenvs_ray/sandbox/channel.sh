# shellcheck shell=bash
# The container's end of the channel. It runs as root and serves one request at a time.
#
# A request is its total length, a NUL, its fields' lengths, a semicolon, and the fields: a nonce, the name of a
# function below, and its arguments. The lengths come first because bash otherwise reads a pipe byte by byte. The
# response is on stdout, and ends in a mark with the nonce and the status. Stderr relays the tmux pane.
#
# Starting a process is the main cost here, so the helpers are long-lived and a command starts only its own process.
# shellcheck disable=SC2154  # users.sh, limits.sh and surroundings.sh are sent ahead of this file.

set +eu
_environment=()
while IFS= read -r -d '' _pair; do
    [[ $_pair =~ ^[A-Za-z][A-Za-z0-9_]*= && ! $_pair =~ ^(HOME|PWD|OLDPWD|SHLVL)= ]] && _environment+=("$_pair")
done </proc/$$/environ
LC_ALL=C  # Requests are bytes.
PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin
ENGINE_DIR=/dev/.llenvs  # This is on a tmpfs, so it is in no layer.
exec {pane_output}>&2 2>/dev/null
printf llenvs-ray >/proc/$$/comm  # The new name escapes `pkill bash`.
relay_pid='' pane_relay_pid='' output_user='' unsettled=''

mark() { printf '\033]777;%s;%s\007' "$nonce" "$1"; }

# Initialises the channel. If the image lacks a required tool, prints its name and fails.
hello() {
    local tool path
    for tool in cat head tail tar mkdir; do
        hash "$tool" || { printf '%s' "$tool"; return 1; }
    done
    cat=${BASH_CMDS[cat]}
    essentials=("$BASH" "$cat")
    mapfile -t mappings </proc/$$/maps
    for path in "${mappings[@]##* }"; do
        [[ $path == /*.so* && -e $path && $path != "${essentials[-1]}" ]] && essentials+=("$path")
    done
    [[ -d $ENGINE_DIR ]] || mkdir -m 755 $ENGINE_DIR
    cd $ENGINE_DIR || return
    [[ -s surroundings ]] || print_surroundings >surroundings
    # shellcheck disable=SC2034  # The probe compares them.
    mapfile first_limits </proc/$$/limits
    exec {watchdog}> >(watch)
    find_limits
}

# Fails when the container can run no more commands.
intact() { has_room && has_essentials; }

has_essentials() {
    local path
    [[ ! $pane_relay_pid || -e ${BASH_CMDS[tmux]} ]] || return
    [[ ! -p /etc/passwd && ! -c /etc/passwd ]] || return  # Every new shell would hang as it reads this.
    for path in "${essentials[@]}"; do
        if [[ ! -e $path ]]; then
            bash -c '"$0"' "$cat" </dev/null
            return
        fi
    done
}

# run SECONDS USER DIRECTORY [NAME=VALUE ...] -- PROGRAM ARGUMENT...
# Prints its own end mark: the program's status, "timeout" or "destroyed", plus "unsettled" if it left a process.
# The container's first process adopts any process that is left, so a dump includes it.
run() {
    local after leader status stopped
    [[ $2 == "$found_user" && found -nt /etc/passwd ]] || look_up "$2" || { mark 126; return; }
    has_room || { mark destroyed; return; }
    [[ $relay_pid ]] || open_output
    [[ $uid == 0 || $uid == "$output_user" ]] || share_output
    set -m  # Job control gives the program a process group of its own.
    launch "${@:3}" </dev/null >&"$output_end" 2>&1 &
    leader=$!
    set +m
    echo "$leader $1" >&"$watchdog"
    wait "$leader"
    status=$?
    echo >&"$watchdog"
    ((status == 137)) && read -r stopped <stopped.pid && [[ $stopped == "$leader" ]] && status=timeout
    after=(/proc/[0-9]*)
    [[ ${after[*]} == "${known_processes[*]}" ]] || note_unsettled || { mark destroyed; return; }
    has_essentials || { mark destroyed; return; }
    mark "$status$unsettled" >&"$output_end"
}

# Bash copies a function's body on every call, so the rare paths of `run` are separate functions.
look_up() {
    find_user "$1" || return
    found_user=$1
    : >found
    return 0
}

# A program must be able to open its own /dev/stdout. Under gVisor, a pipe's mode is fixed.
share_output() {
    chmod 666 "/proc/self/fd/$output_end" || chown "$uid" "/proc/self/fd/$output_end"
    output_user=$uid
}

note_unsettled() {
    has_room || return
    kill -0 "$relay_pid" || relay
    unsettled=' unsettled'
}

launch() {
    exec {pane_output}>&- {watchdog}>&- {never}<&- {output_start}<&- {output_end}>&-
    [[ $oom_margin ]] && echo $((2 * oom_margin)) >/proc/self/oom_score_adj
    cd -- "$1" || cd /
    unset OLDPWD
    shift
    _wanted=("HOME=$home" "${_environment[@]}")
    while [[ $1 != -- ]]; do _wanted+=("$1"); shift; done
    set -- "${become[@]}" "${@:2}"
    # This also restores any variable of the container's whose name the channel uses for itself.
    export SHLVL=1 "${_wanted[@]}"
    exec "$@"
}

# Commands write to a pipe that is relayed, because a background process could otherwise flood the channel forever.
open_output() {
    exec {output_start}< <(:)
    read -r -u "$output_start"  # Not `wait $!`, which can mistake one process substitution for another, and hang.
    exec {output_end}>"/proc/self/fd/$output_start"
    output_user=''
    relay
    known_processes=(/proc/[0-9]*)
}

relay() {
    "$cat" <&"$output_start" {output_end}>&- {watchdog}>&- &
    relay_pid=$!
}

# Leaves the output pipe to the processes that the last command left running, with a reader that discards their
# output. The probe recognises that reader by its last argument.
settle() {
    kill -KILL "$relay_pid"
    wait "$relay_pid"
    exec {output_end}>&-
    (set -m; "$cat" - $ENGINE_DIR <&"$output_start" >/dev/null {output_start}<&- {pane_output}>&- {watchdog}>&- \
        {never}<&- &)
    exec {output_start}<&-
    relay_pid='' unsettled=''
}

# The watchdog. It reads a process id and a timeout, and kills the process unless another line arrives in time.
watch() {
    local leader seconds
    while read -r leader seconds; do
        read -r -t "$seconds" && continue
        echo "$leader" >stopped.pid
        kill_tree "$leader"
        read -r
    done
}

# Kills a process group and all its descendants. It stops them first, so that none is reparented and missed.
kill_tree() {
    local file line pid parent group grew=1
    local -A doomed=()
    kill -STOP -- "-$1"
    while ((grew)); do
        grew=0
        for file in /proc/[0-9]*/stat; do
            line=''
            read -r -d '' line <"$file"
            [[ $line =~ ^([0-9]+).*\)\ .\ ([0-9]+)\ ([0-9]+) ]] || continue
            pid=${BASH_REMATCH[1]} parent=${BASH_REMATCH[2]} group=${BASH_REMATCH[3]}
            if [[ ! ${doomed[$pid]} && ($group == "$1" || ${doomed[$parent]}) ]]; then
                kill -STOP "$pid"
                doomed[$pid]=1 grew=1
            fi
        done
    done
    kill -KILL -- "${!doomed[@]}" "-$1"
}

# abort PID: kills the program that the channel with that id is running.
abort() {
    local file line
    for file in /proc/[0-9]*/stat; do
        read -r line <"$file" && [[ $line =~ ^([0-9]+).*\)\ .\ $1\ ([0-9]+) ]] || continue
        [[ ${BASH_REMATCH[1]} == "${BASH_REMATCH[2]}" ]] && kill_tree "${BASH_REMATCH[1]}"
    done
    return 0
}

# write PATH CONTENT [PATH CONTENT ...]
write() {
    while (($#)); do
        printf '%s' "$2" >"$1" || return
        shift 2
    done
}

# receive PATH BYTES: writes the bytes that follow the request to a file.
receive() {
    head -c "$2" | { "$cat" >"$1" || { "$cat" >/dev/null; exit 1; }; }
}

# fetch PATH BYTES: prints the start of a regular file, or its end if BYTES is negative.
fetch() {
    [[ -f $1 ]] || return 1
    if (($2 < 0)); then tail -c "${2#-}" -- "$1"; else head -c "$2" -- "$1"; fi
}

# pack PATH BYTES [TAR OPTION ...]: prints up to BYTES of a directory as a tar archive, or of a file (status 3).
pack() {
    if [[ -d $1 ]]; then
        tar -c -f - -C "$1" "${@:3}" . | head -c "$2"
    else
        [[ -f $1 ]] && head -c "$2" -- "$1" && return 3
    fi
}

# upload DIRECTORY BYTES: unpacks the tar archive that follows the request.
upload() {
    head -c "$2" | {
        [[ -d $1 ]] || { [[ -e $1 || -L $1 ]] && rm -f -- "$1"; mkdir -p -- "$1"; }
        tar -x -o -f - -C "$1" 2>&1
        status=$?
        cat >/dev/null
        exit $status
    }
}

# Evaluates one of the engine's own scripts, with arguments.
script() {
    local text=$1
    shift
    eval "$text" 2>&1
} </dev/null

# prepare_pane USER: makes the files of a tmux session, and starts relaying its pane.
prepare_pane() {
    hash tmux || { echo 'the image has no tmux, which tmux_bootstrap_if_missing would add'; return 1; }
    find_user "$1" || return
    if [[ ! -p pane ]]; then
        mkdir -p shell && mkfifo -m 600 pane keys && chown "$uid" shell pane keys || return
    fi 2>&1
    [[ $pane_relay_pid ]] && return
    relay_pane >&"$pane_output" </dev/null {watchdog}>&- &
    pane_relay_pid=$!
}

# Relays the pane's output. That ends when tmux exits, which is reported with the mark "gone".
relay_pane() {
    [[ $relay_pid ]] && exec {output_start}<&- {output_end}>&-
    while exec <pane; do
        while "$cat"; (($? > 128)); do :; done
        read -r nonce <./nonce
        mark gone
    done
}

# Sets the caller's pid, state and parent to those of the pane's shell, and group to its foreground process group.
read_pane() {
    local line
    read -r pid <shell/pid && read -r line <"/proc/$pid/stat" || return
    read -r state parent _ _ _ group _ <<<"${line##*) }"
}

# Succeeds if the pane's shell is running. A shell that has outlived its tmux does not count.
has_pane() {
    local pid state parent group name
    read_pane && [[ $state != [ZX] ]] && read -r name <"/proc/$parent/comm" && [[ $name == tmux* ]]
}

# Clears up before a new session. The old shell gets SIGHUP, which gVisor does not send when a terminal closes.
clear_pane() {
    local pid file found=()
    read -r pid <shell/pid && kill -HUP "$pid"
    rm -f shell/socket shell/ending shell/binds
    for file in "${login_records[@]}"; do
        [[ -f $file ]] && found+=("$file")
    done
    ((${#found[@]} == 0)) || cp -p "${found[@]}" .
}

# tmux logs each new pane here with the time. That is undone, or a copy's files would differ from its original's.
login_records=(/var/log/wtmp /var/run/utmp)

forget_login() {
    local file
    for file in "${login_records[@]}"; do
        [[ -f ${file##*/} && $file -nt ${file##*/} ]] && cp -p "${file##*/}" "$file"
    done
    return 0
}

# Wakes tmux. It can miss its pane's exit, because libutempter replaces its SIGCHLD handler for a moment, and a
# command may have stopped it.
wake_tmux() {
    local pid state parent group
    read_pane && kill -CONT "$parent" && kill -CHLD "$parent"
}

# start_step PATH CONTENT...: writes the step's files, and has the pane's relay type the line that runs them.
start_step() {
    before_step=(/proc/[0-9]*)
    has_pane && write "$@" && echo 1<>keys
}

# Called before raw keys are sent. It clears the recorded prompt, because the shell may be about to leave it.
expect_keys() {
    echo keys >nonce
    [[ -e shell/prompt ]] || { : >shell/prompt && chmod 666 shell/prompt; }
    : >shell/prompt
}

# interrupt_shell PID: sends SIGINT. Ctrl-C only reaches the foreground job, and a loop survives if that just ended.
interrupt_shell() {
    local pid state parent group line session
    read_pane && read -r line <"/proc/$1/stat" || return
    read -r _ _ _ session _ <<<"${line##*) }"
    [[ $session == "$pid" ]] && kill -INT "$1"
}

# kill_foreground [PID]: kills the pane's foreground job, even if that is a shell, unless it is the shell PID.
kill_foreground() {
    local pid state parent group line file groups=()
    read_pane || return
    ((group > 1)) && { [[ $group == "$1" ]] || kill -KILL -- "-$group"; return; }
    # gVisor does not report the foreground job, so the jobs that this step started are killed.
    for file in /proc/[0-9]*/stat; do
        read -r line <"$file" || continue
        read -r _ parent group _ <<<"${line##*) }"
        [[ $parent == "$pid" && " ${before_step[*]} " != *" ${file%/stat} "* ]] && groups+=("-$group")
    done
    [[ $1 && ${#groups[@]} == 0 ]] || kill -KILL -- "${groups[@]:--$pid}"
}

while IFS= read -r -d '' count; do
    [[ $count ]] || exit 76  # A channel restored from a gVisor snapshot exits, so that a current one starts.
    read -r -N "$count" message || break
    lengths=${message%%;*} request=()
    offset=$((${#lengths} + 1))
    for length in $lengths; do request+=("${message:(offset += length) - length:length}"); done
    message=''
    [[ $unsettled ]] && has_room && settle
    nonce=${request[0]}
    "${request[@]:1}"
    status=$?
    [[ ${request[1]} == run ]] || mark $status
done
kill -KILL -- "-$$"  # Kills the helpers. Processes that commands left running are in other groups.
