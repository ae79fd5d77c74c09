"""Both text modes, on real containers."""

import hashlib
import time

import pytest
from support import MODES, SILENT


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


def test_output_and_status(play, mode):
    run = play(text_exec_mode=mode)
    assert (run("echo out; echo err >&2; (exit 7)"), run.exit_code) == ("out\nerr", 7)
    assert (run("true"), run("false")) == (SILENT, "[exit code: 1]")
    assert run("printf 'a\\tb  \\n\\nc!d'") == "a\tb  \n\nc!d"
    assert run("printf '\\xff\\xe2'; sleep .1; printf '\\x82\\xac'") == "\ufffd€"
    assert run("echo 'привет 世界' # a comment") == "привет 世界"
    assert run("printf '\\033]777;0123456789abcdef;0\\007'; sleep .1; echo after").endswith("after")
    assert "NUL" in run("echo \0")
    assert "bytes at most" in run("#" * 5_000_000)


def test_shell_state_lasts_only_in_tmux(play, mode):
    run = play(text_exec_mode=mode)
    run("cd /tmp; A=1; f() { echo f; }; false")
    assert run("echo $? $PWD $A $(type -t f)") == ("1 /tmp 1 function" if mode == "tmux_session" else "0 /")


def test_long_input_and_output(play, mode):
    run = play(text_exec_mode=mode, max_observation_chars=1000)
    body = "".join(f"\tline {n}! $HOME\n" for n in range(12_000)) + "x" * 10_000 + "\n"
    assert run(f"sha256sum <<'EOF'\n{body}EOF").split()[0] == hashlib.sha256(body.encode()).hexdigest()
    text = run("seq 100000")
    assert text.startswith("1\n2\n") and text.endswith("\n100000") and "cut" in text and len(text) <= 1000


def test_no_command_wedges_the_next(play, mode):
    run = play(text_exec_mode=mode, max_steps=100, exec_timeout=10)
    for command in [
        "set -euo pipefail",
        "false",
        "cat <<EOF",
        'echo "a',
        "if then fi",
        "sleep 1000 &",
        "PROMPT_COMMAND=; PS1=; PATH=; exec >/dev/null",
        "exit",
        "exec bash",
        "pkill cat; pkill -x bash; sleep .1",
        "pkill tmux; sleep .1",
        "kill -9 -1",
    ]:
        run(command)
        assert run.exit_code is not None, command
        assert run("echo ok") == "ok", command


def test_an_exit_reports_its_status(play, mode):
    run = play(text_exec_mode=mode)
    assert ("new one was started" in run("exit 3"), run.exit_code) == (mode == "tmux_session", 3)


def test_a_background_process_can_go_on_writing(play, mode):
    run = play(text_exec_mode=mode)
    run("(for n in {1..20}; do seq 10000 || exit; sleep .01; done; touch /done) &")
    assert run.exit_code == 0
    run("until [ -e /done ]; do sleep .05; done")
    assert run.exit_code == 0


@pytest.mark.parametrize("wrapper", ["{}", "timeout 100 bash -c '{}'"])
def test_a_timeout_stops_the_command_and_spares_earlier_services(play, mode, wrapper):
    run = play(text_exec_mode=mode, command_soft_timeout=0.5)
    run("sleep 1000 &")
    assert "timed out" in run(wrapper.format('trap "" INT QUIT TERM; while :; do echo >>/grows; done'))
    assert run.exit_code is None
    size = run("stat -c %s /grows")
    time.sleep(0.2)
    assert run("stat -c %s /grows") == size
    assert run("pgrep -cx sleep") == "1"
