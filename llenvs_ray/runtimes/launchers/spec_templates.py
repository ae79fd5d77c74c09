"""Keeping what Podman made for one container, and making the bundle of another from it. This runs in the keeper."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.programs import output_of
from llenvs_ray.runtimes.rootfs.root import CONTAINERS

SPEC, CRIU_SETTINGS = "config.json", "criu.conf"
_NAME_PLACEHOLDER = "{llenvs-ray.name}"
_COPY = ("cp", "-a", "--no-preserve=xattr,context")


def save(_: NodeDaemon, name: str, template: Path, spec_file: Path, podman_id: str) -> None:
    """Of a container that Podman has set up and not started. `upper` has what that added to its root."""
    spec, draft = json.loads(spec_file.read_bytes()), template.with_suffix(".draft")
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
    spec["linux"]["cgroupsPath"] = spec["linux"].get("cgroupsPath", "").replace(podman_id, _NAME_PLACEHOLDER)
    (draft / SPEC).write_text(json.dumps(spec))
    output_of([*_COPY, str(CONTAINERS / name / "upper"), str(draft / "added")], SHORT_SECONDS)
    draft.rename(template)


def add_files(template: Path, root: Path) -> None:
    """Such as the working directory. A snapshot has them already, unless a command removed them."""
    output_of([*_COPY, f"{template}/added/.", str(root)], SHORT_SECONDS)


def make_bundle(
    template: Path, bundle: Path, command: Sequence[str], network: Path | None, *, is_copy: bool
) -> dict[str, Any]:
    """Returns its spec. `network` is a namespace to take in place of Podman's."""
    spec: dict[str, Any] = json.loads((template / SPEC).read_bytes())
    shutil.copytree(template / "binds", bundle / "binds", symlinks=True)
    spec["root"]["path"], spec["process"]["args"] = os.path.realpath(bundle / "root"), command
    spec["linux"]["cgroupsPath"] = spec["linux"]["cgroupsPath"].replace(_NAME_PLACEHOLDER, bundle.name)
    for namespace in spec["linux"]["namespaces"]:
        if namespace["type"] == "network" and network:
            namespace["path"] = str(network)
    if is_copy:  # runc would make the working directory again, where a command had removed it.
        spec["process"]["cwd"] = "/"
    spec.setdefault("annotations", {})["org.criu.config"] = str(bundle / CRIU_SETTINGS)
    (bundle / SPEC).write_text(json.dumps(spec))
    return spec
