# shellcheck shell=bash source=/dev/null
# Rebuilds __llenvs_names, the list of variables to save, for variables.sh.
__llenvs_declared[1]=${__llenvs_declared[0]}
__llenvs_names=("${__llenvs_all[@]}")
builtin compgen -v >|/dev/.llenvs/shell/names
builtin mapfile -t __llenvs_all </dev/.llenvs/shell/names
# compgen omits variables that are declared without a value, such as an empty associative array.
for __llenvs_name in "${__llenvs_names[@]}"; do
    [[ $__llenvs_name == *=* || $__llenvs_name != 'declare -'* ]] || __llenvs_all+=("${__llenvs_name##* }")
done
__llenvs_names=()
for __llenvs_name in "${__llenvs_all[@]}"; do
    case $__llenvs_name in
        BASH_ENV | BASH_XTRACEFD | BASH_COMPAT) __llenvs_names+=("$__llenvs_name") ;;
        __llenvs_* | _ | BASH | BASHOPTS | BASHPID | BASH_* | COMP_WORDBREAKS | DIRSTACK | EPOCHREALTIME) ;;
        EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS | PPID | PROMPT_COMMAND) ;;
        RANDOM | SECONDS | SHELLOPTS | SRANDOM | UID) ;;
        *) __llenvs_names+=("$__llenvs_name") ;;
    esac
done
