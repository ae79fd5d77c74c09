"""The limits of the `terminus-2` policy: on its episodes, and on what a skill file or a reply can ask of it."""

import json
import math

import pytest
from support.jobs import JobRun
from support.tasks import write_task

from llenvs_ray.core.jobfile import load_job
from llenvs_ray.core.params import MAX_STEPS
from llenvs_ray.env.budget import whole_budget
from llenvs_ray.policies.terminus.observations import _front_matter
from llenvs_ray.sandbox.actions.keystrokes import keys_to_text
from llenvs_ray.tasks.task import load_task

TERMINUS = {"type": "terminus-2", "base_url": "http://localhost:8000/v1", "model": "m"}


def test_a_skill_that_stands_for_too_much_is_passed_over():
    levels = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(10))
    assert _front_matter(f"---\na0: &a0 x\n{levels}name: *a10\ndescription: d\n---") is None


def test_a_duration_is_capped_at_a_minute():
    action = keys_to_text([("a", 1e9), ("b", -1), ("c", float("nan")), ("d", 2.5)], submit=False)
    assert [command["duration"] for command in json.loads(action)["commands"]] == [60, 0, 0, 2.5]


@pytest.mark.parametrize(
    ("policy", "params", "stated", "limits"),
    [
        (TERMINUS, {}, "timeout_sec = 2400", (2400, MAX_STEPS, True)),
        (TERMINUS, {}, "", (math.inf, MAX_STEPS, True)),
        (TERMINUS, {"max_steps": 50, "agent_timeout": 60}, "timeout_sec = 2400", (60, 50, True)),
        (TERMINUS, {"trajectory_timeout": 100}, "timeout_sec = 2400", (100, 30, False)),
        ({"type": "harbor", "agent": "oracle"}, {}, "timeout_sec = 2400", (2400, MAX_STEPS, True)),
        ({"type": "oracle"}, {}, "timeout_sec = 2400", (900, 30, False)),
    ],
)
def test_harbors_agents_get_harbors_limits_unless_the_job_sets_its_own(tmp_path, policy, params, stated, limits):
    task = load_task(write_task(tmp_path / "t", toml=f"[agent]\n{stated}"))
    found = load_job(JobRun(tmp_path, tmp_path / "t", policy, params).path).environment.params
    assert (whole_budget(task, found, 0), found.max_steps, found.charges_thinking) == limits
