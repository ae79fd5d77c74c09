#!/usr/bin/env bash
# Installs what tests/heavy needs and runs it, and runs tests/contract on a cluster's runtime. Root then has the user
# llenvs-test run what differs without root, by the argument `after-root`. A failed pass stops no other.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
unset PYTHONDONTWRITEBYTECODE
status=0

pass() {
    .venv/bin/pytest -n 3 "$@" || status=1
}

(($#)) || { scripts/setup-model.sh && scripts/setup-trainers.sh; }
scripts/setup-cluster.sh
if ((EUID == 0)); then
    need chromium
    pass tests/heavy
    pass tests/contract --runtime podman-hpc
    release=$(mktemp)  # For tests/heavy/test_earlier_releases.py, because that user's copy has no Git history.
    chmod 644 "$release"
    git archive fb301eb >"$release" || status=1
    RELEASE_ARCHIVE=$release scripts/as-user.sh llenvs-test sh -c 'make setup && scripts/test-all.sh after-root' || status=1
    rm "$release"
else
    if (($#)); then
        pass tests/heavy -m 'portable or user'
        pass tests/contract -m 'not portable'  # `make test` has run the portable ones as this user.
    else
        pass tests/heavy
    fi
    pass tests/contract --runtime apptainer-hpc
fi
exit "$status"
