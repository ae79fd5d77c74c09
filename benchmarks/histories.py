"""Restores random command histories with `auto`, and checks each copy against the live container.

The check is an ordinary command, like a policy's. It shares no code with the engine's probe or fingerprint, so it can
catch their mistakes.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar

from benchmarks.common import Result, open_episode, write_task
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.states import Restore
from llenvs_ray.env.episode import Episode, SaveOptions
from llenvs_ray.env.forking import fork, snapshot_episode
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.local import LocalRuntime
from llenvs_ray.runtimes.registry import open_runtime

SEEDS = {
    "podman": range(500),
    "podman without CRIU": range(500, 600),
    "podman with a full store": range(600, 700),
    "gvisor": range(700, 750),
}
_SERVE = (
    "python3 -c \"import mmap,random,socket\n{before}\ns=socket.create_server(('127.0.0.1',{port}))\n"
    'while 1:\n c=s.accept()[0];c.sendall({answer});c.close()" &>/dev/null &\n'
    "until (cat </dev/tcp/127.0.0.1/{port}) &>/dev/null; do sleep .05; done"
)
_MAP = "f=open('/w/mapped');m=mmap.mmap(f.fileno(),9,prot=mmap.PROT_READ)"
_WRITE_MAPPED = "printf %9d {r} 1<>/w/mapped"
FILES = [
    "mkdir -p {a}",
    "echo {r} >{a}",
    "echo {r} >>{a}",
    "rm -rf {a}",
    "mv -T {a} {b}",
    "ln -sfn {b} {a}",
    "echo {r} >{a}.1; ln -f {a}.1 {b}.2",
    "chmod {mode} {a}",
    "chown -h 12:34 {a}",
    "truncate -s 3M {a}.sparse",
    "rm -f /etc/issue; mv /etc/skel /w/skel",
    "echo 10.0.0.{port} db >>/etc/hosts",
]
SHELL = ["cd {a}", "export V={r}", "f() {{ echo {r}; }}", "umask 027", "set -o noglob", "alias l='ls {r}'"]
RANDOM = ["date +%N >{a}", "head -c 9 /dev/urandom >>{a}", "export V=$RANDOM$RANDOM", "mktemp -p /w >/dev/null"]
WORKDIR = [
    "mv -T /app /app.bak",
    "cd /; rm -rf /app",
    "rm -rf /app; mkdir -m {mode} /app",
    "cd /; rm -rf /app; echo {r} >/app",
    "cd /; rm -rf /app; ln -s /w /app",
]
BEYOND_FILES = [
    _WRITE_MAPPED + "; " + _SERVE.format(before=_MAP, port=73, answer="m[:]"),
    "sleep 1000 &>/dev/null & sleep .1",
    # The loop makes the shell report the stop within this step. Otherwise the report could land in the check's output.
    "sleep 1000 &>/dev/null & sleep .2; kill -STOP $!; until [[ $(ps -o stat= $!) == T* ]]; do :; done; sleep .05",
    "mkdir -p /w/out; (cd /w/out; exec sleep 1000) &>/dev/null & sleep .2; rm -rf /w/out",
    "mkdir -p /w/out; (cd /w/out; exec sleep 1000) &>/dev/null & sleep .2; rm -rf /w/out; mkdir /w/out",
    "pkill -KILL -x 'python3|sleep'; sleep .3",
    "echo {r} >/dev/shm/{port}",
    "exec 7</etc/passwd; read -r -u 7",
    "ulimit -S -n 500",
]
RANDOM_IN_MEMORY = [
    _SERVE.format(before="n=random.getrandbits(64)", port="{port}", answer="b'%d'%n"),
    "echo $RANDOM >/dev/shm/{r}",
    "echo $RANDOM >/dev/note",
]
REPEATABLE = {(*FILES, _WRITE_MAPPED): 24, (*SHELL,): 8, (*WORKDIR,): 3, (*BEYOND_FILES,): 5}
"""Groups of commands, each with its sampling weight. These commands do the same in a copy as in the live container."""
ANY = REPEATABLE | {(*RANDOM,): 2, (*RANDOM_IN_MEMORY,): 2}

TIMES = ["find", "/w", "/etc/hosts", "-printf", "time of %p: %T@\\n"]
CHECK = r"""
echo "$PWD $(pwd -P) $V $- $(umask) $(ulimit -n)"; alias; declare -f f; read -r -u 7 line 2>/dev/null; echo "$line"
ps -eo comm=,stat= | awk '/^(python3|sleep) / && $2 !~ /Z/ {print $1, $2 ~ /T/ ? "stopped" : "runs"}' | sort | uniq -c
printf written 1<>/w/mapped
for port in 71 72 73; do cat 2>/dev/null </dev/tcp/127.0.0.1/$port; echo; done 2>/dev/null
tops="/w /app /app.bak /dev/shm /dev/note /etc/hosts /etc/issue /etc/skel"
find $tops 2>/dev/null -type d -printf '%p %m %U:%G\n' -o -printf '%p %y %m %U:%G %s %n %l\n' | sort
find /w -name '*.1' -type f -exec sh -c 'echo through one name >>"$0"' {} \;
find $tops -type f -exec cksum {} + 2>/dev/null | sort
"""


@dataclass(frozen=True)
class WithoutCriu(LocalRuntime):
    """A Podman runtime that behaves as if CRIU were not available."""

    why_no_memory: ClassVar[str] = "CRIU is not installed"


@dataclass(frozen=True)
class HistoryOutcome:
    seed: int
    commands: list[str]
    last_restore: Restore
    """The last restore. A chain of copies ends at the first restore that is not faithful."""
    differences: set[str]


def commands(rng: random.Random, kinds: dict[tuple[str, ...], int], count: int) -> list[str]:
    """Draw `count` random commands from the weighted groups in `kinds`, with random paths and values filled in."""
    paths = [f"/w/{top}{rest}" for top in "ab" for rest in ("", "/a", "/b")]
    return [
        rng.choice(kind).format(
            a=rng.choice(paths),
            b=rng.choice(paths),
            r=rng.getrandbits(16),
            port=rng.choice([71, 72]),
            mode=rng.choice([700, 4755]),
        )
        for kind in rng.choices(list(kinds), list(kinds.values()), k=count)
    ]


async def play(runtime: LocalRuntime, setting: str, folder: Path, seed: int) -> HistoryOutcome:
    """Play one random history, restore a copy of it, and return how the copy differs from the live container.

    The live container is never restored. The copy takes the same later actions, and is forked again between them.
    """
    rng = random.Random(seed)
    history = ["mkdir -p /w/a", *commands(rng, ANY, rng.randint(3, 10))]
    mode = rng.choice(["independent_exec", "tmux_session", "tmux_session"])
    if setting == "podman without CRIU":
        runtime = WithoutCriu(**{field.name: getattr(runtime, field.name) for field in fields(runtime)})
    (stored := folder / f"store-{seed}").mkdir()
    store = SnapshotStore(stored, rng.randrange(400_000) if setting == "podman with a full store" else None)
    live = await open_episode(runtime, folder / "task", text_exec_mode=mode, environment_type=setting.split()[0])
    live.save_options = SaveOptions(store, "auto")
    await live.save_state()
    for command in history:
        await live.step(Decision(command))
        await live.save_state()
    copy = await Episode.restore(live.sandbox.prepared, live.last_state, store)
    differences = set()
    # A replay gives its files new modification times, which is a documented limit.
    if "replay" not in copy.restored.method:
        times = [(await each.sandbox.channel.execute(TIMES, timeout=60))[1].text() for each in (live, copy)]
        differences = set(times[0].split("\n")) ^ set(times[1].split("\n"))

    for forks_left in reversed(range(rng.choice([1, 1, 2, 4]))):
        if not copy.restored.faithful:
            break
        history += ["(in the copy)", *(later := commands(rng, REPEATABLE, rng.randint(1, 2)))]
        for command in later:
            await asyncio.gather(live.step(Decision(command)), copy.step(Decision(command)))
        if forks_left:
            parent, (copy,) = copy, await fork(copy, *await snapshot_episode(copy, None), 1)
            await parent.sandbox.close()

    seen = [set((await episode.step(Decision(CHECK))).observation.split("\n")) for episode in (live, copy)]
    for episode in (live, copy):
        await episode.sandbox.close()
    store.keep_only(())
    assert any(line.startswith("/w ") for line in seen[0]), seen[0]
    return HistoryOutcome(seed, history, copy.restored, differences | seen[0] ^ seen[1])


def run(setting: str, folder: Path, seeds: range) -> list[HistoryOutcome]:
    """Play one history for each seed, three at a time, under one of the settings in `SEEDS`."""

    async def all_of(runtime: LocalRuntime) -> list[HistoryOutcome]:
        outcomes, left = [], iter(seeds)

        async def player() -> None:
            outcomes.extend([await play(runtime, setting, folder, seed) for seed in left])

        await asyncio.gather(*(player() for _ in range(3)))
        return outcomes

    write_task(folder / "task", dockerfile="WORKDIR /app")
    with open_runtime(EnvParams(environment_type=setting.split()[0])) as runtime:
        return asyncio.run(all_of(runtime))


def measure(folder: Path) -> Iterator[Result]:
    """With default settings, nearly every history must count."""
    outcomes = run("podman", folder, SEEDS["podman"])
    lost = [outcome for outcome in outcomes if not outcome.last_restore.faithful]
    detail = "\n  ".join([f"of {len(outcomes)}", *(f"{each.seed}: {each.last_restore.reason}" for each in lost)])
    yield Result("Histories that count", detail, 100 - 100 * len(lost) / len(outcomes), 95, unit="%")
    yield differing({"podman": outcomes})


def measure_fallbacks(folder: Path) -> Iterator[Result]:
    """The other settings lose more histories, but must not count a wrong one either."""
    yield differing({setting: run(setting, folder, seeds) for setting, seeds in SEEDS.items() if setting != "podman"})


def differing(by_setting: dict[str, list[HistoryOutcome]]) -> Result:
    false_faithful, lines = [], []
    for setting, outcomes in by_setting.items():
        by_faithfulness = Counter(outcome.last_restore.faithful for outcome in outcomes)
        different = Counter(outcome.last_restore.faithful for outcome in outcomes if outcome.differences)
        shares = [
            f"{by_faithfulness[key]} {name} ({different[key]} differ)"
            for key, name in ((True, "faithful"), (None, "unchecked"), (False, "unfaithful"))
        ]
        lines.append(f"{setting}: {', '.join(shares)}")
        false_faithful += [outcome for outcome in outcomes if outcome.last_restore.faithful and outcome.differences]
    detail = "\n  ".join([*lines, *map(str, false_faithful[:5])])
    return Result("Faithful restores that differ", detail, len(false_faithful), 0, higher_is_better=False, unit="")
