"""Chains of forks stay faithful, and take bounded room."""

import os
import subprocess
from pathlib import Path

import pytest
from support.player import Player
from support.tasks import write_task
from support.waiting import wait_for

from llenvs_ray.env.policy import Decision
from llenvs_ray.runtimes.rootfs.root import MAX_LAYERS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LISTING = r"find /w /etc/hosts \( -type d -printf '%p %m %T@\n' \) -o -printf '%p %y %m %s %n %l %T@\n' | sort"


def go_on_in_a_fork(run):
    (env,) = run.env.fork(1)
    run.env.close()
    copy = Player(env, env.state)
    assert (copy.info["restore_method"], copy.info["restore_faithful"]) == ("snapshot_fs", True), copy.info
    return copy


def scratch_megabytes():
    (scratch,) = Path("/tmp").glob(f"llenvs-ray-{os.getpid()}-*/scratch")
    return int(subprocess.run(["du", "-sxm", f"{scratch}/"], capture_output=True, text=True).stdout.split()[0])


@pytest.mark.portable
def test_a_chain_whose_steps_change_nothing_or_repeat_a_change_stays_faithful(play):
    run = play()
    stamp, same = run("date +%N | tee /f"), "echo same >/g; touch -d 2001-01-01 /g /"
    for command in ("ls", "ls", same, "echo other >/g", same, "ls"):
        (run := go_on_in_a_fork(run))(command)
    with run.env:
        assert run("cat /f /g") == f"{stamp}\nsame"


@pytest.mark.portable
def test_layers_that_later_ones_have_replaced_are_merged_and_freed(play, tmp_path):
    image = "RUN mkdir -p /w/gone /w/anew/sub /w/link /w/kept && touch /w/{0} /w/anew/sub/{0} /w/link/{0} /w/kept/{0}"
    run = play(write_task(tmp_path / "t", dockerfile=image.format("old")), max_steps=100)
    run("cd /w; rm -r gone anew link old /etc/hosts; mkdir -p anew/sub old; ln -s kept link; echo a >a; ln a kept/b")
    for number in range(14):
        run(f"yes {number} | head -c 20M >/w/big; touch /w/small-{number}")
        expected, run = run(LISTING), go_on_in_a_fork(run)
        assert run(LISTING) == expected
    with run.env:
        assert run("echo b >>/w/a; xargs </w/kept/b; head -n 1 /w/big") == "a b\n13"
        wait_for(lambda: scratch_megabytes() < 250, 30)  # Unmerged, they would take 560.


async def test_a_copy_counts_the_layers_that_it_inherits(lab):
    episode = await lab.start()
    for number in range(MAX_LAYERS + 10):
        await episode.step(Decision(f"echo {number} >/tmp/{number}"))
        checkpoint, _ = await lab.save(episode, "auto")
        assert len(lab.store.get(checkpoint.snapshot_id).capture.layers) <= MAX_LAYERS
        if number % 45 == 44:
            episode = await lab.copy(episode, "snapshot_fs")
    assert (await episode.step(Decision("cat /tmp/* | sort -n | xargs"))).observation == " ".join(
        map(str, range(number + 1))
    )
