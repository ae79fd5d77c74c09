#!/usr/bin/env bash
# test-all.sh [MARKERS]: the tests marked heavy, and the contract suite on a cluster's runtime, with what they need.
# Root then has the user llenvs-test run what differs without root. A failed pass stops no other.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
unset PYTHONDONTWRITEBYTECODE
status=0

pass() {
    .venv/bin/pytest -n 3 "$@" || status=1
}

(($#)) || scripts/setup-model.sh
scripts/setup-cluster.sh
if ((EUID == 0)); then
    need chromium
    pass -m heavy
    pass --runtime podman-hpc -m contract
    # `make test` has run the portable tests that are not heavy.
    rest='(heavy and (portable or user)) or (contract and not portable)'
    scripts/as-user.sh llenvs-test sh -c "make setup && scripts/test-all.sh '$rest'" || status=1
else
    pass -m "${1:-heavy}"
    pass --runtime apptainer-hpc -m contract
fi
exit "$status"
