# shellcheck shell=bash source=/dev/null
# Records the step's status ($1) and whether it ran only plain commands ($2). PROMPT_COMMAND is exported, so that a
# step which starts a nested bash ends at the nested shell's prompt.
__llenvs_status=$1 __llenvs_plain=${2-}
builtin unset PROMPT_COMMAND
builtin export PROMPT_COMMAND='{ . /dev/.llenvs/prompt.sh $? "$@"; } 2>/dev/null'
