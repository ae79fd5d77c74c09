"""What a dump by CRIU holds beyond a process's memory, and when a container keeps its seccomp filter."""

import time
from dataclasses import replace

import pytest
from support.host import DUMPS_OTHER_USERS, IS_ROOT
from support.jobs import JobRun, scripted
from support.refused_dumps import IS_GVISOR
from support.restore_lab import do
from support.tasks import JUDGE, SEPARATE, passes_if, write_task

from llenvs_ray.core.errors import SnapshotError

HOLDER = """cat >/holder.py <<'END'
import ctypes, os, socket, sys, time
libc, number = ctypes.CDLL(None), int(sys.argv[1])
libc.shmat.restype = ctypes.c_void_p
segment = ctypes.c_int.from_address(libc.shmat(libc.shmget(number, 4096, 0o1600), None, 0))
semaphore, queue = libc.semget(number, 1, 0o1600), libc.msgget(number, 0o1600)
message = (ctypes.c_long * 2)(1, 0)
tcp_end = socket.create_connection((server := socket.create_server(("127.0.0.1", 0))).getsockname())
pairs = [(tcp_end, server.accept()[0]), socket.socketpair()]
(listener := socket.socket(socket.AF_UNIX)).bind(f"/tmp/{number}.sock")
listener.listen()
count = 0
while True:
    count += 1
    segment.value = message[1] = count
    libc.semctl(semaphore, 0, 16, count)
    libc.msgsnd(queue, message, 8, 0)
    for one, _ in pairs:
        one.send(bytes([count]))
    with listener.accept()[0] as client:
        message[1] = 0
        libc.msgrcv(queue, message, 8, 0, 0o4000)
        kept = [segment.value, libc.semctl(semaphore, 0, 12), message[1], *(other.recv(1)[0] for _, other in pairs)]
        client.sendall(" ".join(map(str, [os.getuid(), *kept, time.monotonic()])).encode())
END
cat >/ask.py <<'END'
import socket, sys, time
while (client := socket.socket(socket.AF_UNIX)).connect_ex(f"/tmp/{sys.argv[1]}.sock"):
    time.sleep(.05)
print(client.recv(99).decode(), time.monotonic())
END"""
"""Each answer has its number five times: from System V memory, a semaphore and a queue, and from two connections."""
HAS_FILTER = "grep -q '^Seccomp:.2' /proc/self/status"


async def ask(episode, holder):
    *numbers, its_clock, new_clock = (await do(episode, f"python3 /ask.py {holder}; sleep .1")).split()
    return list(map(int, numbers)), float(its_clock), float(new_clock)


@pytest.mark.portable
async def test_an_exact_copy_keeps_what_its_processes_share_and_can_be_dumped_again(lab):
    live, user = await lab.start(), 12 if DUMPS_OTHER_USERS else 0
    await do(live, f"{HOLDER}\necho a >/dev/shm/x; chown 12:34 /dev/shm/x; echo b >/dev/y")
    await do(live, f"setpriv --reuid={user} --regid={user} --clear-groups python3 /holder.py 1 &>/dev/null &")
    _, before, _ = await ask(live, 1)
    saved = await lab.save(live, "auto")
    time.sleep(1)  # The copy's clock must not count this second.
    copy, way = await lab.restore(saved)
    assert (way.method, way.faithful) == ("snapshot_exact", True), way
    kept, its_clock, new_clock = await ask(copy, 1)
    assert kept == [user, *[2] * 5] and before < its_clock <= new_clock < time.monotonic() - 1

    await do(copy, "python3 /holder.py 2 &>/dev/null &")
    await ask(copy, 2)
    second = await lab.copy(copy, "snapshot_exact")
    for each in (second, copy):
        (kept, later, _), (added, _, _) = await ask(each, 1), await ask(each, 2)
        assert (kept, added) == ([user, *[3] * 5], [0, *[2] * 5]) and new_clock < later < time.monotonic() - 1
        assert await do(each, "cat /dev/shm/x /dev/y; stat -c %u:%g /dev/shm/x") == "a\nb\n12:34"
    assert (await ask(live, 1))[0] == [user, *[2] * 5]


@pytest.mark.portable
def test_a_job_that_requires_the_filter_keeps_it_and_without_root_moves_to_gvisor_for_a_dump(tmp_path):
    branch = {"rollouts_per_state": 1, "states": [1], "policy": scripted()}
    task = write_task(tmp_path / "t", passes_if(f"pgrep sleep && {HAS_FILTER if IS_ROOT else IS_GVISOR}"))
    job = JobRun(tmp_path, task, scripted("sleep 999 & sleep .1"), {"seccomp": "required"}, branch=branch)
    text = job.run()
    assert ("Moved to gVisor: t" in text and "`seccomp` is `required`" in text) != IS_ROOT
    assert [(row["restore_method"], row["reward"]) for row in job.table("rollouts", kind="branch")] == [
        ("snapshot_exact", 1)
    ]


@pytest.mark.user
@pytest.mark.parametrize(
    "setting", ["branch.restore=snapshot_fs", "branch.restore=replay", "environment.params.seccomp=required"]
)
def test_a_job_that_takes_no_dump_keeps_the_filter_in_every_container(tmp_path, setting):
    task = write_task(tmp_path / "t", passes_if(HAS_FILTER))
    job = JobRun(tmp_path, task, scripted(HAS_FILTER), branch={"rollouts_per_state": 1, "states": [0]})
    assert "gVisor" not in job.run(setting)
    assert [row["reward"] for row in job.table("rollouts")] == [1, 1]
    assert [step["exit_code"] for step in job.table("steps", step=0)] == [0, 0]


@pytest.mark.user
def test_a_verifier_container_has_the_filter_that_its_tasks_container_lacks(play, tmp_path):
    run = play(write_task(tmp_path / "t", passes_if(f"[ -e /is-judge ] && {HAS_FILTER}"), toml=SEPARATE, files=JUDGE))
    run(HAS_FILTER)
    assert (run.exit_code, run.step("SUBMIT").rewards.total) == (1, 1)


@pytest.mark.user
async def test_a_dump_without_a_filter_is_not_restored_where_a_filter_is_due(lab):
    live = await lab.start()
    await do(live, "sleep 999 & sleep .1")
    saved = await lab.save(live, "auto")
    lab.prepared = replace(lab.prepared, params=lab.prepared.params.model_copy(update={"seccomp": "required"}))
    copy, way = await lab.restore(saved)
    assert (way.method, way.faithful) == ("replay", None) and "seccomp" in way.reason
    await do(copy, "grep -q '^Seccomp:.2' /proc/$(pgrep sleep)/status")
    origin = (lab.store.get(saved[0].snapshot_id).capture, lab.store.blobs)
    with pytest.raises(SnapshotError, match="have no seccomp filter"):
        await lab.runtime.start(lab.prepared.container_spec(entrypoint=False), origin)
