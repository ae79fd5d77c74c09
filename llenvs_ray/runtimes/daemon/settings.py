"""The settings of a node daemon. They stay in the session's folder, so that a later run can clean up after a crash."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from llenvs_ray.runtimes.linux.one_user import MARKS
from llenvs_ray.runtimes.podman.command import PodmanCommand
from llenvs_ray.runtimes.sessions import SOCKETS

type ImageFormat = Literal["archive", "squash", "sif"]
"""The file format of an image in the image store. An `archive` is loaded into Podman's own store before it is used."""

_STORED_KEYS = {"image_store": "shelf", "image_format": "packing"}
"""The keys in settings.json that differ from their fields. One release must read the file that another left behind."""


@dataclass(frozen=True)
class DaemonSettings:
    podman: PodmanCommand | None
    """How to call Podman, or None in a session without it. Such a daemon makes a user namespace of its own."""
    image_store: str = ""
    image_format: ImageFormat = "archive"
    rootfs_mode: str = "overlay"
    cache_bytes: int = 0
    rootless: bool = False
    """Whether the engine runs as an ordinary user. The daemon cannot tell, since it is root in its namespace."""
    one_user: bool = False
    """Whether that user has no subordinate ids, so that containers have no user but root (see `linux/one_user.py`)."""

    def write(self, session: str) -> None:
        content = {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        if content.pop("one_user"):
            (SOCKETS / session / MARKS).mkdir(exist_ok=True)
        (SOCKETS / session / "settings.json").write_text(json.dumps(content))

    @classmethod
    def read(cls, session: str) -> Self:
        content = json.loads((SOCKETS / session / "settings.json").read_bytes())
        for name, key in _STORED_KEYS.items():
            content[name] = content.pop(key)
        content["one_user"] = (SOCKETS / session / MARKS).exists()
        return cls(**content | {"podman": content["podman"] and PodmanCommand(**content["podman"])})

    def image_file(self, image_id: str) -> Path:
        return Path(self.image_store, f"{image_id}.{self.image_format}")
