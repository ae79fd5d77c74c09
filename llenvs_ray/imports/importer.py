"""Writes trajectories as a dataset for `branch.from`, whose job replays them to save their states."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from harbor.models.trajectories import Trajectory
from harbor.models.trial.result import TrialResult

from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.files import new_output
from llenvs_ray.core.ids import digest
from llenvs_ray.core.params import MAX_STEPS
from llenvs_ray.core.policy_config import HarborAgentConfig
from llenvs_ray.core.records import (
    Checkpoint,
    Restore,
    Rollout,
    RolloutSpec,
    SavedState,
    StopReason,
    TaskKey,
    Turn,
    reward_under,
)
from llenvs_ray.dataset import manifest, tables
from llenvs_ray.dataset.folder import IMPORTS, Folder
from llenvs_ray.dataset.tables import Row
from llenvs_ray.imports.documents import documents, find, trial_result
from llenvs_ray.imports.matching import Matcher
from llenvs_ray.imports.turns import Transcript, parser_of
from llenvs_ray.policies.conversation import PromptFormat
from llenvs_ray.tasks.task import Task

_BATCH_BYTES = 32 * 2**20
_MARK = Checkpoint(Restore("replay", None, "it was imported, and has nothing to check a replay against"))


class Importer:
    def __init__(self, tasks: Sequence[Task], mode: str | None, say: Callable[[str], None]) -> None:
        """`mode` is the `text_exec_mode` of trajectories that do not show theirs."""
        self._matcher, self._asked_mode, self._say = Matcher(tasks), mode, say
        self.mode: str | None = None
        self.n_states = self.n_refused = 0
        self.counts: Counter[TaskKey] = Counter()
        self._tasks: dict[TaskKey, Task] = {}
        self._styles: set[PromptFormat] = set()
        self._files: dict[str, str] = {}
        """By the id of the trajectory that each holds."""
        self._pending: dict[str, tuple[list[Row], list[Row]]] = {"states": ([], []), "rollouts": ([], [])}
        self._pending_bytes = 0

    def write(self, sources: Sequence[Path], output: Path) -> None:
        """A file that cannot be imported is named, and stops no other."""
        files = [file for source in sources for file in find(source)]
        with new_output(output) as path:
            path.mkdir()
            (folder := Folder(path)).prepare("")
            for file in files:
                try:
                    self._add(file)
                except JobError as error:
                    self.n_refused += 1
                    self._say(str(error))
                if self._pending_bytes >= _BATCH_BYTES:
                    self._flush(folder)
            if not self.counts:
                raise JobError("No trajectory could be imported.")
            self._flush(folder)
            for table in tables.DERIVED:
                folder.write(table, f"{table}.parquet", [])
            folder.write_json(IMPORTS, {"files": self._files})
            folder.prepare(self._manifest(output))

    def _add(self, file: Path) -> None:
        parts, result = list(documents(file)), trial_result(file)
        first, transcript = parts[0], Transcript(parts)
        task, turns = self._matcher.task_of(file, first, result), transcript.turns
        if all(turn.invalid_action for turn in turns):
            raise JobError(f"{file} has no action to replay{f': {transcript.cut}' if transcript.cut else ''}.")
        rollout_id = digest("import", task.key, first.to_json_dict())
        if rollout_id in self._files:
            return
        self._check_fits(file, first)
        self._files[rollout_id] = str(file)
        spec = RolloutSpec(
            rollout_id, task.key, _policy(first.agent.name, first.agent.model_name).policy_id, self.counts[task.key]
        )
        self._tasks[task.key] = task
        self.counts[task.key] += 1
        self._pending_bytes += file.stat().st_size
        last = len(turns) - (not transcript.cut)
        ids = [digest("state", rollout_id, step) for step in range(last + 1)]
        states = [
            SavedState(ids[n], task.key, rollout_id, n, ids[n - 1] if n else None, _MARK) for n in range(last + 1)
        ]
        self.n_states += len(states)
        self._pending["states"][0].extend(map(tables.state_row, states))
        for step, turn in enumerate(turns):
            self._pending["states" if step < last else "rollouts"][1].append(tables.step_row(rollout_id, step, turn))
        if transcript.cut:
            self._say(f"{file} is taken only up to its state {last}: {transcript.cut}.")
        else:
            rollout = Rollout(spec, _stop_reason(turns[-1], result), first_step=last, turns=(turns[-1],))
            self._pending["rollouts"][0].append(tables.rollout_row(_with_outcome(rollout, first, result)))

    def _check_fits(self, file: Path, document: Trajectory) -> None:
        prompt_format = PromptFormat(document.agent.name, document.agent.model_name, parser=parser_of(document))
        is_lasting = prompt_format.parser or (document.extra or {}).get("mode") == "tmux_session"
        mode = "tmux_session" if is_lasting else self._asked_mode or "independent_exec"
        if self.mode not in (None, mode) or any(other.parser != prompt_format.parser for other in self._styles):
            raise JobError(f"{file} has another kind of shell or reply than the files before it. Import it apart.")
        self.mode = mode
        self._styles.add(prompt_format)

    def _flush(self, folder: Folder) -> None:
        for table, (rows, steps) in self._pending.items():
            folder.write_batch(table, rows, steps)
        self._pending, self._pending_bytes = {"states": ([], []), "rollouts": ([], [])}, 0

    def _manifest(self, output: Path) -> str:
        prompt_format, *others = self._styles
        prompt_format = PromptFormat("several", parser=prompt_format.parser) if others else prompt_format
        folders = [task.harbor.paths.task_dir for task in self._tasks.values()]
        params = {"dataset_path": folders, "text_exec_mode": self.mode, "max_steps": MAX_STEPS}
        content = {
            "output": output,
            "environment": {"params": params},
            "policy": _policy(prompt_format.agent, prompt_format.model),
        }
        return manifest.manifest_text(Job.model_validate(content), self._tasks.values(), prompt_format)


def _policy(agent: str, model: str | None) -> HarborAgentConfig:
    return HarborAgentConfig(type="harbor", agent=agent, model=model)


def _stop_reason(last: Turn, result: TrialResult | None) -> StopReason:
    if result and result.exception_info and result.exception_info.exception_type == "AgentTimeoutError":
        return "trajectory_timeout"
    return "submitted" if last.action_type == "keystrokes" and json.loads(last.action)["submit"] else "agent_exited"


def _with_outcome(rollout: Rollout, document: Trajectory, result: TrialResult | None) -> Rollout:
    """A trial that failed for another cause than the agent's time has no reward, whatever its verifier said."""
    if result and (failure := result.exception_info) and rollout.stop_reason != "trajectory_timeout":
        return replace(
            rollout, stop_reason="error", error=failure.exception_type, error_message=failure.exception_message
        )
    about = document.extra or {}
    given: Row = about["rewards"] if isinstance(about.get("rewards"), dict) else {"reward": about.get("reward")}
    if result:
        given = (result.verifier_result.rewards if result.verifier_result else None) or {}
    rewards = {
        key: float(value) for key, value in given.items() if isinstance(value, int | float) and math.isfinite(value)
    }
    outcome = None if result else about.get("reward")  # An export's is that of its job's `reward_key`.
    reward = next((value for value in rewards.values() if value == outcome), reward_under(None, rewards))
    return replace(rollout, reward=reward, rewards=rewards or None)
