"""Snapshots keep a shell's rare settings, BusyBox works, and no process can pass for one of the engine's."""

import pytest
from support.host import IS_ROOT
from support.restore_lab import do
from support.tasks import APT

from llenvs_ray.core.errors import TaskError
from llenvs_ray.restore.probe import probe

BUSYBOX = f"""{APT}
RUN apt-get update && apt-get install -y --no-install-recommends busybox && useradd -m ann
RUN for name in cat head tail tee setpriv; do ln -s /bin/busybox /usr/local/bin/$name; done
RUN mv /usr/bin/setpriv /opt/setpriv"""
BOTH_SETPRIVS = "env = {PATH = '/usr/local/bin:/usr/bin:/opt'}"


async def test_the_terminals_and_the_shells_settings_are_in_a_files_only_copy(lab):
    live = await lab.start("tmux_session")
    await do(
        live, "printf '#!/bin/sh\\necho old' >/usr/bin/tool; echo 'stty -echo -icrnl' >/quiet; chmod +x /usr/bin/tool"
    )
    before = (await lab.save(live, "snapshot_fs"))[0].fingerprint.shell
    for command in [
        "tool; sed s/old/new/ /usr/bin/tool >/usr/local/bin/tool; chmod +x /usr/local/bin/tool",
        "sh /quiet; stty intr ^G; enable -n kill; complete -W 'a b' tool; history -s 'one line'",
    ]:
        await do(live, command)
    assert (await lab.save(live, "snapshot_fs"))[0].fingerprint.shell == before, "stored digests would not match"
    await do(live, "stty cols 91")
    await do(live, "echo plain")
    copy = await lab.copy(await lab.copy(live, "snapshot_fs"), "snapshot_fs")
    show = "tool; hash -l | sort; stty -a; type -t kill; complete; history"
    shown = await do(copy, show)
    assert shown.split("\n") == (await do(live, show)).split("\n")
    assert all(part in shown for part in ("old\n", " -echo ", "columns 91", "\nfile\n", "one line"))
    await do(live, r"""bind '"\C-t": "text"'""")
    assert (await probe(live.sandbox)).beyond_files == "the shell has its own key bindings"


async def test_busybox_serves_a_session_and_its_setpriv_is_passed_over_or_refused(lab):
    live = await lab.start("tmux_session", dockerfile=BUSYBOX, toml="[agent]\nuser = 'ann'", environment=BOTH_SETPRIVS)
    assert [await do(live, "id -un") for _ in range(5)] == ["ann"] * 5
    assert (await probe(live.sandbox)).findings == ()
    for section in ("agent", "verifier"):
        with pytest.raises(TaskError, match="util-linux's setpriv"):
            await lab.start(dockerfile=BUSYBOX, toml=f"[{section}]\nuser = 'ann'")


async def test_a_process_that_looks_like_one_of_the_engines_is_found(lab, mode):
    live = await lab.start(mode)
    await do(
        live, "mkfifo /fifo; mkdir /b; for n in llenvs-ray 'tmux: server' cat tee; do cp /bin/bash \"/b/$n\"; done"
    )
    wait = "-c 'echo $$ >/pid; read <>/fifo'"
    for lookalike in [
        f"/b/llenvs-ray {wait}",
        f"'/b/tmux: server' {wait} -S /dev/.llenvs/shell/socket x",
        f"bash {wait} llenvs-ray-idle",
        "sh -c 'echo $$ >/pid; exec cat - /dev/.llenvs' <>/fifo >/out",
        "sh -c 'echo $$ >/pid; cd /dev/.llenvs; exec cat' <>/fifo >/out",
    ]:
        await do(live, f"rm -f /pid; ({lookalike} &); until [ -s /pid ]; do sleep .02; done")
        assert not (await probe(live.sandbox)).idle, lookalike
        await do(live, "kill -9 $(</pid); while [ -e /proc/$(</pid) ]; do sleep .02; done")
    assert (await probe(live.sandbox)).findings == ()


@pytest.mark.portable
async def test_no_snapshot_is_called_faithful_that_loses_a_device_a_queue_or_a_limit(lab):
    live = await lab.start()
    queue = "import ctypes; c = ctypes.CDLL(None); assert not c.mq_send(c.mq_open(b'/q', 66, 0o600, None), b'a', 1, 0)"
    device = "/dev/zero" if IS_ROOT else "/dev/ptmx"  # Without root, /dev/zero is a mount, which cannot be removed.
    await do(live, f"rm {device}; echo text >{device}")
    assert await do(await lab.copy(live, "snapshot_exact"), f"head -c 4 {device}") == "text"
    assert device in (await probe(live.sandbox)).beyond_files
    for command in (f'python3 -c "{queue}"', "rm /dev/mqueue/q; prlimit --pid $PPID --fsize=9999"):
        await do(live, command)
        assert not (await lab.save(live, "auto"))[0].restore.faithful, command
