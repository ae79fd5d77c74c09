# shellcheck shell=bash source=/dev/null disable=SC2154
# Prints a script that gives a new shell this one's state. Options that change parsing come last.
[[ ${PWD-} -ef . ]] || builtin return  # No path leads to its directory any more.
for ((__llenvs_index = ${#DIRSTACK[@]} - 1; __llenvs_index > 0; __llenvs_index--)); do
    builtin printf 'pushd -n -- %q >/dev/null\n' "${DIRSTACK[__llenvs_index]}"
done
builtin printf 'cd -- %q\nunset OLDPWD\nshopt -s extglob\n' "${PWD-}"
builtin printf 'set --'
(($# == 1)) || builtin printf ' %q' "${@:2}"
builtin printf '\n'
builtin umask -p
. /dev/.llenvs/variables.sh
builtin declare -p -- "${__llenvs_names[@]}"
builtin declare -p BASH_CMDS  # The hashed commands. Setting PATH forgets them, so they come after it.
builtin printf '__llenvs_settings=%q\n' "${__llenvs_settings-}"
builtin declare -f
builtin shopt -p
builtin declare -p BASH_COMPAT || builtin echo unset BASH_COMPAT  # Those options set it.
builtin trap -p
builtin alias -p
builtin printf '__llenvs_status=%d\n{\n' "$__llenvs_last"
builtin set +o
builtin printf '} 2>/dev/null\n# complete\n'
