"""States as a function of turns, so that a live step, a job and a runner all show a history alike."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.records import Mark, Restore, Risk, StopReason, Turn
from llenvs_ray.env.outcome import Grade
from llenvs_ray.env.state import (
    Action,
    HarborHidden,
    HarborSnapshotRef,
    Observation,
    ObservationContent,
    State,
    StateMetadata,
)
from llenvs_ray.env.tool_calls import as_openai_calls, calls_in, calls_to_text, tool_definitions
from llenvs_ray.tasks.task import Task

type Ending = tuple[StopReason, Grade]


def part_at(turns: Sequence[Turn]) -> tuple[int, int]:
    """The part of the task that follows these turns, and the step at which it began."""
    starts = [step for step, turn in enumerate(turns, 1) if turn.sequel == "next_task_step"]
    return len(starts), max(starts, default=0)


def conversation_at(task: Task, turns: Sequence[Turn]) -> tuple[str, int]:
    """The instruction of the conversation that follows these turns, and the step at which it began."""
    start = max((step for step, turn in enumerate(turns, 1) if turn.restarts), default=0)
    return (turns[start - 1].notice or "") if start else task.instruction, start


def first_state(task: Task, params: EnvParams) -> State:
    hidden = HarborHidden(
        task_index=task.index,
        task_name=task.key.name,
        task_checksum=task.key.checksum,
        mode=params.mode,
        instruction=task.instruction,
        difficulty=task.difficulty,
        recommended_timeout_sec=task.parts[0].agent_timeout,
    )
    tools = tool_definitions() if params.tool_mode else ()
    observation = Observation(task.instruction, ObservationContent(task.instruction), available_tools=tools)
    return State(observation, hidden, StateMetadata(0, False, _task_info(hidden)))


def after(state: State, turn: Turn, ending: Ending | None = None) -> State:
    before, seen = state.hidden, state.observation
    hidden = replace(
        before,
        episode_step=before.episode_step + 1,
        last_action=turn.action,
        trajectory=before.trajectory if turn.invalid_action else (*before.trajectory, turn.action),
        turns=(*before.turns, turn),
        snapshot_ref=None,
        fingerprint=None,
        fs_restore_risk_now=False,
        fs_restore_risk_reasons=(),
    )
    observation = replace(
        seen,
        state=ObservationContent(turn.shown),
        messages=seen.messages + messages_of(turn),
        tool_results=turn.tool_results,
    )
    if turn.restarts:
        prompt = turn.notice or ""
        observation = Observation(prompt, ObservationContent(prompt), available_tools=seen.available_tools)
    info = _task_info(hidden) | {"exit_code": turn.exit_code, "invalid_action_format": turn.invalid_action}
    if turn.extraction:
        info["extraction_metadata"] = json.loads(turn.extraction)
    if turn.check:
        info |= {"process_reward": turn.check.reward, "graded_on": turn.check.graded_on}
    if turn.sequel:
        info["sequel"] = turn.sequel
    if ending:
        reason, grade = ending
        info |= {
            "stop_reason": reason,
            "reward": grade.reward,
            "rewards": grade.rewards,
            "verifier_output": grade.output,
        }
    return State(observation, hidden, StateMetadata(hidden.episode_step, bool(ending), info))


def marked(state: State, mark: Mark, params: EnvParams) -> State:
    """With its fingerprint, its risks where they were asked for, and its snapshot or the reason why it has none."""
    way, hidden = mark.restore, replace(state.hidden, fingerprint=mark.fingerprint)
    if params.runtime_probing and (risk := mark.risk):
        hidden = replace(
            hidden,
            fs_restore_risk_now=bool(risk.reasons),
            fs_restore_risk_reasons=risk.reasons,
            fs_restore_risk_ever=risk.ever,
            probe_baseline=risk.baseline,
        )
    if mark.snapshot_id:
        ref = HarborSnapshotRef(snapshot_id=mark.snapshot_id, step=mark.snapshot_step, **asdict(way))
        hidden = replace(hidden, snapshot_ref=ref)
    state = replace(state, hidden=hidden)
    return with_info(state, snapshot_error=way.reason) if way.reason and not mark.is_snapshot else state


def mark_of(state: State) -> Mark:
    hidden, ref, risk = state.hidden, state.hidden.snapshot_ref, None
    if hidden.probe_baseline is not None:
        risk = Risk(hidden.fs_restore_risk_reasons, hidden.fs_restore_risk_ever, hidden.probe_baseline)
    if not ref:
        return Mark(Restore("replay", None), fingerprint=hidden.fingerprint, risk=risk)
    return Mark(Restore(ref.method, ref.faithful, ref.reason), ref.snapshot_id, ref.step, hidden.fingerprint, risk)


def with_info(state: State, **info: object) -> State:
    return replace(state, metadata=replace(state.metadata, info=state.metadata.info | info))


def action_as_text(action: Action, params: EnvParams) -> tuple[str, str | None]:
    """The action and the reply that an episode takes."""
    if isinstance(action, Action) and isinstance(action.text, str | None):
        if params.tool_mode:
            return calls_to_text(action.tool_calls), action.text
        if action.tool_calls:
            raise JobError("Tool calls need get_environment(tool_mode=True).")
        if action.text is not None:
            return action.text, None
    shape = "Action(tool_calls=(ToolCall(...),))" if params.tool_mode else 'Action(text="ls")'
    raise JobError(f"An action looks like {shape}, but got {action!r:.200}.")


def action_of(turn: Turn, params: EnvParams) -> Action:
    return Action(turn.reply, calls_in(turn.action)) if params.tool_mode else Action(turn.reply or turn.action)


def _task_info(hidden: HarborHidden) -> dict[str, Any]:
    names = ("task_index", "task_name", "difficulty", "recommended_timeout_sec")
    return {name: getattr(hidden, name) for name in names}


def messages_of(turn: Turn) -> tuple[dict[str, Any], ...]:
    """Both sides of a turn, as OpenAI chat messages."""
    if not turn.tool_results:
        said = (turn.reply or "") if turn.action_type == "tool_calls" else turn.said
        return {"role": "assistant", "content": said}, {"role": "user", "content": turn.shown}
    calls = as_openai_calls(turn.action)
    results = [
        {"role": "tool", "tool_call_id": result.call_id, "content": result.output} for result in turn.tool_results
    ]
    notice = [{"role": "user", "content": turn.notice}] if turn.notice else []
    return {"role": "assistant", "content": turn.reply, "tool_calls": calls}, *results, *notice
