# shellcheck shell=bash source=/dev/null
# Marks the start of a step's output with the id of the shell that runs it, and gives it the last step's status.
IFS= builtin read -r __llenvs_nonce </dev/.llenvs/nonce
# gVisor has no /dev/tty.
builtin printf '\033]777;%s;begin%s\007' "$__llenvs_nonce" $$ >|/dev/tty ||
    builtin printf '\033]777;%s;begin%s\007' "$__llenvs_nonce" $$ >&0
builtin unset __llenvs_nonce
builtin return "${__llenvs_last-0}"
