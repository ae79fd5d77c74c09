"""Episodes that are saved and restored by hand, without Ray."""

from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.states import NO_CHECKPOINT, state_after
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.prepared_task import prepare_task
from llenvs_ray.tasks.task import load_task
from support.tasks import write_task

SERVER = """cat >/server.py <<'END'
import random, socket
number, listener = random.getrandbits(64), socket.create_server(("127.0.0.1", 7000))
while True:
    print("waiting", flush=True)
    with listener.accept()[0] as client:
        client.sendall(b"%d" % number)
END
python3 /server.py &
until (cat </dev/tcp/127.0.0.1/7000) &>/dev/null; do sleep .05; done"""


class Lab:
    def __init__(self, runtime, folder, kind="podman"):
        self.runtime, self.folder, self.kind = runtime, folder, kind
        (folder / "store").mkdir()
        self.store = SnapshotStore(folder / "store")

    async def start(self, mode="independent_exec", **task_settings):
        task = load_task(write_task(self.folder / "task", **task_settings))
        params = EnvParams(environment_type=self.kind, text_exec_mode=mode, max_steps=1000, exec_timeout=30)
        self.prepared = await prepare_task(self.runtime, task, params)
        return await Episode.start(self.prepared)

    async def save(self, episode, choice):
        return await episode.checkpoint(self.store, choice), tuple(episode.turns)

    async def restore(self, saved, earlier=(), replay_cache_bytes=0):
        """`earlier` has the checkpoints of the states before, from step 0."""
        checkpoint, turns = saved
        state, task = None, self.prepared.task.key
        for each, turn in zip([*(earlier or [NO_CHECKPOINT] * len(turns)), checkpoint], [None, *turns], strict=True):
            state = state_after(state, turn, each, task, "lab")
        episode = await Episode.restore(self.prepared, state, self.store, replay_cache_bytes)
        return episode, episode.restored

    async def copy(self, episode, method):
        copy, way = await self.restore(await self.save(episode, method))
        assert (way.method, way.faithful) == (method, True), way
        return copy

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.store.blobs.folder.glob("[!.]*"))


async def do(episode, command):
    turn = await episode.step(Decision(command))
    assert turn.exit_code == 0, turn
    return turn.observation


async def ask(episode):
    await do(episode, "cat </dev/tcp/127.0.0.1/7000 >/answer; sleep .1")
    return int(await do(episode, "cat /answer"))


async def check_open_connection(lab):
    live = await lab.start("tmux_session")
    echo = "import socket; c = socket.create_server(('127.0.0.1', 7)).accept()[0]\nwhile 1: c.send(c.recv(99).upper())"
    await do(live, f'python3 -c "{echo}" &\nuntil exec 5<>/dev/tcp/127.0.0.1/7; do sleep .05; done; echo a >&5')
    copies = [await lab.copy(live, "snapshot_exact") for _ in range(2)]
    for each in (*copies, live):
        assert await do(each, "read -u 5 a; echo b >&5; read -u 5 b; echo $a $b") == "A B"


async def check_file_details(lab, method):
    live = await lab.start()
    for command in [
        "mkdir /w; cd /w; echo x >one; ln one two; ln -s b a; ln -s a b; truncate -s 2G hole; echo end >>hole",
        "cd /w; mkdir -m 1770 d; ln one d/three; touch own; chown 12:34 own; chmod 4711 own",
        "cd /w; touch -hd '2001-02-03 04:05:06.789' one a d .",
    ]:
        await do(live, command)
        await lab.save(live, method)
    copy = await lab.copy(await lab.copy(live, method), method)
    show = r"find /w ! -type d -printf '%p %y %m %U:%G %s %n %l %T@\n' -o -printf '%p %m %T@\n' | sort"
    assert await do(copy, show) == await do(live, show)
    assert await do(copy, "echo y >>/w/two; xargs </w/d/three; tail -c 4 /w/hole") == "x y\nend"
    assert lab.stored_bytes() < 100 * 2**20
