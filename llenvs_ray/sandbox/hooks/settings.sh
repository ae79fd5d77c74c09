# shellcheck shell=bash source=/dev/null disable=SC2154
# Puts a script in __llenvs_settings that gives a new shell this one's terminal settings, disabled builtins,
# completions and history. Only here, before readline takes the terminal, do its real settings show.
{
    builtin printf '(/bin/stty %q' "$(/bin/stty -g)"
    [[ "${LINES-50} ${COLUMNS-200}" == '50 200' ]] || {
        __llenvs_name=$(/bin/stty size)
        builtin printf ' rows %q cols %q' "${__llenvs_name% *}" "${__llenvs_name#* }"
    }
    builtin printf ')\n'
    builtin complete -p
    builtin history -w /dev/.llenvs/shell/lines
    builtin mapfile -t __llenvs_lines </dev/.llenvs/shell/lines
    builtin printf 'history -c\n'
    ((${#__llenvs_lines[@]} == 0)) || builtin printf 'history -s -- %q\n' "${__llenvs_lines[@]}"
    builtin enable -n
} >|/dev/.llenvs/shell/settings
IFS= builtin read -r -d '' __llenvs_settings </dev/.llenvs/shell/settings
builtin export -n __llenvs_settings
builtin unset __llenvs_lines
