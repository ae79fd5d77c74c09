"""A save misses no change in a container that has written so many files that they are watched and not walked."""

import pytest
from support.restore_lab import do

from llenvs_ray.runtimes.rootfs.upper import WATCHED_FROM_ENTRIES

MANY = f"mkdir -p /w/many /w/gone; cd /w; touch many/{{1..{WATCHED_FROM_ENTRIES}}}; echo 0 | tee a b c d e"
HOLDER = """cat >/holder.py <<'END'
import mmap, os, time
a, b = os.open("/w/a", os.O_RDWR), os.open("/w/b", os.O_RDWR)
os.link("/w/c", "/w/gone/c")
c = os.open("/w/gone/c", os.O_RDWR)
os.unlink("/w/gone/c")
os.rmdir("/w/gone")
while True:
    while not os.path.exists("/dev/shm/do"):
        time.sleep(0.01)
    exec(open("/dev/shm/do").read())
    os.unlink("/dev/shm/do")
END
python3 /holder.py & while [ -e /w/gone ]; do sleep .01; done"""


def by_holder(code):
    return f"cd /dev/shm; echo '{code}' >next; mv next do; while [ -e do ]; do sleep .01; done"


CHANGES = [
    "echo 1 >/w/many/7",
    "chmod 600 /w/many/8",
    """python3 -c 'import os; os.setxattr("/w/many/9", "user.x", b"1")'""",
    "ln /w/d /w/many/alias; echo 1 >/w/many/alias; rm /w/many/alias",
    "mv /w/many /w/moved",
    "echo 1 >/w/moved/10",
    "echo 1 >>/usr/share/base-files/motd",
    "rm /usr/bin/yes",
    HOLDER,
    by_holder('os.write(a, b"1")'),
    by_holder('m = mmap.mmap(b, 1); m[:] = b"1"; m.close()'),
    by_holder('os.write(c, b"1")'),
    by_holder('e = mmap.mmap(os.open("/w/e", os.O_RDWR), 1); e[:] = b"1"'),
    by_holder('e[:] = b"2"'),
    by_holder('e[:] = b"3"; e.close()'),
]


@pytest.mark.portable
async def test_every_way_to_change_a_file_reaches_the_next_snapshot(lab):
    live = await lab.start()
    await do(live, MANY)
    saved = await lab.save(live, "snapshot_fs")
    for command in CHANGES:
        await do(live, "cat /w/a")
        before = await lab.save(live, "snapshot_fs")
        assert before[0].fingerprint.files == saved[0].fingerprint.files
        await do(live, command)
        saved = await lab.save(live, "snapshot_fs")
        assert saved[0].fingerprint.files != before[0].fingerprint.files, command
    copy, _ = await lab.restore(saved)
    show = "cd /w; cat a b c d e moved/{7,10} | xargs; stat -c %a moved/8"
    assert await do(copy, show) == await do(live, show) == "1 1 1 1 3 1 1\n600"


@pytest.mark.portable
async def test_a_copy_that_changed_nothing_adds_no_layer(lab):
    live = await lab.start()
    await do(live, f"{MANY}; mkdir -p /etc/new/tree; echo 1 >/etc/new/tree/file; echo 1 >/var/lib/file")
    saved = await lab.save(live, "snapshot_fs")
    copy, _ = await lab.restore(saved)
    await do(copy, "ls -lR /etc /w /var/lib >/dev/null")
    assert (await lab.save(copy, "snapshot_fs"))[0].snapshot_id == saved[0].snapshot_id
