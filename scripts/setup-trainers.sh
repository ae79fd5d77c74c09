#!/usr/bin/env bash
# Installs verl and SkyRL, each with the client in an environment of its own under .tools, and llama.cpp beside them.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

# environment NAME PACKAGE...: the packages after the first are those that it imports without asking for them.
environment() {
    local folder=.tools/$1 uv
    [[ $(cat "$folder/stamp" 2>/dev/null) != "$*" ]] || return 0
    uv=$(type -P uv || echo .tools/uv/bin/uv)
    say "installing $2 into $folder"
    quietly "$uv" venv --clear --python .venv/bin/python "$folder"
    quietly "$uv" pip install --python "$folder" torch==2.13.0 "${@:2}" -e client
    echo "$*" >"$folder/stamp"
}

environment verl verl==0.9.1 cachetools fastapi uvicorn
environment skyrl skyrl==0.5.0 aiohttp jaxtyping loguru omegaconf orjson pybase64 ray skyrl-gym torchdata
quietly .tools/model/bin/pip install -e client
if [[ ! -x .tools/llama/bin/llama-server ]]; then
    has micromamba || fail 'the tests with llama.cpp need micromamba'
    say 'installing llama.cpp into .tools/llama'
    quietly micromamba create -y -p "$PWD/.tools/llama" -c conda-forge 'llama.cpp=*=cpu*'
fi
