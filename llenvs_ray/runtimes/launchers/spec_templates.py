"""OCI spec templates, from which containers start without Podman. This module runs in the node daemon.

For each image and set of settings, Podman sets up one container and runs nothing in it. That container's OCI spec and
bind-mounted files are the template. Every container that starts from it gets the same namespaces, capabilities, seccomp
filter and limits, with a root filesystem, a cgroup and a network of its own.
"""

import json
import re
import shutil
from pathlib import Path

from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.launchers.user_network import RESOLVER
from llenvs_ray.runtimes.programs import output_of
from llenvs_ray.runtimes.rootfs.opaque import WHITEOUT_PREFIX
from llenvs_ray.runtimes.rootfs.root import CONTAINERS

SPEC = "config.json"
_COPY = ("cp", "-a", "--no-preserve=xattr,context")
_PASTAS_RESOLVER = re.compile(r"169\.254\.[01]\.1\b")
"""The address that Podman gives pasta's DNS forwarder. The native launcher gives it that of slirp4netns."""


def save(_: NodeDaemon, name: str, template: Path, spec_file: Path, podman_id: str) -> None:
    """Make a template of the container `name`, which Podman has set up and not started. This is a daemon request."""
    spec, draft = json.loads(spec_file.read_bytes()), template.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    (draft / "binds").mkdir(parents=True)
    for number, mount in enumerate(spec["mounts"]):
        if podman_id not in (source := mount.get("source", "")):
            continue
        if mount["destination"] == "/dev/shm":  # Podman's is a mount on the node, which all would share.
            options = ["nosuid", "noexec", "nodev", "mode=1777", f"size={shutil.disk_usage(source).total}"]
            mount |= {"type": "tmpfs", "source": "shm", "options": options}
        else:
            mount["source"] = f"binds/{number}"  # The path is relative to the template.
            output_of([*_COPY, source, str(draft / mount["source"])], SHORT_SECONDS)
        if mount["destination"] == "/etc/resolv.conf":
            (file := draft / mount["source"]).write_text(_PASTAS_RESOLVER.sub(RESOLVER, file.read_text()))
    (draft / SPEC).write_text(json.dumps(spec))
    output_of([*_COPY, str(CONTAINERS / name / "upper"), str(draft / "added")], SHORT_SECONDS)
    for mark in list((draft / "added").rglob(f"{WHITEOUT_PREFIX}*")):
        mark.unlink()
    draft.rename(template)


def add_files(template: Path, root: Path) -> None:
    """Copy in what Podman added to the root, such as the working directory. A snapshot needs none of it."""
    if (template / "added").exists():
        output_of([*_COPY, f"{template}/added/.", str(root)], SHORT_SECONDS)
