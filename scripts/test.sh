#!/usr/bin/env bash
# Runs every tier but tests/heavy, as far as this user can. Meanwhile root has the user llenvs-test, whom it
# creates, run those that take another path without root. A failed pass does not stop the other.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
unset PYTHONDONTWRITEBYTECODE  # The tests start hundreds of interpreters.

# Many tests wait for a timeout, so it takes more workers than cores to keep the cores busy.
readonly WORKERS=4

need git || fail 'the tests need git'
need openssl || fail 'the tests need openssl'
((EUID == 0)) || exec .venv/bin/pytest -n $WORKERS
need strace || fail 'the tests need strace'

status=0
# Bash has a background command ignore SIGINT and SIGQUIT, and so would every container that this one starts.
env --default-signal=INT,QUIT scripts/as-user.sh llenvs-test \
    sh -c 'make setup && .venv/bin/pytest -n 1 -m "portable or user"' >.tools/user-tests.log 2>&1 &
.venv/bin/pytest -n $WORKERS || status=1
echo 'Without root, as llenvs-test:'
wait $! || status=1
cat .tools/user-tests.log
exit "$status"
