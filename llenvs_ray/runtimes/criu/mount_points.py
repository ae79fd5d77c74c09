"""Finds a container's file on the node, when the container has volumes beside its root filesystem."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

type MountedFolders = Mapping[str, Path]
"""The node's folder for each of a container's mount points, among which is `/`."""


def locate(folders: MountedFolders, path: PurePosixPath | str) -> Path:
    point = max(filter((inside := PurePosixPath("/", path)).is_relative_to, folders), key=len, default="/")
    return folders[point] / str(inside)[len(point) :].lstrip("/")
