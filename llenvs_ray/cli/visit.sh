# shellcheck shell=bash disable=SC2154,SC2016  # users.sh is sent ahead of this file.
# Becomes an interactive shell of user $1, in directory $2, with $3 as its home if that is set.
# It takes over the state of the policy's own shell, where there is one.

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
