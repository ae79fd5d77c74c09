# shellcheck shell=bash source=/dev/null
# The container's side of a tmux_session, which runs as the policy's user. The first argument selects a role. Without
# an argument, this is the shell's start-up file.
#
# A step is a file that the interactive shell sources. The prompt hook then saves the shell's state and prints the
# step's end mark, so nothing has to be typed into the shell to inspect it. Each hook is a separate file in hooks/,
# because bash parses all that it sources. The hooks run under the policy's own options, functions and IFS.

case ${1-start} in
    launch)  # Becomes the shell, in directory $2. CRIU gives the terminal back to a pane's first process only.
        echo $$ >/dev/.llenvs/shell/pid
        cd -- "$2" || cd /
        unset OLDPWD TMUX TMUX_PANE
        # In POSIX mode bash leaves out /etc/bash.bashrc, which has had its effect on a restored shell and its files.
        [[ -s /dev/.llenvs/restore ]] && ENV=/dev/.llenvs/pane.sh exec bash --posix -i
        exec bash --rcfile /dev/.llenvs/pane.sh -i
        ;;
    relay)  # tmux feeds it the pane's output, and types what it prints. That spares a tmux client for each step.
        printf llenvs-ray >/proc/$$/comm
        cd /dev/.llenvs || exit
        # Opened before the first prompt is relayed, because a FIFO that nobody holds open drops its data.
        exec 3<>keys
        # The redirections undo, after each step, an `exec >/dev/null` within it.
        while read -r -u 3; do printf '\025\\builtin . /dev/.llenvs/step >&0 2>&0\r'; done &
        exec 1<>pane 3<&-
        # BusyBox's cat copies with sendfile, which locks the FIFO against its reader while it waits for more.
        if hash tee; then copy='tee'; else copy='cat'; fi
        while "$copy"; (($? > 128)); do :; done
        kill $!
        ;;
    start)
        if [[ -s /dev/.llenvs/restore ]]; then
            set +o posix
            . /dev/.llenvs/variables.sh
            unset -v "${__llenvs_names[@]}"
            builtin compgen -A function >/dev/.llenvs/shell/names
            mapfile -t __llenvs_names </dev/.llenvs/shell/names
            unset -f "${__llenvs_names[@]}"
            unset __llenvs_declared
            unalias -a
            set +o history
            . /dev/.llenvs/restore
            { builtin eval "${__llenvs_settings-}" || :; } 2>/dev/null
        else
            # Reads the profiles as a login shell does, unless they hung or exited last time.
            if [[ ! -s /dev/.llenvs/shell/starting ]]; then
                echo 1 >/dev/.llenvs/shell/starting
                __llenvs_path=$PATH
                [[ -r /etc/profile ]] && . /etc/profile
                # Debian's profile drops the image's PATH, where a task may keep its tools.
                [[ :$PATH: == *":$__llenvs_path:"* ]] || PATH=$__llenvs_path:$PATH
                for __llenvs_file in ~/.bash_profile ~/.bash_login ~/.profile; do
                    [[ -r $__llenvs_file ]] && { . "$__llenvs_file"; break; }
                done
                : >|/dev/.llenvs/shell/starting
            fi
            export PAGER=cat  # A pager would wait for a key forever.
            set +H +o history
            unset HISTFILE
        fi
        { . /dev/.llenvs/leave.sh "${__llenvs_status-0}" plain; } 2>/dev/null
        ;;
esac
