#!/usr/bin/env bash
# as-user.sh USER COMMAND...: runs the command as an ordinary user, in that user's own copy of this checkout.
# Run it as root. It creates the user if there is none, with overlay storage for Podman and root's base image.
set -euo pipefail
cd "$(dirname "$0")/.."
user=$1
shift
source scripts/common.sh

# With UV_COMPILE_BYTECODE off, Python compiles just what it imports, and not all that set-up installs.
as_user=(runuser -u "$user" -- env -u PYENV_ROOT -u XDG_RUNTIME_DIR -u PYTHONDONTWRITEBYTECODE UV_COMPILE_BYTECODE=0
    PATH=/usr/local/bin:/usr/bin:/bin)

if ! id "$user" >/dev/null 2>&1; then
    useradd --create-home "$user"
    # Debian's default for a user is vfs, which copies the whole image for every step of a build.
    printf '[storage]\ndriver = "overlay"\n' |
        runuser -u "$user" -- sh -c 'mkdir -p ~/.config/containers && cat >~/.config/containers/storage.conf'
fi
copy=$(getent passwd "$user" | cut -d : -f 6)/llenvs-ray
runuser -u "$user" -- mkdir -p "$copy"
runuser -u "$user" -- find "$copy" -mindepth 1 -maxdepth 1 ! -name .venv ! -name .tools -exec rm -rf {} +
git ls-files -z --cached --others --exclude-standard | tar -c --null -T - | runuser -u "$user" -- tar -x -C "$copy"
cd "$copy"
if podman image exists $BASE_IMAGE && ! "${as_user[@]}" podman image exists $BASE_IMAGE; then
    podman save --quiet $BASE_IMAGE | "${as_user[@]}" podman load --quiet
fi
exec "${as_user[@]}" "$@"
