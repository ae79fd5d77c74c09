# shellcheck shell=bash disable=SC2154,SC2016  # users.sh is sent ahead of this file.
# Starts an interactive shell as user $1 in directory $2, with $3 as HOME if that is set.
# If the policy had a persistent shell, the new shell inherits its state.

find_user "$1" || exit
cd -- "$2" || cd /
export HOME=${3:-$home}
[[ -s /dev/.llenvs/shell/state ]] || exec "${become[@]}" bash -i
{
    echo '__llenvs_term=$TERM'
    cat /dev/.llenvs/shell/state
    echo 'TERM=$__llenvs_term; set +e -o history'
} >/dev/.llenvs/visit
exec "${become[@]}" bash --rcfile /dev/.llenvs/visit -i
