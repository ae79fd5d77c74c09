"""The `terminus-2` policy bounds what a skill file or a reply can ask of it."""

import json

from llenvs_ray.policies.terminus.observations import _front_matter
from llenvs_ray.sandbox.actions.keystrokes import keys_to_text


def test_a_skill_that_stands_for_too_much_is_passed_over():
    levels = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(10))
    assert _front_matter(f"---\na0: &a0 x\n{levels}name: *a10\ndescription: d\n---") is None


def test_a_duration_is_capped_at_a_minute():
    action = keys_to_text([("a", 1e9), ("b", -1), ("c", float("nan")), ("d", 2.5)], submit=False)
    assert [command["duration"] for command in json.loads(action)["commands"]] == [60, 0, 0, 2.5]
