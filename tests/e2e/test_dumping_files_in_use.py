"""Processes that use files in unusual ways are either copied exactly, or their dump is refused."""

import pytest
from support.restore_lab import do

pytestmark = pytest.mark.portable


def in_background(program):
    return (
        f"python3 -c \"import mmap, os, socket, time\n{program}\nopen('/up', 'w'); time.sleep(999)\" &>/dev/null &\n"
        + ("until rm /up 2>/dev/null; do sleep .02; done")
    )


async def test_a_shell_in_a_removed_folder_of_the_image_is_copied(lab):
    live = await lab.start("tmux_session", dockerfile="WORKDIR /app")
    await do(live, "exec 7</app; rm -r /app; mkdir /app; touch /app/new")
    copy = await lab.copy(await lab.copy(live, "snapshot_exact"), "snapshot_exact")
    look = "touch here 2>/dev/null; echo $?; ls -A . /dev/fd/7/ /app | xargs; ls /"
    assert await do(copy, look) == await do(live, look)


async def test_a_copy_whose_processes_map_inherited_files_is_dumped_again(lab):
    live = await lab.start()
    await do(live, "cp /usr/bin/sleep /usr/local/bin/nap; seq 99 >/usr/local/data; nap 999 &>/dev/null &")
    await do(live, in_background("m = mmap.mmap(os.open('/usr/local/data', os.O_RDWR), 0)"))
    copy = await lab.copy(await lab.copy(live, "snapshot_exact"), "snapshot_exact")
    assert await do(copy, "pgrep -cx nap; grep -c /usr/local/data /proc/$(pgrep -x python3)/maps") == "1\n1"


@pytest.mark.user
@pytest.mark.parametrize(
    "program",
    [
        "f = os.memfd_create('both'); os.ftruncate(f, 4096); m = mmap.mmap(f, 4096)",
        "f = os.memfd_create('apart'); os.ftruncate(f, 4096)\nif os.fork(): time.sleep(999)\n"
        "m = mmap.mmap(f, 4096); os.closerange(3, 9)",
        "import ctypes; m = mmap.mmap(-1, 8192); start = ctypes.addressof(ctypes.c_char.from_buffer(m)); "
        "ctypes.CDLL(None).munmap(ctypes.c_void_p(start), 4096)",
    ],
    ids=["memfd", "memfd_in_two_processes", "middle"],
)
async def test_shared_memory_that_criu_would_misread_is_refused(lab, program):
    await do(live := await lab.start(), in_background(program))
    restore = (await lab.save(live, "auto"))[0].restore
    assert not restore.faithful and restore.dump_refusal
