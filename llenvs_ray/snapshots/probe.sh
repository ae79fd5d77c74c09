# shellcheck shell=bash
# Runs in the channel, as root, and prints one "kind detail" line for each thing that is not in the container's files.
# It uses builtins alone, so it starts no process that it could then find. $1 is the idle process's script,
# and $2 is set where a dump closes all connections.

shell_pid=''
[[ -s shell/pid ]] && read -r shell_pid <shell/pid

for folder in /proc/[0-9]*; do
    line=''
    { read -r -d '' line <"$folder/stat"; } 2>/dev/null
    [[ $line ]] || continue
    state=${line##*) } name=${line#*(} parent=${state#* }
    name=${name%)*} parent=${parent%% *}
    # A zombie with threads is a process whose first thread has ended.
    [[ $state == Z* ]] && argv=("$folder"/task/*) && ((${#argv[@]} <= 1)) && continue
    [[ $folder == "/proc/$$" ]] && continue
    if [[ $folder == "/proc/$shell_pid" && $name == bash ]]; then
        # The prompt hook has descriptors of its own, and may not have returned yet.
        for ((tries = 0; tries < 5000; tries++)); do
            read -r line <"$folder/stat"
            [[ ${line##*) } == [RD]* ]] || break
        done
        for file in "$folder"/fd/*; do
            case ${file##*/} in 0 | 1 | 2 | 255 | '*') ;; *) echo "shell the shell holds descriptor ${file##*/}" ;; esac
        done
        read -r -d '' own <"$folder/limits"
        read -r -d '' theirs <"/proc/$parent/limits"
        [[ $own == "$theirs" ]] || echo 'shell the shell has its own ulimit'
        continue
    fi
    argv=()
    { while IFS= read -r -d '' line; do argv+=("$line"); done <"$folder/cmdline"; } 2>/dev/null
    [[ $name == bash && ${argv[2]} == "$1" ]] && continue
    [[ $name == 'tmux: server' && ${argv[*]} == *' -S /dev/.llenvs/shell/socket '* ]] && continue
    [[ $name == llenvs-ray ]] && continue
    if [[ $name == cat && ${#argv[@]} == 1 ]]; then
        line=''
        { read -r line <"/proc/$parent/comm"; } 2>/dev/null
        [[ $line == llenvs-ray || $folder/cwd -ef /dev/.llenvs ]] && continue
    fi
    [[ -e $folder ]] && printf 'process %s\n' "${name//$'\n'/ }"
done

for file in /dev/shm/{*,.[!.]*,..?*} /dev/mqueue/*; do
    [[ -e $file || -L $file ]] && echo "memory ${file%/*} is not empty" && break
done
[[ /dev -nt attached ]] && echo 'memory /dev was changed'
for file in /proc/sysvipc/*; do
    { read -r && read -r; } 2>/dev/null <"$file" && echo "memory System V ${file##*/} is in use"
done

for file in /etc/resolv.conf /etc/hostname; do
    [[ $file -nt attached ]] && echo "outside $file was changed"
done
for file in /proc/net/tcp /proc/net/tcp6; do
    [[ -r $file ]] || continue
    while read -r _ own remote state _; do
        # State 01 is an established connection. One to loopback or to the container's own address can be restored.
        [[ $state == 01 && $2 ]] && echo 'outside tcp_close ends an open connection'
        [[ $state == 01 && $remote != *7F:* && ${remote%:*} != "${own%:*}" ]] && echo 'outside a connection is open'
    done <"$file"
done
return 0
