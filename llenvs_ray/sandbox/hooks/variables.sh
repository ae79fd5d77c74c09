# shellcheck shell=bash source=/dev/null disable=SC2154
# Lists those that belong to the policy and not to bash. Most steps leave the list as it was.
builtin declare -p >|/dev/.llenvs/shell/names
builtin mapfile -t __llenvs_all </dev/.llenvs/shell/names
builtin printf -v '__llenvs_declared[0]' '%s ' "${__llenvs_all[@]/=*/=}"
builtin test "${__llenvs_declared[0]}" = "${__llenvs_declared[1]-}" || . /dev/.llenvs/names.sh
builtin unset __llenvs_all
