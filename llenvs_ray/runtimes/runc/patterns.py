"""Keeping what Podman made for one container, and making the bundle of another from it. This runs in the keeper."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.programs import output_of

SPEC, CRIU_SETTINGS = "config.json", "criu.conf"
_PATTERN = "{llenvs-ray.name}"
_COPY = ("cp", "-a", "--no-preserve=xattr,context")


def keep(pattern: Path, spec_file: Path, podman_id: str, upper: Path) -> None:
    """Of a container that Podman has set up and not started. `upper` has what that added to its root."""
    spec, draft = json.loads(spec_file.read_bytes()), pattern.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    (draft / "binds").mkdir(parents=True)
    for number, mount in enumerate(spec["mounts"]):
        if podman_id not in (source := mount.get("source", "")):
            continue
        if mount["destination"] == "/dev/shm":  # CRIU dumps a tmpfs only if it is the container's own.
            options = ["nosuid", "noexec", "nodev", "mode=1777", f"size={shutil.disk_usage(source).total}"]
            mount |= {"type": "tmpfs", "source": "shm", "options": options}
        else:
            mount["source"] = f"binds/{number}"  # Within the bundle.
            output_of([*_COPY, source, str(draft / mount["source"])], SHORT_SECONDS)
    spec["linux"]["cgroupsPath"] = spec["linux"].get("cgroupsPath", "").replace(podman_id, _PATTERN)
    (draft / SPEC).write_text(json.dumps(spec))
    output_of([*_COPY, str(upper), str(draft / "added")], SHORT_SECONDS)
    draft.rename(pattern)


def add_files(pattern: Path, root: Path) -> None:
    """Such as the working directory. A snapshot has them already, unless a command removed them."""
    output_of([*_COPY, f"{pattern}/added/.", str(root)], SHORT_SECONDS)


def make_bundle(pattern: Path, home: Path, command: list[str], network: Path | None, is_fresh: bool) -> dict[str, Any]:
    """Returns its spec. `network` is a namespace to take in place of Podman's."""
    spec: dict[str, Any] = json.loads((pattern / SPEC).read_bytes())
    shutil.copytree(pattern / "binds", home / "binds", symlinks=True)
    spec["root"]["path"], spec["process"]["args"] = os.path.realpath(home / "root"), command
    spec["linux"]["cgroupsPath"] = spec["linux"]["cgroupsPath"].replace(_PATTERN, home.name)
    for namespace in spec["linux"]["namespaces"]:
        if namespace["type"] == "network" and network:
            namespace["path"] = str(network)
    if not is_fresh:  # runc would make the working directory again, where a command had removed it.
        spec["process"]["cwd"] = "/"
    spec.setdefault("annotations", {})["org.criu.config"] = str(home / CRIU_SETTINGS)
    (home / SPEC).write_text(json.dumps(spec))
    return spec
