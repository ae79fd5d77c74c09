# shellcheck shell=bash source=/dev/null
# Notes the step's status, $1, and in $2 whether it was of plain commands. The hook is exported, so that a step which
# starts another bash ends at that one's prompt.
__llenvs_status=$1 __llenvs_plain=${2-}
builtin unset PROMPT_COMMAND
builtin export PROMPT_COMMAND='{ . /dev/.llenvs/prompt.sh $? "$@"; } 2>/dev/null'
