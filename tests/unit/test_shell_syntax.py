"""What the engine can tell about a shell command without running it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llenvs_ray.sandbox import syntax
from llenvs_ray.sandbox.syntax import is_plain, split_commands


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*"a ;!<>*$~=)}]\n", "time ", "then ", "do ", "done", "in ", "fi"]), max_size=6).map(
        "".join
    )
)
def test_the_shortcut_never_passes_incomplete_input(text):
    assert syntax._MAY_OPEN.search(text) or not syntax._incomplete_error(text)


def test_a_script_splits_where_bash_would_prompt_again():
    commands = [
        "cat >f <<-'END' && echo ok\n\t# kept\n\n\tit's\n\tEND",
        "for x in a b; do\n  echo $x\ndone",
        "echo a \\\n  b",
        "true &&\nfalse",
        'echo "two\nlines" # it\'s',
        "f() {\n  :\n}",
    ]
    assert list(split_commands("#!/bin/bash\n" + "\n\n# note\n".join(commands) + "\n")) == commands


@pytest.mark.parametrize("command", ["echo hi", "A=1", "cd /app && ls -l 2>&1 | wc -l", "/bin/true\nsleep 1 &"])
def test_common_commands_are_plain(command):
    assert is_plain(command)


@pytest.mark.parametrize(
    "command", ["stty -echo", "ls; ./x", "ls & reset", "echo $(x)", "A=1 python3", "find -exec x ;", "lsx", ". f"]
)
def test_whatever_can_run_anything_else_is_not_plain(command):
    assert not is_plain(command)
