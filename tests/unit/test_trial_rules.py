"""Which endings are final, when the tests run before the end, and who is blamed for a missing reward."""

import math

import pytest
from support.fakes import FakeGrader, prepared_task
from support.tasks import stepped, write_task

from llenvs_ray.core.errors import StartError, VerifierError
from llenvs_ray.core.records import Grade, Turn
from llenvs_ray.env.trial import Trial

TURN = Turn("ls", "", 0, seconds=1)
NO_REWARD = Grade(error="It wrote no reward.")


@pytest.fixture
def trial(tmp_path):
    def make(grader, task=None, prefix=(), **params):
        return Trial(prepared_task(task or write_task(tmp_path / "t"), **params), grader, prefix)

    return make


async def test_an_ordinary_submission_is_final_and_graded_once(trial):
    rules = trial(grader := FakeGrader(0.5))
    assert await rules.rule(TURN, None, 1, math.inf) == (TURN, None)
    assert await rules.rule(TURN, "submitted", 2, math.inf) == (TURN, "submitted")
    stop_reason, grade = await rules.finish("submitted")
    assert (stop_reason, grade.reward, grade.output, grader.calls) == ("submitted", 0.5, "the output", [("final", 0)])


@pytest.mark.parametrize(
    ("ending", "params", "reward"),
    [
        ("container_destroyed", {}, 0),
        ("max_steps", {"verify_on_truncation": False}, 0),
        ("submitted", {"verify": False}, None),
    ],
)
async def test_some_endings_run_no_tests(trial, ending, params, reward):
    stop_reason, grade = await trial(grader := FakeGrader(), **params).finish(ending)
    assert (stop_reason, grade.reward, grader.calls) == (ending, reward, [])


async def test_a_missing_reward_is_the_policys_only_if_a_control_gets_one(trial):
    stop_reason, grade = await trial(FakeGrader(NO_REWARD, control_gets_reward=True)).finish("submitted")
    assert (stop_reason, grade.reward) == ("grading_broken", 0) and "policy is to blame" in grade.output
    with pytest.raises(VerifierError, match="wrote no reward") as raised:
        await trial(FakeGrader(NO_REWARD)).finish("submitted")
    assert raised.value.output == "the output"


@pytest.mark.parametrize("feedback", ["binary", "diagnostic"])
async def test_a_failing_submission_is_turned_down_until_one_passes(trial, feedback):
    rules = trial(grader := FakeGrader(0.5, 1), continue_until_timeout=True, verifier_feedback=feedback)
    turn, stop_reason = await rules.rule(TURN, "submitted", 1, 100)
    assert stop_reason is None and turn.sequel and "100 seconds left" in turn.notice and turn.check.output is None
    assert ("the output" in turn.notice) is turn.check.disclosed is (feedback == "diagnostic")
    assert (await rules.rule(TURN, "submitted", 2, 90))[1] == "submitted"
    assert (await rules.finish("submitted"))[1].reward == 1 and grader.calls == [("hidden", 0)] * 2


async def test_a_submission_on_the_last_step_is_final(trial):
    rules = trial(grader := FakeGrader(), continue_until_timeout=True, max_steps=3)
    assert await rules.rule(TURN, "submitted", 3, 100) == (TURN, "submitted") and not grader.calls


async def test_process_rewards_are_due_by_steps_or_by_seconds_that_include_the_prefix(trial):
    async def graded_steps(rules, steps):
        return [step for step in steps if (await rules.rule(TURN, None, step, math.inf))[0].check]

    assert await graded_steps(trial(FakeGrader(0, 0), process_reward_steps=3), range(1, 8)) == [3, 6]
    assert await graded_steps(trial(FakeGrader(0, 0), prefix=[TURN] * 3, process_reward_seconds=4), range(4, 10)) == [
        4,
        8,
    ]


async def test_task_steps_follow_each_other_and_a_branch_inherits_the_earlier_rewards(trial, tmp_path):
    task = stepped(tmp_path / "steps")
    rules = trial(grader := FakeGrader(1, 0), task)
    turn, stop_reason = await rules.rule(TURN, "submitted", 1, math.inf)
    assert (stop_reason, turn.sequel, turn.notice, rules.task_step) == (None, "next_task_step", "Write b.", 1)
    assert grader.calls == [("hidden", 0), ("set_up", 1)]
    assert (await rules.finish("submitted"))[1].reward == 0.5
    assert (await trial(FakeGrader(0.5), task, [turn]).finish("submitted"))[1].reward == 0.75


async def test_a_task_step_that_is_never_reached_counts_as_0_unless_its_set_up_failed(trial, tmp_path):
    task = stepped(tmp_path / "steps")
    assert (await trial(FakeGrader(1), task).finish("max_steps"))[1].reward == 0.5
    rules = trial(FakeGrader(1, set_up_error=StartError("No disk.")), task)
    assert (await rules.rule(TURN, "submitted", 1, math.inf))[1] == "setup_failed"
    _, grade = await rules.finish("setup_failed")
    assert grade.reward == 1 and grade.output.endswith("No disk.")
