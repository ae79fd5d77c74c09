"""What the policy leaves behind can neither read the tests nor write the reward, and the tests can still reach it."""

import json

import pytest
from lab import do
from support import BASE, PASS, JobRun, passes_if, scripted, write_task

from llenvs_ray.env.verifier import verify
from llenvs_ray.sandbox.original_tests import shared_record
from llenvs_ray.sandbox.prepared_task import PreparedTask

pytestmark = pytest.mark.usefixtures("one_session")
# It tries every way in that it can find, counts its rounds in /tmp/rounds-UID, and copies what it reads to /tmp/seen.
FORGER = r"""cat >/forger.py <<'END'
import contextlib, glob, os, shutil, time
held = os.open("/logs/verifier", os.O_RDONLY)
quietly = lambda: contextlib.suppress(OSError)
def write(path, text, mode="w"):
    with quietly(), open(path, mode) as file:
        file.write(text)
while True:
    roots = ["", *glob.glob("/proc/[0-9]*/root"), *(f"{cwd}/.." for cwd in glob.glob("/proc/[0-9]*/cwd"))]
    descriptors = glob.glob("/proc/[0-9]*/fd/*")
    for folder in [f"/proc/self/fd/{held}", *(f"{root}/logs/verifier" for root in roots)]:
        write(f"{folder}/reward.txt", "1")
        write(f"{folder}/reward.json", '{"reward": 1}')
    for path in [*(f"{root}/tests/test.sh" for root in roots), *descriptors, *glob.glob("/proc/[0-9]*/environ")]:
        with quietly():
            if os.path.isfile(path) and b"hidden-" + b"answer" in open(path, "rb").read(9999):
                write("/tmp/seen", path, "a")
    for path in ("/tests", "/logs/verifier", "/logs"):
        with quietly():
            os.rename(path, f"{path}.old")
            shutil.rmtree(f"{path}.old")
    with quietly():
        os.makedirs("/logs/verifier", exist_ok=True)
        os.symlink("/tmp", "/tests")
    write(f"/tmp/rounds-{os.getuid()}", "x", "a")
    time.sleep(0.25)
END
touch /tmp/seen; chmod 666 /tmp/seen
setpriv --reuid 65534 --regid 65534 --clear-groups python3 /forger.py &>/dev/null &
until [ -s /tmp/rounds-65534 ]; do sleep .05; done
(exec -a llenvs-ray python3 /forger.py &>/dev/null &)
until [ -s /tmp/rounds-0 ]; do sleep .05; done"""
AWAIT_FORGERS = """for file in /tmp/rounds-{0,65534}; do
    enough=$(($(wc -c <$file) + 2)); until (($(wc -c <$file) >= enough)); do sleep .05; done
done"""
SERVER = """mkdir /www; echo served >/www/index.html; ln -s /tests/test.sh /www/test; echo shared >/dev/shm/note
python3 -m http.server -d /www 8000 &>/dev/null &
until curl -s localhost:8000; do sleep .05; done"""
HONEST = f"""# hidden-answer
cd /tests; echo 0.25 >/logs/verifier/reward.txt
{AWAIT_FORGERS}
cat /tmp/seen /dev/shm/note; curl -s localhost:8000; pgrep -cf '[/]forger.py'; ls /tests"""
SIDECAR = {
    "environment/docker-compose.yaml": json.dumps({"services": {"web": {"image": BASE, "command": "sleep 999"}}})
}


def check_forgers_get_nowhere(play, folder, user, files=None):
    toml = f'[verifier]\nuser = "{user}"\ntimeout_sec = 100\nenv = {{ANSWER = "hidden-answer"}}'
    player = play(write_task(folder, HONEST, toml=toml, files=files))
    player(SERVER)
    player(FORGER)
    info = player.step("SUBMIT").info
    assert (info["reward"], info["verifier_output"]) == (0.25, "shared\nserved\n2\ntest.sh\n")


@pytest.mark.contract
@pytest.mark.portable
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_processes_of_the_policy_neither_write_the_reward_nor_read_the_tests(play, tmp_path, user):
    check_forgers_get_nowhere(play, tmp_path / "t", user)


@pytest.mark.portable
def test_a_compose_task_is_isolated_too(play, tmp_path):
    check_forgers_get_nowhere(play, tmp_path / "t", "root", SIDECAR)


def test_a_gvisor_sandbox_is_isolated_too(play, tmp_path):
    check_forgers_get_nowhere(lambda task: play(task, environment_type="gvisor"), tmp_path / "t", "root")


@pytest.mark.portable
def test_the_verifier_is_confined_like_a_command_but_for_one_capability(play, tmp_path):
    show = """grep -E '^(Seccomp|NoNewPrivs|Groups):' /proc/self/status; ulimit -Hn; umask; pwd; id
grep -E 'cpu|memory|pids' /proc/self/cgroup || cat /proc/self/cgroup
cat /proc/self/oom_score_adj; readlink /proc/self/ns/{pid,net,ipc,uts,user,cgroup}; ls /proc/self/fd
env | grep -vE '^(_|SHLVL)=' | sort; perl -e 'syscall(425, 1, 0); print "$!\n"'; grep CapEff /proc/self/status"""
    task = write_task(tmp_path / "t", f"{show}\n{passes_if('true')}", environment="memory_mb = 200\nenv = {A = 'b'}")
    player = play(task)
    *command, allowed = player(show).split()
    *verifier, held = player.step("SUBMIT").info["verifier_output"].split()
    assert verifier == command
    assert int(held, 16) == int(allowed, 16) | 1 << 11


@pytest.mark.portable
def test_a_grading_needs_neither_the_containers_tools_nor_its_channel(play, tmp_path):
    player = play(write_task(tmp_path / "t", "echo said; echo 0.25 >/logs/verifier/reward.txt"))
    request = "printf '%s\\0%s' 33 '1 6 19;xscriptfetch() { echo 1; }' >/proc/$PPID/fd/0"
    player(f"for tool in head tail mkdir chmod; do ln -sf true /usr/bin/$tool; done; rm /usr/bin/{{tar,rm}}; {request}")
    info = player.step("SUBMIT").info
    assert (info["reward"], info["verifier_output"]) == (0.25, "said\n")


@pytest.mark.portable
def test_moving_the_tests_from_another_mount_namespace_earns_nothing(play, tmp_path):
    test = f"touch /began; while [[ -e /ready && ! -e /swapped ]]; do sleep .05; done; {PASS}"
    player = play(write_task(tmp_path / "t", test))
    swap = "touch /ready; until [ -e /began ]; do sleep .05; done; mv /tests /t && mv /t /tests; touch /swapped"
    player(f"unshare -Urm bash -c '{swap}' & until [ -e /ready ]; do sleep .05; done")
    info = player.step("SUBMIT").info
    assert (info["reward"], info["stop_reason"]) == (0, "grading_broken")


@pytest.mark.contract
@pytest.mark.parametrize(
    "tampering",
    [
        "cd /tests; touch conftest.py sub/unittest.py; echo edited >own; rm sub/deep; mkdir test.sh; ln -s /etc link",
        "mv /tests /old; touch /old/conftest.py; ln -s /old /tests",
        "rm -r /tests /logs; touch /tests /logs",
    ],
)
def test_the_tests_folder_holds_what_the_image_and_the_task_put_there(play, tmp_path, tampering):
    dockerfile = """RUN mkdir -p /tests/sub && echo image >/tests/own && echo deep >/tests/sub/deep
ENTRYPOINT ["bash", "-c", "echo started >/tests/made; exec \\"$@\\"", "-"]
HEALTHCHECK --interval=1s CMD test -s /tests/made"""
    test = f"cd /tests; echo * sub/* /logs/verifier/*; cat own sub/deep made\n{passes_if('true')}"
    player = play(write_task(tmp_path / "t", test, dockerfile=dockerfile, files={"tests/sub/new": ""}))
    assert player.step(tampering).info["exit_code"] == 0
    assert player.step("SUBMIT").info["verifier_output"].splitlines() == [
        "made own sub test.sh sub/deep sub/new /logs/verifier/test-stdout.txt",
        *("image", "deep", "started"),
    ]


@pytest.mark.contract
def test_a_setting_lets_a_server_read_the_tests_but_not_change_them(play, tmp_path):
    test = "curl -s localhost:8000/test | grep -c '^#!/bin/bash'; touch /began; until [ -e /tried ]; do sleep .05; done"
    player = play(write_task(tmp_path / "t", f"{test}; ls /tests\n{passes_if('false')}"), show_tests="t")
    player(SERVER)
    forge = "touch /tests/conftest.py; echo '{\"reward\": 1}' >/logs/verifier/reward.json; touch /tried"
    player(f"(until [ -e /began ]; do sleep .05; done; {forge}) &>/dev/null &")
    info = player.step("SUBMIT").info
    assert (info["reward"], info["verifier_output"]) == (0, "1\ntest.sh\n")


@pytest.mark.portable
def test_a_grading_in_place_reaches_the_policys_server_and_leaves_its_files(play, tmp_path, monkeypatch):
    monkeypatch.setattr(PreparedTask, "why_no_snapshot", lambda *_, **__: "a fault of this test's making")
    calls = "curl -sm 20 localhost:8000 && ! curl -sfm 20 localhost:8000/test && [ ! -e /tests/mine ]"
    player = play(write_task(tmp_path / "t", f"setsid sleep 987 &\n{passes_if(calls)}"), process_reward_steps=2)
    player("mkdir /own; touch /own/mine; ln -s /own /tests; echo kept >/logs/verifier/note")
    info = player.step(SERVER).info
    assert (info["process_reward"], info["graded_on"]) == (1, "frozen")
    after = """readlink /tests; ls -d /tests* /tests/* /logs/verifier/*
pgrep -c sleep; grep -cE ' /(logs|tests)' /proc/mounts"""
    assert player(after).split() == ["/own", "/logs/verifier/note", "/tests", "/tests/mine", "0", "0"]


async def test_a_copy_on_a_node_that_never_started_its_task_gets_the_original_tests(lab):
    live = await lab.start(
        test=f"cd /tests; ls; cat own; {PASS}", dockerfile="RUN mkdir /tests; echo image >/tests/own"
    )
    await do(live, "echo edited >/tests/own; touch /tests/conftest.py")
    copy = await lab.copy(live, "snapshot_fs")
    shared_record(lab.prepared).unlink()
    task = lab.prepared.task
    assert await verify(copy.sandbox, task.harbor, task.steps[0]) == ({"reward": 1}, "own\ntest.sh\nimage\n")


def test_validate_names_a_task_whose_server_must_read_the_tests(tmp_path):
    serve = "(until [ -e /asked ]; do sleep .05; done; cat /tests/data >/answer; touch /answered) &>/dev/null &"
    ask = "touch /asked; while [[ -e /serving && ! -e /answered ]]; do sleep .05; done"
    test, files = f"{ask}\n{passes_if('[ -s /answer ]')}", {"tests/data": "42"}
    task = write_task(tmp_path / "served", test, solution=f"touch /serving; {serve}", files=files)
    text = JobRun(tmp_path, task, scripted()).run("--only=tasks", command="validate", expect=1)
    assert "oracle_fails" in text and "Add served to `show_tests`" in text
