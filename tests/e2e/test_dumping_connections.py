"""A local TCP connection works in an exact copy, whatever it was in the middle of. Otherwise the dump is refused."""

import pytest
from support.restore_lab import do

pytestmark = pytest.mark.portable

PROGRAM = """cat >/ends.py <<'END'
import os, socket, time
def wait_for(path):
    while not os.path.exists(path):
        time.sleep(.02)
def drain(end):
    return b"".join(iter(lambda: end.recv(2**20), b""))
server = socket.create_server(("{host}", 7000), family=socket.AF_INET6 if ":" in "{host}" else socket.AF_INET)
near = socket.create_connection(("{host}", 7000))
far, data = server.accept()[0], os.urandom(9 * 2**20)
{before}
open("/up", "w")
wait_for("/go")
{after}
open("/passed", "w")
END
python3 /ends.py &>/log & until [ -e /up ]; do sleep .02; done"""
FINISH = "touch /go; timeout 20 tail --pid=$(pgrep python3 || echo 9999) -s .05 -f /dev/null; cat /log; rm /passed"
FILL = "near.setblocking(False); sent = near.send(data)"
CASES = {
    "half_closed": (
        "near.send(b'ask'); near.shutdown(socket.SHUT_WR); time.sleep(.1)",
        "assert drain(far) == b'ask'; far.send(b'answer'); far.close(); assert drain(near) == b'answer'",
    ),
    "half_closed_by_the_server": (
        "far.send(b'ask'); far.shutdown(socket.SHUT_WR); time.sleep(.1)",
        "assert drain(near) == b'ask'; near.send(b'answer'); near.close(); assert drain(far) == b'answer'",
    ),
    "closed_by_the_sender": ("near.send(b'last'); near.close()", "assert drain(far) == b'last'"),
    "unsent_data": (FILL, "near.close(); assert drain(far) == data[:sent]"),
}


@pytest.mark.parametrize(("case", "host"), [*((case, "127.0.0.1") for case in CASES), ("half_closed", "::1")])
async def test_a_connection_goes_on_in_a_copy_and_in_the_original(lab, case, host):
    before, after = CASES[case]
    await do(live := await lab.start(), PROGRAM.format(host=host, before=before, after=after))
    copy = await lab.copy(live, "snapshot_exact")
    for each in (await lab.copy(copy, "snapshot_exact"), copy, live):
        await do(each, FINISH)


async def test_a_stream_that_is_flowing_loses_no_byte(lab):
    before = """import threading
def send():
    while not os.path.exists("/go"):
        near.sendall(data[:99_999])
    near.close()
def receive():
    with far.makefile("rb") as stream:
        matches.update(block == data[:99_999] for block in iter(lambda: stream.read(99_999), b""))
matches, threads = set(), [threading.Thread(target=each) for each in (send, receive)]
[each.start() for each in threads]"""
    after = "[each.join() for each in threads]; assert matches == {True}"
    await do(live := await lab.start(), PROGRAM.format(host="127.0.0.1", before=before, after=after))
    for _ in range(3):
        await do(await lab.copy(live, "snapshot_exact"), FINISH)
    await do(live, FINISH)


async def test_data_that_a_closed_socket_still_has_to_send_is_not_lost(lab):
    await do(live := await lab.start(), PROGRAM.format(host="127.0.0.1", before=f"{FILL}; near.close()", after=""))
    restore = (await lab.save(live, "auto"))[0].restore
    assert not restore.faithful and "still under way" in restore.dump_refusal


async def test_a_dump_that_is_refused_only_for_a_moment_is_taken_again(lab):
    """The server accepts a waiting connection once it has been stopped and let go, which a dump does."""
    before = """import select, ctypes
late, poller = socket.create_connection(("127.0.0.1", 7000)), select.epoll()
open("/up", "w")
assert ctypes.CDLL(None).epoll_wait(poller.fileno(), bytes(99), 1, -1) == -1
accepted = server.accept()[0]"""
    after = "late.send(b'x'); assert accepted.recv(1) == b'x'"
    await do(live := await lab.start(), PROGRAM.format(host="127.0.0.1", before=before, after=after))
    await do(await lab.copy(live, "snapshot_exact"), FINISH)
