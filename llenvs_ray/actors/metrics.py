"""Throughput and latency, for Ray to export to Prometheus."""

from collections.abc import Sequence

from llenvs_ray.actors.events import AttemptFinished, AttemptLost, Event, StateSaved
from llenvs_ray.core.records import Turn
from llenvs_ray.core.rollouts import Rollout
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.request import AttemptResult

_SECONDS = [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10000]


class Metrics:
    def __init__(self) -> None:
        from ray.util.metrics import Counter, Gauge, Histogram

        self.running = Gauge("llenvs_running_rollouts", "Rollouts in a container now.")
        self._attempts = Counter("llenvs_attempts", "Finished attempts at a rollout.", ("outcome",))
        self._rollouts = Histogram("llenvs_rollout_seconds", "From a rollout's start to its end.", _SECONDS)
        self._commands = Histogram("llenvs_command_seconds", "A step's time in its container.", _SECONDS)
        self._waits = Histogram("llenvs_policy_seconds", "A step's wait for its action.", _SECONDS)

    def count(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case StateSaved(_, SavedState(turn=Turn() as turn)):
                    self._step(turn)
                case AttemptLost(_, error):
                    self._attempts.inc(tags={"outcome": error.code})
                case AttemptFinished(_, AttemptResult(Rollout() as rollout)):
                    self._attempts.inc(tags={"outcome": rollout.error or "ok"})
                    self._rollouts.observe(rollout.seconds)
                    for turn in rollout.turns:
                        self._step(turn)

    def _step(self, turn: Turn) -> None:
        self._commands.observe(turn.seconds)
        self._waits.observe(turn.wait_seconds)
