# shellcheck shell=bash
# What the set-up and test scripts share. They run from the top of the checkout.

# shellcheck disable=SC2034  # The other scripts use it.
readonly BASE_IMAGE=localhost/llenvs-ray-base
export PATH=$PATH:/usr/sbin:/sbin
mkdir -p .tools

say() { printf 'setup: %s\n' "$*"; }
fail() { say "$*" >&2; exit 1; }
has() { type -P "$1" >/dev/null; }

# Runs a command, and shows its output only if it fails.
quietly() {
    "$@" >.tools/last.log 2>&1 || { tail -n 15 .tools/last.log >&2; return 1; }
}

# Fails where this user cannot install system packages.
apt_install() {
    local as_root=()
    has apt-get || return 1
    if ((EUID != 0)); then
        has sudo && sudo -n true 2>/dev/null || return 1
        as_root=(sudo)
    fi
    say "installing system packages: $*"
    [[ ${apt_updated-} ]] || quietly "${as_root[@]}" apt-get update || say 'some package lists could not be updated'
    apt_updated=1
    quietly "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
}

need() { has "$1" || apt_install "$1"; }

# mmdebstrap runs an apt of its own, which needs this machine's proxy and date settings as well.
debootstrap() {
    apt-config dump 2>/dev/null | grep -E '^Acquire::(Check-|https?::)' >.tools/apt.conf || true
    quietly mmdebstrap --aptopt=.tools/apt.conf "$@"
}

# trixie_apt FOLDER ARGUMENT...: downloads from Debian 13 into the folder, by an apt of its own, which needs no root.
trixie_apt() {
    local work=$1 mirror keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    has apt-get || return 1
    [[ -r $keyring ]] || apt_install debian-archive-keyring || return 1
    # shellcheck disable=SC2016  # The variable is apt's.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$') || return 1
    rm -rf "$work" && mkdir -p "$work"/{lists,cache/archives}/partial
    local kind=deb
    [[ $2 == source ]] && kind=deb-src
    echo "$kind [signed-by=$keyring] $mirror trixie main" >"$work/sources.list"
    local apt=(apt-get -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::Cache=$work/cache"
        -o "Dir::State::Lists=$work/lists" -o Acquire::Languages=none)
    quietly "${apt[@]}" update && quietly env -C "$work" "${apt[@]}" "${@:2}"
}
