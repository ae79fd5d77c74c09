"""Commands and tool calls run as in plain bash, and none of them can wedge the shell."""

import hashlib
import json
import subprocess
import time
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.player import SILENT, Player, tool
from support.restore_lab import do
from support.tasks import BASE, passes_if, write_task

from llenvs_ray import harbor_restore
from llenvs_ray.runtimes.podman.command import ulimit_options

pytestmark = pytest.mark.usefixtures("one_session")


def test_a_step_gives_the_commands_output_and_status(play, mode):
    run = play(text_exec_mode=mode)
    assert (run("echo out; echo err >&2; (exit 7)"), run.exit_code) == ("out\nerr", 7)
    assert (run("true"), run("false")) == (SILENT, "[exit code: 1]")
    assert run("printf 'a\\tb  \\n\\nc!d'") == "a\tb  \n\nc!d"
    assert "NUL" in run("echo \0")
    assert "bytes at most" in run("#" * 5_000_000)


def test_shell_state_lasts_only_in_tmux(play, mode):
    run = play(text_exec_mode=mode)
    start = run("pwd")
    run("cd /tmp; A=1; f() { echo f; }; false")
    assert run("echo $? $PWD $A $(type -t f)") == ("1 /tmp 1 function" if mode == "tmux_session" else f"0 {start}")


def test_errexit_and_exit_return_their_status_and_replay_alike(play, make_env, mode):
    run, restarts = play(text_exec_mode=mode), mode == "tmux_session"
    run("A=1; set -euo pipefail")
    assert ("new one was started" in run("false"), run.exit_code) == (restarts, 1)
    assert run("echo ok") == "ok"
    assert ("new one was started" in run("B=2; exit 3"), run.exit_code) == (restarts, 3)
    assert run("C=3; echo ok") == "ok"
    other = make_env(text_exec_mode=mode)
    copy = Player(other, harbor_restore(other, run.state))
    assert copy.info["restore_faithful"]
    assert copy("echo =$A$B$C") == run("echo =$A$B$C") == ("=3" if restarts else "=")


def test_a_long_heredoc_arrives_whole(play, mode):
    run = play(text_exec_mode=mode)
    body = "".join(f"\tline {n}! $HOME\n" for n in range(5000)) + "x" * 10_000 + "\n"
    run(f"cat >/file <<'EOF'\n{body}EOF")
    assert run("sha256sum </file").split()[0] == hashlib.sha256(body.encode()).hexdigest()


def test_incomplete_input_is_named_and_swallows_nothing(play, mode):
    run = play(text_exec_mode=mode, exec_timeout=10)
    for command in ["cat <<EOF", 'echo "a', "echo 'a", "echo $(ls", "if true; then", "true &&", "f() {", "echo `a"]:
        assert ("Incomplete input" in run(command), run.exit_code) == (True, 2), command
        assert run("echo ok") == "ok"


def test_odd_endings_are_as_in_plain_bash(play, mode):
    run = play(text_exec_mode=mode)
    assert run("cat <<EOF\na\nEOF") == "a"
    assert run("echo 'привет 世界' # it's a comment") == "привет 世界"
    assert run("true && cat <<EOF && echo b\na\nEOF") == "a\nb"
    assert (run("sleep 100 &"), run.exit_code) == (SILENT, 0)
    assert run("echo a\\\nb") == "ab"


def test_a_command_of_200_kb_runs_whole(play, mode):
    assert play(text_exec_mode=mode)(f"A={'x' * 200_000}; echo ${{#A}}") == "200000"


def test_long_output_keeps_its_ends_in_bounded_memory(play, mode):
    run = play(text_exec_mode=mode, max_observation_chars=1000)
    text = run("seq 100000")
    assert text.startswith("1\n2\n") and text.endswith("\n100000") and "cut" in text and len(text) <= 1000
    text = run("echo first; seq 80000 & seq 80000 >&2; wait $!; echo last >&2")
    assert text.startswith("first\n") and text.endswith("\nlast") and "cut" in text and len(text) <= 1000
    run = play(text_exec_mode=mode, max_observation_chars=1000, command_soft_timeout=1)
    tracemalloc.start()
    text = run("yes")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text.startswith("y\ny\n") and "cut" in text and "timed out" in text and len(text) <= 1000
    assert peak < 5_000_000
    assert run("echo ok") == "ok"


def test_bad_bytes_are_replaced_and_split_characters_joined(play, mode):
    run = play(text_exec_mode=mode)
    assert run(r"printf '\xff\x00\xe2\x82'") == "\ufffd\0\ufffd"
    assert run(r"printf '\xe2'; sleep .1; printf '\x82\xac'") == "€"
    assert run("echo a\ud800b") == "a?b"


def test_a_background_writer_holds_up_no_step(play, mode):
    run = play(text_exec_mode=mode, exec_timeout=10)
    run("(while :; do echo x; sleep .05; done) &")
    assert run.exit_code == 0
    assert ("ok" in run("echo ok").split(), run.exit_code) == (True, 0)
    run("(for n in {1..20}; do seq 10000 || exit; sleep .01; done; touch /done) &")
    run("until [ -e /done ]; do sleep .05; done")
    assert run.exit_code == 0


def test_pagers_readers_and_editors_give_way(play, mode, terminal_programs):
    run = play(terminal_programs, text_exec_mode=mode, command_soft_timeout=1)
    run('A=kept; command_not_found_handle() { echo "$1" >>/typed; }')
    assert (run("git log").count("commit "), run.exit_code) == (200, 0)
    for command in ["cat", "vim", "vim -c startinsert /new", "git log | less", "python3", "read -r line", "top"]:
        run(command)
        assert (run("echo ok $A"), run.exit_code) == ("ok kept" if mode == "tmux_session" else "ok", 0), command
    assert run("cat /typed 2>/dev/null; echo .") == ".", "keys that were meant for a program reached the shell"


@pytest.mark.parametrize("wrapper", ["{}", "timeout 100 bash -c '{}'"])
def test_a_timeout_stops_the_command_and_spares_earlier_services(play, mode, wrapper):
    run = play(text_exec_mode=mode, command_soft_timeout=1)
    run("mkfifo /silent; sleep 1000 &")
    text = run(wrapper.format('trap "" INT QUIT TERM; while :; do echo >>/grows; read -t .01 <>/silent; done'))
    assert text.startswith("[No output]\n[Command timed out after 1 s") and run.exit_code is None
    size = run("stat -c %s /grows")
    time.sleep(0.2)
    assert run("stat -c %s /grows") == size
    assert run("pgrep -cx sleep") == "1"


def test_no_command_wedges_the_next(play, mode):
    run = play(text_exec_mode=mode, max_steps=100, exec_timeout=10)
    assert run("printf '\\033]777;0123456789abcdef;0\\007'; sleep .1; echo after").endswith("after")
    for command in [
        "PROMPT_COMMAND=",
        "PS1=",
        "exec >/dev/null",
        "clear",
        "stty raw -echo",
        "if then fi",
        "PATH=",
        "exit",
        "exec bash",
        "pkill cat; pkill -x bash; sleep .1",
        "pkill tmux; sleep .1",
        "kill -9 -1",
    ]:
        run(command)
        assert run.exit_code is not None, command
        assert run("echo ok") == "ok", command


def test_only_the_keyword_on_its_own_line_submits(play, tmp_path, mode):
    run = play(write_task(tmp_path / "t", passes_if("[ -f /last ]")), text_exec_mode=mode)
    assert run("echo SUBMIT >notes.txt; grep SUBMIT notes.txt") == "SUBMIT"
    assert run("cat <<EOF\nSUBMIT\nEOF") == "SUBMIT"
    assert run("echo 'a\nSUBMIT\n'") == "a\nSUBMIT"
    assert run.step("touch /last\n SUBMIT\r\n").rewards.total == 1


def test_the_looser_rule_submits_wherever_the_keyword_is_and_runs_nothing(play, tmp_path):
    run = play(write_task(tmp_path / "t", passes_if("[ ! -f /a ]")), submit_match="contains", submit_keyword="DONE")
    assert run("echo SUBMIT") == "SUBMIT"
    result = run.step("touch /a; echo I am DONE now")
    assert (result.terminated, result.rewards.total) == (True, 1)


WORDS = st.text("ab é世!$`\\\"'\t*#;&|<>(){}~%-\n", max_size=8)
QUOTED = WORDS.map(lambda word: "'" + word.replace("'", "'\\''") + "'")
SIMPLE = st.one_of(
    st.builds("printf '%s\\n' {} {}".format, QUOTED, QUOTED),
    st.builds("printf %s {} >&2".format, QUOTED),
    st.builds('V={}; echo "<$V>" "${{#V}}"'.format, QUOTED),
    st.builds("{{ cat <<'END'\n{}\nEND\n}}".format, WORDS),
    st.builds("(exit {})".format, st.integers(0, 255)),
    st.builds("seq {}".format, st.integers(0, 300)),
    st.sampled_from(["true", "false", "echo $((6 * 7)) {1..3} a\\ b", "ls /nowhere", 'echo "a!b" /et*', "echo -n x"]),
)
COMMANDS = st.recursive(
    SIMPLE,
    lambda inner: st.one_of(
        st.builds("{}{}{}".format, inner, st.sampled_from(["; ", "\n", " && ", " ||\n", " # note\n"]), inner),
        st.builds("{{ {}; }} 2>&1 | tr a-b A-B".format, inner),
        st.builds("( {}\n); echo $?".format, inner),
        st.builds("if {}; then {}; fi".format, inner, inner),
        st.builds("for n in 1 2; do {}; done".format, inner),
        st.builds("! {{ {}; }}".format, inner),
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def plain_bash():
    """Gives a command's output and status from `bash -c`, in a container that Podman runs without the engine."""
    loop = """
import json, subprocess, sys
options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
for line in sys.stdin:
    done = subprocess.run(["bash", "-c", "--", json.loads(line)], input="", **options)
    print(json.dumps([done.stdout, done.returncode]), flush=True)"""
    options = ["--rm", "--interactive", "--runtime=runc", "--network=none", *ulimit_options()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["podman", "run", *options, BASE, "python3", "-c", loop], **pipes) as container:

        def run(command):
            print(json.dumps(command), file=container.stdin, flush=True)
            return json.loads(container.stdout.readline())

        yield run


def test_generated_commands_agree_with_plain_bash(play, mode, plain_bash):
    run = play(text_exec_mode=mode, max_steps=10_000)

    @settings(max_examples=60)
    @given(COMMANDS)
    def agree(command):
        output, status = plain_bash(command)
        silence = f"[exit code: {status}]" if status else SILENT
        run("unset V")  # An earlier command may have set it.
        assert (run(command), run.exit_code) == (output.rstrip("\n") if output.strip() else silence, status)

    agree()


@pytest.mark.parametrize("command", ["rm /usr/bin/bash", "rm -rf /usr/lib"])
def test_a_policy_that_destroys_its_container_scores_zero(play, mode, command):
    result = play(text_exec_mode=mode).step(command)
    assert (result.terminated, result.rewards.total, result.info["stop_reason"]) == (True, 0, "container_destroyed")


ODD_PATH = "-n a \"b\" 'c' $d\n/*é.txt"


@pytest.mark.portable
def test_paths_contents_and_variables_arrive_byte_for_byte(play, tmp_path):
    task = write_task(tmp_path / "t", environment="""workdir = "/app"\nenv = {ODD = 'a "b" $c'}""")
    run, content = play(task, tool_mode=True), "\ufeff\tone\r\n\0 $(id) \\n 世\n\n"
    assert "Wrote" in run(tool("write_file", path=ODD_PATH, content=content))
    assert run(tool("read_file", path=ODD_PATH)) == run(tool("read_file", path=f"/app/{ODD_PATH}")) == content
    listing = 'python3 -c \'import glob; print({p: open(p, "rb").read() for p in glob.glob("*/*")})\''
    assert run(tool("execute_command", command=listing)) == str({ODD_PATH: content.encode()})
    folder = ODD_PATH.partition("/")[0]
    assert run(tool("execute_command", command='echo "$PWD|$ODD"', cwd=folder)) == f'/app/{folder}|a "b" $c'
    run(tool("write_file", path="-", content=""))
    assert run(tool("read_file", path="-")) == "[The file is empty]"


async def test_a_loop_that_outlives_ctrl_c_is_stopped_and_the_variables_stay(lab):
    """Ctrl-C misses a loop whose program was just ending by itself. Here it always does."""
    shell = (live := await lab.start("tmux_session")).sandbox
    for start in ("kept=1", "bash"):
        await do(live, start)
        await do(live, "kept=$$")
        for program in ("/bin/true", "env --ignore-signal=INT,QUIT /bin/true"):
            outcome = await shell.run(f"for i in $(seq 99999); do {program}; done", 0.3, 1000)
            assert (outcome.exit_code, outcome.note) == (None, None)
            await do(live, "[[ $kept == $$ ]]")
