#!/usr/bin/env bash
# Installs `transformers serve` and TRL into .tools/model, apart from the engine's own packages.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! cmp -s scripts/model-requirements.txt .tools/model/requirements.txt; then
    echo 'setup: installing the model server and the trainers into .tools/model'
    python3 -m venv --clear .tools/model
    .tools/model/bin/pip install -qq -r scripts/model-requirements.txt
    # TRL 1.20 has no PRMTrainer. This older version, which has, runs on the same packages from a folder of its own.
    .tools/model/bin/pip install -qq --no-deps --target .tools/model/trl-with-prm trl==1.10.0
    cp scripts/model-requirements.txt .tools/model/requirements.txt
fi
