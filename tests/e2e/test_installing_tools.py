"""`llenvs-ray setup` installs whole tools that the mirror's key vouches for, or nothing."""

import errno
import os
import platform
import subprocess
import sys
import threading

import pytest
from support.commands import command
from support.debian_mirror import INDEX, LIBRARIES, DebianMirror, Link, keyring, signed
from support.model_server import unused_port

from llenvs_ray.cli import setup
from llenvs_ray.tools import installation

RELEASE = "dists/forky/InRelease"


@pytest.fixture
def mirror(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with DebianMirror().serving() as serving:
        yield serving


@pytest.fixture
def tools(tmp_path, monkeypatch):
    folder = tmp_path / "it's $HOME; a #folder" / platform.machine()
    monkeypatch.setattr(setup, "NODE_TOOLS", folder)
    monkeypatch.setattr(setup, "which_or_apptainers", lambda program: f"/usr/bin/{program}")
    monkeypatch.setenv("LLENVS_RAY_TOOLS", str(folder.parent))
    return folder


@pytest.fixture
def arguments(mirror, tools, tmp_path):
    (tmp_path / "keyring").write_bytes(keyring())
    return ["setup", "--mirror", mirror.url, "--keyring", str(tmp_path / "keyring")]


def output_of(program, *arguments):
    return subprocess.run([program, *arguments], env={}, capture_output=True, text=True, check=True).stdout.strip()


def test_the_tools_run_from_a_moved_folder_and_a_second_run_needs_no_mirror(mirror, tools, arguments, tmp_path):
    command(*arguments)
    (libraries,) = tools.glob("criu-*/lib")
    assert set(os.listdir(libraries)) == {"criu", "ld-linux-any.so.2", "libnet.so.9", "libnet.so.9.0"}
    mirror.requests.clear()
    assert command(*arguments).count("is already installed") == 2 and mirror.requests == []
    moved = tools.rename(tmp_path / "moved 'here'")
    assert output_of(moved / "bin/criu", "swrk", "a  b") == "criu 4.2.1-1 swrk a  b"
    assert output_of(moved / "bin/runsc") == "runsc"


def test_a_damaged_tool_is_replaced_and_a_sound_one_only_by_an_upgrade(mirror, tools, arguments):
    command(*arguments, "criu")
    next(tools.glob("criu-*/lib/libnet.so.9.0")).unlink()
    assert "4.2.1-1 is installed" in command(*arguments, "criu")
    mirror.requests.clear()
    assert "is already installed" in command(*arguments, "criu", "--upgrade")
    assert not any(path.endswith(".deb") for path in mirror.requests)

    mirror.add_criu("1:4.10-1")
    assert "4.2.1-1 is already installed" in command(*arguments, "criu")
    replaced = (tools / "bin/criu").resolve()
    for folder in tools.iterdir():
        os.utime(folder, (0, 0))
    command(*arguments, "criu", "--upgrade")
    command(*arguments, "criu")
    assert output_of(tools / "bin/criu") == "criu 1:4.10-1"
    assert set(tools.glob("criu-*")) == {replaced.parent, (tools / "bin/criu").resolve().parent}  # A job may use both.


def edit(path, old, new):
    return lambda mirror: mirror.files.update({path: mirror.files[path].replace(old, new)})


def with_unsigned_checksums(mirror):
    release = mirror.files[RELEASE]
    mirror.files[RELEASE] = signed("Codename: forky") + release[release.index(b"SHA256:\n") :]


FAULTS = {
    "libnet9.deb has the wrong checksum": edit("pool/libnet9.deb", b"odd", b"ODD"),
    "Packages.xz has the wrong checksum": edit(f"dists/forky/{INDEX}", b"7zXZ", b"7zxz"),
    "no valid signature": edit(RELEASE, b"Codename", b"Label: other\nCodename"),
    "it is not signed": lambda mirror: mirror.files.update({RELEASE: b"<html>Log in</html>"}),
    "describes another suite": lambda mirror: mirror.files.update({RELEASE: mirror.files["dists/trixie/InRelease"]}),
    "has no packages for": with_unsigned_checksums,
    "has no package criu": lambda mirror: mirror.remove("criu"),
    "has no package libc6": lambda mirror: mirror.remove("libc6"),
    "libc6.deb: HTTP status 404": lambda mirror: mirror.files.pop("pool/libc6.deb"),
    "needs 4.2 or later": lambda mirror: mirror.add_criu("4.1.1-9"),
    "../../../escaped.so leads out": lambda mirror: mirror.add_criu(files={"../../../escaped.so": "x"}),
    "not a Debian package": lambda mirror: mirror.add("libc6", b"text"),
    "has a loader": lambda mirror: mirror.add("libc6", {}),
    "does not run here: old": lambda mirror: mirror.add_criu(
        files={"./usr/sbin/criu": "#!/bin/sh\necho old >&2; exit 1"}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_of_the_mirror_leaves_nothing_of_that_tool_and_spares_the_other(mirror, tools, arguments, message):
    FAULTS[message](mirror)
    assert message in command(*arguments, expect=1)
    assert not list(tools.rglob("criu*")) and output_of(tools / "bin/runsc") == "runsc"


def test_a_link_in_a_package_cannot_redirect_a_write(mirror, arguments, tmp_path):
    (victim := tmp_path / "libvictim.so").write_text("mine")
    mirror.add_criu(files={f"{LIBRARIES}/libnet.so.9.0": Link(victim)})
    assert "Cannot unpack" in command(*arguments, "criu", expect=1) and victim.read_text() == "mine"


def test_only_debian_is_trusted_by_default(mirror, tools):
    assert "no valid signature" in command("setup", "--mirror", mirror.url, expect=1)
    assert [path.name for path in tools.rglob("*")] == ["bin"]


def test_an_unreachable_mirror_is_named_and_a_busy_proxy_is_asked_again(mirror, tools, arguments, monkeypatch):
    address = f"127.0.0.1:{unused_port()}/debian"
    text = command(*arguments, "--mirror", f"http://me:secret@{address}", expect=1)
    assert text.count(f"Cannot reach http://{address}") == 1 and "secret" not in text
    monkeypatch.setenv("HTTP_PROXY", mirror.url.removesuffix("/debian"))
    mirror.on_request = lambda _: 503 if len(mirror.requests) == 1 else None
    command(*arguments, "--mirror", f"http://{address}")
    assert mirror.requests[:2] == [f"http://{address}/{RELEASE}"] * 2


def test_a_folder_that_cannot_be_written_is_named_and_the_old_tool_stays(mirror, tools, arguments, monkeypatch):
    def fail(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tools.parent.touch()
    assert "set LLENVS_RAY_TOOLS" in command(*arguments, expect=1) and mirror.requests == []
    tools.parent.unlink()
    command(*arguments, "criu")
    mirror.add_criu("4.3-1")
    monkeypatch.setattr(installation, "fsync", fail)
    assert "No space left" in command(*arguments, "criu", "--upgrade", expect=1)
    assert output_of(tools / "bin/criu") == "criu 4.2.1-1" and len(list(tools.glob("criu-*"))) == 1


@pytest.mark.parametrize("wrong", [["crio"], ["--mirror", "debian"], ["--keyring", __file__]])
def test_a_wrong_argument_is_refused(mirror, arguments, wrong):
    assert "Error: " in command(*arguments, *wrong, expect=2) and mirror.requests == []


def test_of_three_runs_at_once_one_is_killed_and_the_engine_finds_a_whole_tool(mirror, tools, arguments):
    all_downloading, proceed = threading.Barrier(4, timeout=120), threading.Event()

    def hold(path):
        if path == "pool/libc6.deb":
            all_downloading.wait()
            proceed.wait(120)

    mirror.on_request = hold
    killed, *others = [subprocess.Popen([sys.executable, "-m", "llenvs_ray", *arguments, "criu"]) for _ in range(3)]
    all_downloading.wait()
    killed.kill()
    assert killed.wait() and not os.listdir(tools / "bin")
    proceed.set()
    assert [each.wait() for each in others] == [0, 0]
    assert "is already installed" in command(*arguments, "criu")

    (system := tools.parent / "criu").touch(0o755)
    code = "from llenvs_ray.runtimes.programs import which; print(which('criu'))"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PATH": str(system.parent)})
    assert output_of(found.strip()) == "criu 4.2.1-1"
