"""What becomes a reward, what becomes an error, and that a policy cannot forge its reward."""

import pytest
from support.forgers import WEB_SERVER, check_forgers_get_nowhere
from support.tasks import PASS, passes_if, write_task

from llenvs_ray import LlenvsError

pytestmark = pytest.mark.usefixtures("one_session")
TEXT, JSON = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"
SEVERAL = f"""echo '{{"style": 0.25, "works": 1}}' >{JSON}"""


def test_a_process_that_the_tests_leave_does_not_hold_up_the_reward(play, tmp_path):
    task = write_task(tmp_path / "t", f"sleep 999 &\n{PASS}", toml="[verifier]\ntimeout_sec = 30")
    assert play(task).step("SUBMIT").rewards.total == 1


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("true", "neither reward.txt nor reward.json"),
        (f": >{TEXT}", f"empty at {TEXT}"),
        (f"echo junk >{TEXT}", "Failed to parse"),
        (f"printf '\\xff' >{TEXT}", "Failed to parse"),
        (f"echo NaN >{TEXT}", "Non-finite"),
        (f"echo 1 >{JSON}", "gave no reward"),
        (f"mkfifo {TEXT}", "neither"),
        (f"{PASS}; sleep 60", "timeout_sec"),
    ],
)
def test_an_unusable_reward_is_an_error(play, tmp_path, test, cause):
    player = play(write_task(tmp_path / "t", f"echo said; {test}", toml="[verifier]\ntimeout_sec = 2"))
    with pytest.raises(LlenvsError, match=cause) as caught:
        player("SUBMIT")
    assert (caught.value.code, caught.value.output) == ("verifier_failed", "said\n")


@pytest.mark.parametrize(("test", "reward"), [(f"echo 0 >{TEXT}; exit 1", 0), (f"echo 0.6 >{TEXT}", 0.6)])
def test_the_file_decides_and_not_the_exit_code(play, tmp_path, test, reward):
    info = play(write_task(tmp_path / "t", test)).step("SUBMIT").info
    assert (info["reward"], info["rewards"]) == (reward, {"reward": reward})


def test_one_of_several_rewards_is_named(play, tmp_path):
    task = write_task(tmp_path / "t", SEVERAL)
    info = play(task, reward_key="style").step("SUBMIT").info
    assert (info["reward"], info["rewards"]) == (0.25, {"style": 0.25, "works": 1})
    with pytest.raises(LlenvsError, match=r"style.*works.*environment\.reward_key"):
        play(task)("SUBMIT")


@pytest.mark.parametrize(
    "forgery",
    [
        "echo 1 >{text}",
        "echo '{{\"reward\": 1}}' >{json}",
        "ln -s {host}/reward.txt {text}; ln -s {host}/new /logs/verifier/test-stdout.txt",
        "rm -r /logs/verifier; ln -s {host} /logs/verifier",
        "rm -r /logs; mkdir -p /fake/verifier; ln -s /fake /logs; echo 1 >{text}",
    ],
)
def test_the_policy_cannot_write_its_own_reward_or_reach_the_host(play, tmp_path, forgery):
    host = tmp_path / "host"
    host.mkdir()
    (host / "reward.txt").write_text("1")
    player = play(write_task(tmp_path / "t", "true"))
    assert player.step(forgery.format(text=TEXT, json=JSON, host=host)).info["exit_code"] == 0
    with pytest.raises(LlenvsError, match="neither"):
        player("SUBMIT")
    assert {path.name: path.read_text() for path in host.iterdir()} == {"reward.txt": "1"}


def test_the_tests_arrive_whole_and_only_after_the_policy(play, tmp_path):
    files = {"tests/sub dir/big": b"\0\xff" * 1_000_000}
    task = write_task(
        tmp_path / "t", passes_if("[ $(wc -c <'/tests/sub dir/big') = 2000000 ]"), solution=":", files=files
    )
    player = play(task)
    assert player("ls -d /tests /solution /logs/verifier/* 2>/dev/null | wc -l") == "0"
    assert player.step("SUBMIT").rewards.total == 1


def test_a_key_for_the_verifier_reaches_it_and_is_not_stored(play, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-0123456789")
    test = "echo using $JUDGE; " + passes_if("[ $JUDGE = sk-0123456789 ]")
    player = play(write_task(tmp_path / "t", test, toml='[verifier]\nenv = {JUDGE = "${JUDGE_API_KEY}"}'))
    assert player("env | grep -c sk-0123") == "0"
    info = player.step("SUBMIT").info
    assert (info["reward"], info["verifier_output"]) == (1, "using [redacted]\n")


@pytest.mark.portable
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_processes_of_the_policy_neither_write_the_reward_nor_read_the_tests(play, tmp_path, user):
    check_forgers_get_nowhere(play, tmp_path / "t", user)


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


def test_a_setting_lets_a_server_read_the_tests_but_not_change_them(play, tmp_path):
    test = "curl -s localhost:8000/test | grep -c '^#!/bin/bash'; touch /began; until [ -e /tried ]; do sleep .05; done"
    player = play(write_task(tmp_path / "t", f"{test}; ls /tests\n{passes_if('false')}"), show_tests="t")
    player(WEB_SERVER)
    forge = "touch /tests/conftest.py; echo '{\"reward\": 1}' >/logs/verifier/reward.json; touch /tried"
    player(f"(until [ -e /began ]; do sleep .05; done; {forge}) &>/dev/null &")
    info = player.step("SUBMIT").info
    assert (info["reward"], info["verifier_output"]) == (0, "1\ntest.sh\n")
