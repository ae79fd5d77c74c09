# shellcheck shell=bash source=/dev/null
# Saves the shell's state, and marks the step's end. Its arguments are $? and the shell's own.
__llenvs_last=${__llenvs_status-$1}
IFS= builtin read -r __llenvs_pid </dev/.llenvs/shell/pid || :
if [[ $__llenvs_pid == "$$" ]]; then
    # After raw keys have been used, this file holds the prompt while the shell waits, and is empty during a command.
    # shellcheck disable=SC2016
    [[ ! -e /dev/.llenvs/shell/prompt ]] || PS0='$(builtin : >|/dev/.llenvs/shell/prompt)'
    # settings.sh starts a process, so it is skipped after a step of plain commands.
    [[ ${__llenvs_plain-} && ${__llenvs_settings-} && ! -o history ]] || . /dev/.llenvs/settings.sh || :
    { . /dev/.llenvs/state.sh "$@" >|/dev/.llenvs/shell/state; } || :
    [[ ! -e /dev/.llenvs/shell/prompt || ! ${PS1-} ]] || builtin printf %s "${PS1@P}" >|/dev/.llenvs/shell/prompt
fi
# A second line means that the engine typed keys to quit a program. Keys that are still unread must not run.
{ IFS= builtin read -r __llenvs_nonce; IFS= builtin read -r __llenvs_keys || :; } </dev/.llenvs/nonce
[[ ! $__llenvs_keys ]] || builtin read -r -N 4096 -t 0.05 __llenvs_keys || :
builtin printf '\033]777;%s;%s\007' "$__llenvs_nonce" "$__llenvs_last" >|/dev/tty ||
    builtin printf '\033]777;%s;%s\007' "$__llenvs_nonce" "$__llenvs_last" >&0
builtin unset __llenvs_status __llenvs_plain __llenvs_keys __llenvs_pid __llenvs_name __llenvs_index
builtin export -n __llenvs_last  # `set -a` would have exported it.
