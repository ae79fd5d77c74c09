"""Saving and restoring real containers, by every method."""

import pytest
from support.restore_lab import SERVER, Lab, ask, check_open_connection, do

from llenvs_ray.env.episode import SaveOptions
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.probe import probe
from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.registry import open_runtime
from llenvs_ray.runtimes.rootfs.root import MAX_LAYERS


@pytest.mark.portable
async def test_a_log_that_grows_during_the_save_goes_on_without_a_gap(lab):
    episode = await lab.start()
    await do(episode, "(n=0; while :; do echo $((++n)); sleep .01; done >>/log) & sleep .1")
    for _ in range(3):
        live, episode = episode, await lab.copy(episode, "snapshot_exact")
        for each in (live, episode):
            await do(each, "n=$(wc -l </log); until (($(wc -l </log) > n + 3)); do sleep .02; done")
            await do(each, "awk '$1 != NR {exit 1}' /log")


@pytest.mark.root
async def test_an_exact_copy_keeps_shared_memory_mapped_files_and_its_limits(lab):
    live = await lab.start(environment="memory_mb = 100")
    writer = """import mmap, os, signal
memory = mmap.mmap(os.open("/mapped", os.O_RDWR), 1)
signal.signal(signal.SIGUSR1, lambda *_: memory.__setitem__(0, memory[0] + 1))
open("/ready", "w")
while True: signal.pause()"""
    await do(live, f"printf 0 >/mapped; echo kept >/dev/shm/x; python3 -c '{writer}' &")
    for _ in range(2):
        await do(live, "until [ -e /ready ]; do sleep .02; done; pkill -USR1 python3; sleep .2")
        copy = await lab.copy(live, "snapshot_exact")
    assert await do(copy, "cat /mapped /dev/shm/x") == "2kept"
    assert (await copy.step(Decision("python3 -c 'b\"x\" * 300 * 2**20'"))).exit_code == 137


async def test_a_saved_shell_follows_every_change_to_its_variables(lab):
    live, show = await lab.start("tmux_session"), "declare -p one ONE bare 2>&1; env | grep -c ^__llenvs_; :"
    await do(live, "shopt -s nocasematch; IFS=$'\\n'; one=1")
    for command in ["one=2", "unset one; ONE=3", "declare -a bare", "set -a; unset ONE bare; one=$'a\\nb=c'"]:
        expected = await do(live, show)  # A step that changes no name lets the shell keep its list.
        await do(live, command)
        copy = await lab.copy(live, "snapshot_fs")
        assert (shown := await do(copy, show)) == await do(live, show) != expected and shown.endswith("\n0")


@pytest.mark.root
async def test_siblings_with_a_network_have_one_each(lab):
    live = await lab.start(dockerfile="", files={"task.toml": ""})
    await do(live, SERVER.replace('("127.0.0.1", 7000)', '("", 7000)'))
    copy = await lab.copy(live, "snapshot_exact")
    assert await ask(copy) == await ask(live)
    await do(copy, "pkill python3; sleep .2")
    address = await do(live, "hostname -I | cut -d ' ' -f 1")
    assert address == await do(copy, "hostname -I | cut -d ' ' -f 1")
    assert "refused" in (await copy.step(Decision(f"cat </dev/tcp/{address}/7000"))).observation


@pytest.mark.portable
async def test_auto_counts_a_process_of_the_entrypoint_and_does_not_run_that_again(lab):
    live = await lab.start(dockerfile='ENTRYPOINT ["sh", "-c", "echo ran >>/runs; sleep 999 & exec \\"$@\\"", "sh"]')
    assert (await lab.save(live, "auto"))[0].restore.method != "snapshot_fs"
    await do(live, "pkill sleep; sleep .2")
    assert await do(await lab.copy(live, "snapshot_fs"), "cat /runs") == "ran"


async def test_a_helper_that_is_just_starting_or_ending_is_not_taken_for_a_process_of_the_task(lab):
    live = await lab.start()
    for _ in range(100):
        await live.sandbox.channel.call("script", "[[ $relay_pid ]] || open_output; settle")
        assert (await probe(live.sandbox)).findings == ()


@pytest.mark.portable
@pytest.mark.parametrize("method", ["snapshot_fs", "snapshot_exact"])
async def test_a_snapshot_stores_only_what_its_step_changed(lab, method):
    live = await lab.start()
    await do(live, "head -c 30M /dev/urandom >/big")
    await lab.save(live, method)
    before = lab.stored_bytes()
    await do(live, "echo x >/small")
    copy = await lab.copy(live, method)
    assert before > 30 * 2**20 and lab.stored_bytes() - before < 5 * 2**20
    assert await do(copy, "cksum /big /small") == await do(live, "cksum /big /small")


@pytest.mark.portable
async def test_equal_steps_of_two_trajectories_share_their_files_and_keep_their_own_times(lab):
    sizes = []
    for year in (2001, 2002):
        live = await lab.start()
        await do(live, f"seq 1000000 >/big; touch -d {year}-06-01 /big")
        assert await do(await lab.copy(live, "snapshot_fs"), "date -r /big +%Y") == str(year)
        sizes.append(lab.stored_bytes())
    assert sizes[0] > 6_000_000 and sizes[1] - sizes[0] < 10_000


async def test_more_steps_that_each_write_a_file_than_a_root_can_have_layers(lab):
    live, steps = await lab.start(), MAX_LAYERS + 10
    for number in range(steps):
        await do(live, f"echo {number} >/tmp/{number}")
        saved = await lab.save(live, "auto")
    assert len(lab.store.get(saved[0].snapshot_id).capture.layers) <= MAX_LAYERS
    copy, way = await lab.restore(saved)
    assert (way.method, await do(copy, "cat /tmp/* | sort -n | xargs")) == (
        "snapshot_fs",
        " ".join(map(str, range(steps))),
    )


async def test_a_copy_does_not_forget_that_it_holds_more_than_files(lab):
    live = await lab.start()
    await do(live, "touch /dev/note")
    copy = await lab.copy(live, "snapshot_exact")
    assert (await lab.save(copy, "auto"))[0].restore.method == "snapshot_exact"
    await do(copy, "rm /dev/note")
    assert (await lab.save(copy, "auto"))[0].restore.method == "snapshot_fs"


@pytest.mark.portable
async def test_an_open_loopback_connection_goes_on_in_every_copy(lab):
    await check_open_connection(lab)


@pytest.mark.portable
async def test_a_new_name_for_a_file_of_the_image_stays_linked_through_two_restores(lab):
    live = await lab.start(dockerfile="RUN echo 0 >/a")
    await do(live, "ln /a /b")
    for number in "12":
        live, _ = await lab.restore(await lab.save(live, "snapshot_fs"))
        assert await do(live, f"echo {number} >/a; cat /b") == number


@pytest.mark.root
async def test_where_no_overlay_can_be_mounted_auto_replays(tmp_path, monkeypatch):
    for name in ("lower", "upper", "work", "nested"):
        (tmp_path / name).mkdir()
    options = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    syscalls.mount_filesystem("overlay", tmp_path / "nested", options)
    monkeypatch.setenv("LLENVS_RAY_SCRATCH", str(tmp_path / "nested"))
    try:
        with open_runtime() as runtime:
            lab = Lab(runtime, tmp_path)
            live = await lab.start()
            await do(live, "touch /a")
            copy, way = await lab.restore(await lab.save(live, "auto"))
            assert way.method == "replay" and "overlay cannot be mounted" in way.reason
            await do(copy, "ls /a")
    finally:
        syscalls.unmount(tmp_path / "nested")


@pytest.mark.portable
async def test_the_policy_decides_during_a_save_and_gets_the_sandbox_only_after_it(lab):
    live = await lab.start()
    live.save_options = SaveOptions(lab.store, "auto")

    async def decide():
        assert live.last_state is None
        await (await live.idle_sandbox()).run("touch /late", 30, 100)
        return Decision("ls /late")

    assert (await live.step(await live.decide_while_saving(decide))).exit_code == 0
    copy, way = await lab.restore((live.last_state.checkpoint, ()))
    assert way.method == "snapshot_fs" and await do(copy, "[ -e /late ] || echo absent") == "absent"
