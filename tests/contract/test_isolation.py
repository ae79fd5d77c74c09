"""A container that can be dumped reaches nothing of its user's, of a sibling's or of CRIU's.

Without root such a container has no seccomp filter, so its namespaces and capabilities alone must hold.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from support import decoys
from support.host import IS_ROOT
from support.restore_lab import Lab, do

from llenvs_ray.core.params import EnvParams
from llenvs_ray.runtimes.registry import open_runtime

pytestmark = pytest.mark.portable
EVERYTHING = ["file", "socket", "abstract", "loopback", "process", "session_key", "user_key"]


@pytest.fixture(autouse=True)
def only_with_criu(pytestconfig):
    if pytestconfig.getoption("runtime") == "gvisor":
        pytest.skip("gVisor has a kernel of its own, and needs no CRIU")


@pytest.fixture
def users_decoys():
    """A runtime that opens after this fixture inherits the session keyring that holds a decoy."""
    decoys.join_new_session_keyring()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        command = [sys.executable, "-P", decoys.__file__, "make", f"decoy-{os.urandom(6).hex()}", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as owner:
            yield owner.stdout.readline()
            owner.terminate()


async def test_a_container_reaches_nothing_of_its_users_or_of_a_siblings(users_decoys, tmp_path, pytestconfig):
    async def reached(episode, places):
        return json.loads(await do(episode, f"python3 /decoys.py find {shlex.quote(places)}"))

    # As under Podman itself, root's containers have no user namespace, and so they share root's user keyring.
    shared = ["user_key"] * IS_ROOT
    assert decoys.find(json.loads(users_decoys)) == EVERYTHING
    with open_runtime(EnvParams(environment_type=(kind := pytestconfig.getoption("runtime")))) as runtime:
        live = await (lab := Lab(runtime, tmp_path, kind)).start()
        await do(live, f"cat >/decoys.py <<'END'\n{Path(decoys.__file__).read_text()}END")
        sibling, *copies = [await lab.copy(live, how) for how in ("snapshot_exact", "snapshot_exact", "snapshot_fs")]
        make = f"python3 /decoys.py make decoy-{os.urandom(6).hex()} /tmp >/made"
        siblings_decoys = await do(sibling, f"{make} & until [ -s /made ]; do sleep .05; done; cat /made")
        try:
            # No container may add to its session keyring, and root's filter refuses all new keys.
            assert await reached(sibling, siblings_decoys) == EVERYTHING[:5] + ["user_key"] * (not IS_ROOT)
            for each in (live, *copies):
                assert await do(each, "grep -c '^Seccomp:.0' /proc/self/status; :") == ("0" if IS_ROOT else "1")
                assert set(await reached(each, users_decoys) + await reached(each, siblings_decoys)) <= set(shared)
        finally:
            await do(sibling, "pkill python3; while pgrep python3; do sleep .05; done")


async def test_a_dump_and_a_restore_use_no_program_library_or_setting_of_the_containers(lab):
    """Opening one of the FIFOs would stall CRIU, and each program leaves a file."""
    live = await lab.start()
    await do(live, "echo kept >/dev/shm/x; python3 -m http.server 80 &>/dev/null & until curl -s localhost; do :; done")
    await do(live, "exec 5<>/dev/tcp/127.0.0.1/80; sleep 999 &")
    root = Path(f"/proc/{live.sandbox.container.host_handle.pid}/root")
    for name in ("etc/ld.so.preload", "usr/lib/criu/plugin.so", "etc/criu/default.conf", "etc/criu/runc.conf"):
        (root / name).parent.mkdir(exist_ok=True)
        os.mkfifo(root / name)
    for name in ("tar", "gzip", "sh", "ip", "iptables", "ip6tables", "iptables-save", "iptables-restore", "nft"):
        for program in (root / "usr/bin" / name, root / "usr/sbin" / name):
            program.unlink(missing_ok=True)
            program.write_text("#!/bin/bash\necho $0 >>/used\n")
            program.chmod(0o755)

    capture = await live.sandbox.container.capture(lab.store.blobs, memory=True, idle=False)
    spec = replace(lab.prepared.container_spec(entrypoint=False), channel=())
    copy = await lab.runtime.start(spec, (capture, lab.store.blobs))
    for each in (root, Path(f"/proc/{copy.host_handle.pid}/root")):
        assert (each / "etc/ld.so.preload").is_fifo() and not (each / "used").exists()
        assert (each / "dev/shm/x").read_text() == "kept\n"
        assert "sleep\n" in [name.read_text() for name in each.glob("proc/[0-9]*/comm")]


# The kernel allows `readlink` on these links by the same rule as `open`, and it leaves the dump no open file in /proc.
WATCHER = """cat >/watcher.py <<'END'
import os
seen = set()
def note(what):
    if what not in seen:
        seen.add(what)
        with open("/seen", "a") as file:
            print(what, file=file)
note("started")
while True:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        for link in ("root", "cwd", "exe", *(f"fd/{number}" for number in range(8))):
            try:
                target = os.readlink(f"/proc/{pid}/{link}")
                if "criu" in target or link == "root" and not os.path.samefile(f"/proc/{pid}/root", "/"):
                    note(f"reached {link} {target}")
            except PermissionError:
                note("refused")
            except OSError:
                pass
END
python3 /watcher.py & until [ -s /seen ]; do sleep .05; done"""


async def test_a_process_that_watches_proc_sees_criu_and_none_of_its_files(lab):
    live = await lab.start()
    await do(live, WATCHER)
    for _ in range(3):
        await live.sandbox.container.capture(lab.store.blobs, memory=True, idle=False)
    assert await do(live, "pkill python3; cat /seen") == "started\nrefused"


HOLDINGS = r"""for p in 1 $(pgrep -x sleep); do
    grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp:)' /proc/$p/status
    [ /proc/$p/root -ef / -a /proc/$p/root/.. -ef / -a /proc/$p/cwd/../../.. -ef / ] || echo outside
    for kind in mnt net pid ipc uts user; do [ /proc/$p/ns/$kind -ef /proc/self/ns/$kind ] || echo outside $kind; done
    for link in /proc/$p/{cwd,exe,fd/*}; do
        target=$(readlink $link); [[ $target != /* || $target -ef $link ]] || echo outside $target
        [ $p = 1 ] || echo ${link##*/} ${target%%:*}
    done
done"""


async def test_restored_processes_have_the_containers_root_and_rights_and_nothing_of_the_nodes(lab):
    live = await lab.start()
    await do(live, "cd /usr/lib; sleep 999 3</etc 4</ 5</etc/hostname 6>/dev/shm/x 7</dev/zero &>/dev/null & sleep .1")
    copy = await lab.copy(await lab.copy(live, "snapshot_exact"), "snapshot_exact")
    assert (held := await do(copy, HOLDINGS)) == await do(live, HOLDINGS)
    assert "outside" not in held and "3 /etc\n4 /\n" in held
    rights = "grep -h ^CapBnd /proc/[0-9]*/status 2>&- | sort -u"
    assert await do(copy, rights) == await do(live, "grep ^CapBnd /proc/self/status")


async def test_a_process_that_kills_criu_costs_its_container_nothing(lab):
    killer = """import contextlib, glob, os
while True:
    for link in glob.glob('/proc/[0-9]*/exe'):
        with contextlib.suppress(OSError):
            try: os.readlink(link)
            except PermissionError: os.kill(int(link.split('/')[2]), 9); open('/killed', 'w')"""
    live = await lab.start()
    await do(live, f'python3 -c "{killer}" & sleep .2')
    for _ in range(3):
        await lab.save(live, "auto")
    await do(live, "pkill python3 && ls /killed")
