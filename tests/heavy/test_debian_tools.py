"""The tools from Debian's real archive dump and restore containers, for a user who has nothing from a checkout."""

import os
import platform
import re
import subprocess

import pytest
from support.jobs import cli

from llenvs_ray.tools import deb
from llenvs_ray.tools.catalog import ARCHITECTURES, TOOLS
from llenvs_ray.tools.mirror import DEFAULT_MIRROR, Mirror


@pytest.mark.portable
def test_setup_installs_tools_that_doctor_proves(tmp_path):
    env = {"LLENVS_RAY_TOOLS": str(tmp_path / "it's $HOME; a #folder")}
    cli("setup", env=env)
    report = dict(line.split(maxsplit=1) for line in cli("doctor", env=env).stdout.splitlines())
    assert report["snapshot_exact"] == "ok" and report["gvisor"].startswith("ok")

    criu = f"{env['LLENVS_RAY_TOOLS']}/{platform.machine()}/bin/criu"
    log = subprocess.run([criu, "--version"], env={"LD_DEBUG": "libs"}, capture_output=True, text=True).stderr
    loaded = re.findall(r"calling init: (.*)", log)
    first = next(number for number, path in enumerate(loaded) if path.startswith(str(tmp_path)))  # Before it is sh.
    assert len(loaded[first:]) > 5 and all(path.startswith(str(tmp_path)) for path in loaded[first:])


def test_the_other_architecture_has_every_tool_and_its_loader(tmp_path):
    mirror = Mirror(os.environ.get("LLENVS_RAY_MIRROR") or DEFAULT_MIRROR)
    (other,) = set(ARCHITECTURES.values()) - {ARCHITECTURES[platform.machine()]}
    for tool in TOOLS.values():
        (folder := tmp_path / tool.name).mkdir()
        for package in mirror.index(tool.suite, other).with_dependencies(tool.name):
            deb.unpack(mirror.download(package), tool.path, folder)
        programs = [folder / tool.name, *folder.glob("ld-linux-*")]
        assert len(programs) == 1 + (not tool.is_static)
        assert all(program.read_bytes().startswith(b"\x7fELF") for program in programs)
    assert b"ld-linux" not in (tmp_path / "runsc/runsc").read_bytes()[:4096]
