"""Saving and restoring real containers, by every method."""

import asyncio
import random

import pytest
from lab import SERVER, Lab, ask, check_file_details, check_open_connection, do
from support import IS_ROOT, MODES

from llenvs_ray.restore.probe import probe
from llenvs_ray.runtimes.overlay import syscalls
from llenvs_ray.runtimes.overlay.roots import MAX_LAYERS
from llenvs_ray.runtimes.podman.runtime import open_podman

EXACT = pytest.param("snapshot_exact", marks=pytest.mark.root)


@pytest.mark.portable
@pytest.mark.parametrize("method", ["replay", "snapshot_fs", EXACT])
@pytest.mark.contract
async def test_files_and_deletions_last_over_generations(lab, method):
    first = await lab.start()
    await do(first, "touch /a")
    second = await lab.copy(first, method)
    await do(second, "touch /b; rm /etc/debian_version")
    third = await lab.copy(second, method)
    assert await do(third, "ls /a /b; [ ! -e /etc/debian_version ]") == "/a\n/b"
    await do(first, "[ ! -e /b -a -e /etc/debian_version ]")


@pytest.mark.root
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.contract
async def test_every_copy_answers_with_the_number_in_memory(lab, mode):
    live = await lab.start(mode)
    await do(live, SERVER)
    saved = await lab.save(live, "auto")
    assert (saved[0].restore.method, saved[0].restore.reason) == (
        "snapshot_exact",
        "running: python3; listening on 7000",
    )
    number = await ask(live)
    copies = [copy for copy, _ in await asyncio.gather(*(lab.restore(saved) for _ in range(3)))]
    copies.append(await lab.copy(copies[0], "snapshot_exact"))
    assert [await ask(copy) for copy in copies] == [number] * 4


@pytest.mark.root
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
    assert (await copy.step("python3 -c 'b\"x\" * 300 * 2**20'")).exit_code == 137


@pytest.mark.portable
@pytest.mark.parametrize("method", ["snapshot_fs", EXACT])
@pytest.mark.contract
async def test_shell_state_comes_back(lab, method):
    live = await lab.start("tmux_session")
    for command in [
        "python3 -m venv --without-pip '/my env' && source '/my env/bin/activate'",
        "cd /usr; pushd /var; pushd /etc; umask 027; unset LANG; trap 'echo hup' USR1",
        "export A=$'two\\nlines \\xff'; plain=1; declare -A map=([k]='v w'); declare -ri fixed=3; IFS=:",
        "shopt -s extglob; declare -A empty",
        'greet() { case $1 in +(a)) echo "hi $1";; esac; }; alias ll="ls -l"',
        "set -o pipefail -o noclobber -u; shopt -s nullglob; set -- one 'two words'",
    ]:
        await do(live, command)
    await live.step("(exit 5)")
    copy = await lab.copy(live, method)
    show = (
        "echo $? $-; command -v python; greet aa; dirs; umask; echo $2; alias; trap; set +o; shopt -p;"
        "env | sort | od -c | cksum; declare -p plain map empty fixed IFS OLDPWD; deactivate; echo $PATH"
    )
    shown = await do(copy, show)
    assert shown == await do(live, show)
    assert shown.startswith("5 ") and "/my env/bin/python\nhi aa\n/etc /var /usr\n0027\ntwo words\n" in shown


async def test_a_saved_shell_follows_every_change_to_its_variables(lab):
    live, show = await lab.start("tmux_session"), "declare -p one ONE bare 2>&1; env | grep -c ^__llenvs_; :"
    await do(live, "shopt -s nocasematch; IFS=$'\\n'; one=1")
    for command in ["one=2", "unset one; ONE=3", "declare -a bare", "set -a; unset ONE bare; one=$'a\\nb=c'"]:
        expected = await do(live, show)  # A step that changes no name lets the shell keep its list.
        await do(live, command)
        copy = await lab.copy(live, "snapshot_fs")
        assert (shown := await do(copy, show)) == await do(live, show) != expected and shown.endswith("\n0")


@pytest.mark.parametrize("method", ["replay", "snapshot_fs", EXACT])
@pytest.mark.contract
async def test_siblings_share_neither_files_nor_ports(lab, method):
    live = await lab.start()
    await do(live, "echo parent >/file")
    saved = await lab.save(live, method)
    siblings = [(await lab.restore(saved))[0] for _ in range(3)]
    for number, sibling in enumerate(siblings):
        await do(sibling, f"echo {number} >>/file\n{SERVER}")
    assert [await do(sibling, "xargs </file") for sibling in siblings] == ["parent 0", "parent 1", "parent 2"]
    assert len({await ask(sibling) for sibling in siblings}) == 3
    assert await do(live, "cat /file") == "parent"


@pytest.mark.root
async def test_siblings_with_a_network_have_one_each(lab):
    live = await lab.start(dockerfile="", files={"task.toml": ""})
    await do(live, SERVER.replace('("127.0.0.1", 7000)', '("", 7000)'))
    copy = await lab.copy(live, "snapshot_exact")
    assert await ask(copy) == await ask(live)
    await do(copy, "pkill python3; sleep .2")
    address = await do(live, "hostname -I | cut -d ' ' -f 1")
    assert address == await do(copy, "hostname -I | cut -d ' ' -f 1")
    assert "refused" in (await copy.step(f"cat </dev/tcp/{address}/7000")).observation


@pytest.mark.parametrize("mode", ["independent_exec", pytest.param("tmux_session", marks=pytest.mark.portable)])
@pytest.mark.contract
async def test_auto_takes_files_only_while_nothing_else_is_there(lab, mode):
    live = await lab.start(mode)
    heavy = "snapshot_exact" if IS_ROOT else "snapshot_fs+replay"
    for command, method, reason in [
        ("touch /file; echo 127.0.0.9 db >>/etc/hosts", "snapshot_fs", ""),
        ("sleep 1000 & sleep .1", heavy, "running: sleep"),
        ("pkill sleep; sleep .2", "snapshot_fs", ""),
        ("touch /dev/shm/.hidden", heavy, "/dev/shm"),
        ("rm /dev/shm/.hidden", "snapshot_fs", ""),
        ("touch /dev/note", heavy, "/dev/note"),
        ("rm /dev/note", "snapshot_fs", ""),
        *[("mkdir /gone; cd /gone; rmdir /gone", heavy, "directory"), ("cd /", "snapshot_fs", "")]
        * (mode == "tmux_session"),
        *[("exec 3>/file", heavy, "descriptor 3")] * (mode == "tmux_session"),
        ("echo renamed >/etc/hostname", "+replay", "/etc/hostname"),
    ]:
        await do(live, command)
        copy, way = await lab.restore(await lab.save(live, "auto"))
        assert way.method.endswith(method) and reason in (way.reason or ""), (command, way)
        await do(copy, "getent ahostsv4 db || grep db /etc/hosts")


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
@pytest.mark.contract
async def test_files_only_on_request_is_marked_when_it_loses_a_process(lab):
    live = await lab.start()
    await do(live, "sleep 1000 & sleep .1")
    _, way = await lab.restore(await lab.save(live, "snapshot_fs"))
    assert (way.method, way.faithful, way.reason) == ("snapshot_fs", False, "running: sleep")


@pytest.mark.portable
@pytest.mark.parametrize("method", ["snapshot_fs", EXACT])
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
@pytest.mark.parametrize("method", ["snapshot_fs", EXACT])
@pytest.mark.contract
async def test_a_step_that_changed_nothing_reuses_the_snapshot(lab, method):
    live = await lab.start("tmux_session")
    ids = []
    for command in ("touch /a; cat /a", "cat /etc/passwd", "touch -d 2001-01-01 /a", "A=1"):
        await do(live, command)
        ids.append((await lab.save(live, method))[0].snapshot_id)
    assert ids[0] == ids[1] and len(set(ids)) == 3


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


@pytest.mark.portable
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.contract
async def test_shared_memory_and_hosts_are_there_afterwards(lab, mode):
    live = await lab.start(mode)
    await lab.save(live, "auto")
    await do(live, "echo kept >/dev/shm/x; echo 127.0.0.9 db >>/etc/hosts")
    copy, way = await lab.restore(await lab.save(live, "auto"))
    assert way.method == ("snapshot_exact" if IS_ROOT else "snapshot_fs+replay")
    assert await do(copy, "cat /dev/shm/x; tail -n 1 /etc/hosts") == "kept\n127.0.0.9 db"


@pytest.mark.root
async def test_a_copy_does_not_forget_that_it_holds_more_than_files(lab):
    live = await lab.start()
    await do(live, "touch /dev/note")
    copy = await lab.copy(live, "snapshot_exact")
    assert (await lab.save(copy, "auto"))[0].restore.method == "snapshot_exact"
    await do(copy, "rm /dev/note")
    assert (await lab.save(copy, "auto"))[0].restore.method == "snapshot_fs"


@pytest.mark.root
async def test_an_open_loopback_connection_goes_on_in_every_copy(lab):
    await check_open_connection(lab)


@pytest.mark.portable
@pytest.mark.parametrize("method", ["snapshot_fs", EXACT])
@pytest.mark.contract
async def test_owners_modes_links_holes_and_times(lab, method):
    await check_file_details(lab, method)


@pytest.mark.portable
async def test_a_new_name_for_a_file_of_the_image_stays_linked_through_two_restores(lab):
    live = await lab.start(dockerfile="RUN echo 0 >/a")
    await do(live, "ln /a /b")
    for number in "12":
        live, _ = await lab.restore(await lab.save(live, "snapshot_fs"))
        assert await do(live, f"echo {number} >/a; cat /b") == number


CHANGES = [
    "mkdir -p {a}/{n}",
    "echo {r} >{a}",
    "echo {r} >{a}/{n}",
    "echo {r} >>{a}",
    "rm -rf {a}",
    "rm -rf {a}; mkdir {a}",
    "mv -T {a} {b}",
    "mv {a} {b}/",
    "ln -sfn {b} {a}",
    "touch {a}.1; ln -f {a}.1 {b}.2",
    "chmod 751 {a}",
    "chown -h 12:34 {a}",
    "truncate -s 50M {a}.sparse",
    "mkfifo {a}.fifo",
    "touch -hd 2001-02-03 {a}",
    "python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"{a}.sock\")'",
    "touch {a}/$'-odd\\n\\xff\\\\n {r}'",
]
LISTING = (
    r"find /w \( -type d -printf '%p %m %U:%G %T@\n' \) -o -printf '%p %y %m %U:%G %s %n %l %T@\n' | sort;"
    "find /w -type f -size -1000 -exec cksum {} + | sort; du -sm /w"
)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.portable), 1])
@pytest.mark.contract
async def test_random_histories_restore_to_what_find_sees_in_the_live_container(lab, seed):
    rng = random.Random(seed)
    paths = [f"/w/{top}{rest}" for top in "abc" for rest in ("", "/a", "/b", "/a/a")]
    live = await lab.start(dockerfile="RUN mkdir -p /w/a/a /w/a/b /w/b/a && touch /w/a/a/a /w/a/b/x /w/b/a/y /w/b/b")
    for step in range(1, 61):
        for change in rng.choices(CHANGES, k=4):
            await live.step(change.format(a=rng.choice(paths), b=rng.choice(paths), n=rng.choice("ab"), r=rng.random()))
        saved = await lab.save(live, "snapshot_fs")
        if step % 10 == 0:
            copy, way = await lab.restore(saved)
            assert way.method == "snapshot_fs"
            assert (await do(copy, LISTING)).split("\n") == (await do(live, LISTING)).split("\n")
            live, old = (copy, live) if step == 30 else (live, copy)
            await old.sandbox.close()


@pytest.mark.root
async def test_where_no_overlay_can_be_mounted_auto_replays(tmp_path, monkeypatch):
    for name in ("lower", "upper", "work", "nested"):
        (tmp_path / name).mkdir()
    options = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    syscalls.mount_overlay(tmp_path / "nested", options)
    monkeypatch.setenv("LLENVS_RAY_SCRATCH", str(tmp_path / "nested"))
    try:
        with open_podman() as runtime:
            lab = Lab(runtime, tmp_path)
            live = await lab.start()
            await do(live, "touch /a")
            copy, way = await lab.restore(await lab.save(live, "auto"))
            assert way.method == "replay" and "overlay cannot be mounted" in way.reason
            await do(copy, "ls /a")
    finally:
        syscalls.unmount(tmp_path / "nested")
