#!/usr/bin/env bash
# Makes .venv, Podman, CRIU, gVisor and the base image ready. Each part is skipped when it is already in place.
# It writes to .venv, .tools, the tools folder, Podman's image store and, for missing system packages, the package
# manager; never to Podman's configuration. With the argument `python`, it only makes .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

readonly BASE_PACKAGES=(bash tmux python3 procps curl ca-certificates)
readonly UV_VERSION=0.13.15

podman() { command podman --log-level=error "$@"; }

find_python() {
    local candidate
    for candidate in python3.12 python3.13 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[23]*/bin/python \
        .tools/python/bin/python; do
        "$candidate" -c 'import sys; print(sys.executable); sys.exit(sys.version_info < (3, 12))' \
            >.tools/python-path 2>/dev/null && cat .tools/python-path && return
    done
    return 1
}

set_up_python() {
    local uv python stamp
    stamp=$(cat requirements.txt pyproject.toml <(pwd) | sha256sum)
    [[ -x .venv/bin/python && $(cat .venv/stamp 2>/dev/null) == "$stamp" ]] && return
    uv=$(type -P uv || echo .tools/uv/bin/uv)
    if [[ ! -x $uv ]]; then
        say "installing uv $UV_VERSION into .tools"
        python3 -m pip --version >/dev/null 2>&1 || apt_install python3-pip ||
            fail 'set-up needs uv, or python3 with pip. Install either and run it again.'
        quietly python3 -m pip install --upgrade --target .tools/uv "uv==$UV_VERSION"
    fi
    if [[ ! -x .venv/bin/python ]]; then
        if ! python=$(find_python); then
            say 'installing Python 3.12 into .tools'
            if has micromamba && quietly micromamba create -y -p "$PWD/.tools/python" -c conda-forge python=3.12; then
                python=.tools/python/bin/python
            else
                python=3.12  # uv downloads it.
            fi
        fi
        UV_PYTHON_INSTALL_DIR=$PWD/.tools/uv-python quietly "$uv" venv --clear --python "$python" .venv ||
            fail 'Python 3.12 or newer is needed. Put one on PATH and run set-up again.'
    fi
    say 'installing the packages of requirements.txt into .venv'
    UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE-1} quietly "$uv" pip install --python .venv -r requirements.txt -e .
    .venv/bin/python -m compileall -q llenvs_ray
    echo "$stamp" >.venv/stamp
}

set_up_podman() {
    if ! has podman; then
        apt_install podman runc netavark aardvark-dns iptables iproute2 uidmap slirp4netns ||
            fail 'Podman is missing, and this user cannot install it. Ask for the packages podman, runc and uidmap.'
    fi
    need runc || say 'runc is missing, so Podman uses its default runtime'
    quietly podman ps || fail 'Podman does not work for this user. Its message is above.'
}

set_up_image() {
    podman image exists $BASE_IMAGE && return
    local archive
    archive=$(mktemp)
    if need mmdebstrap && say "building $BASE_IMAGE with mmdebstrap" &&
        debootstrap --variant=minbase --format=tar --include="${BASE_PACKAGES[*]}" bookworm "$archive"; then
        quietly podman import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
            --change 'ENV LANG=C.UTF-8' "$archive" $BASE_IMAGE
    else
        say "building $BASE_IMAGE from Docker Hub's Debian image"
        quietly podman build --layers=false --network=host --build-arg "PACKAGES=${BASE_PACKAGES[*]}" \
            --ulimit "nofile=$(ulimit -Hn):$(ulimit -Hn)" --tag $BASE_IMAGE --file scripts/base.Dockerfile scripts
    fi
    rm -f "$archive"
}

set_up_tools() {
    .venv/bin/llenvs-ray setup || say 'without CRIU or runsc, states with running processes get no value'
}

set_up_python
[[ ${1-} != python ]] || exit 0
set_up_podman
set_up_image
set_up_tools
say 'ready: .venv/bin/llenvs-ray'
