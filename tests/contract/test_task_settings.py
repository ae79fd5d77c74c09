"""A container has the user, folder, variables and network that its task asks for."""

import pytest
from support.player import MODES, SILENT
from support.tasks import BASE, passes_if, write_task


@pytest.mark.portable
@pytest.mark.parametrize("mode", MODES)
def test_user_workdir_and_env_are_honoured(play, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("FROM_HOST", "host")
    task = write_task(
        tmp_path / "t",
        passes_if('[ "$(id -un) $PWD $ONLY_TESTS $FROM_IMAGE" = "root /work here yes image" ]'),
        dockerfile="RUN useradd -m -G adm ann\nENV FROM_IMAGE=image PATH=/opt/tools:$PATH status=mine\nUSER ann",
        environment="""workdir = "/work here"\nenv = {ODD = 'a "b" $c', COPIED = "${FROM_HOST}"}""",
        toml='[verifier]\nuser = "root"\nenv = {ONLY_TESTS = "yes"}',
    )
    player = play(task, text_exec_mode=mode)
    assert player('echo "$(id -Gn) $HOME $PWD" >/dev/stderr') == "ann adm /home/ann /work here"
    assert player('echo "$FROM_IMAGE|$ODD|$COPIED|$ONLY_TESTS|$status|${PATH%%:*}"') == (
        'image|a "b" $c|host||mine|/opt/tools'
    )
    assert player("touch file") == SILENT
    assert player.step("SUBMIT").rewards.total == 1


@pytest.mark.portable
def test_old_keys_load_and_no_network_means_no_network(play, tmp_path):
    toml = f'[environment]\ndocker_image = "{BASE}"\nmemory = "2G"\nallow_internet = false\n'
    player = play(write_task(tmp_path / "t", files={"task.toml": toml}))
    assert player("awk -F: 'NR > 2 {print $1}' /proc/net/dev | xargs; tail -n +2 /proc/net/route") == "lo"
    assert player("getent hosts localhost sandbox | wc -l") == "2"
