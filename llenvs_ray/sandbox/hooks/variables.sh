# shellcheck shell=bash source=/dev/null disable=SC2154
# Sets __llenvs_names to the policy's variables, without bash's own. The list is only rebuilt when it has changed.
builtin declare -p >|/dev/.llenvs/shell/names
builtin mapfile -t __llenvs_all </dev/.llenvs/shell/names
builtin printf -v '__llenvs_declared[0]' '%s ' "${__llenvs_all[@]/=*/=}"
builtin test "${__llenvs_declared[0]}" = "${__llenvs_declared[1]-}" || . /dev/.llenvs/names.sh
builtin unset __llenvs_all
