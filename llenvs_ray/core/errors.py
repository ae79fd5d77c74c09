"""Every failure that the engine names. The class decides who is blamed, and so what happens next."""

from llenvs_ray.core.blame import Blame


class LlenvsError(Exception):
    """A failure whose message is fit to show without a traceback."""


class JobError(LlenvsError, ValueError):
    """The job or an argument is wrong, and the user must change it. Stops a run."""


class MachineError(LlenvsError):
    """This machine cannot go on. Stops a run, so that pending rollouts stay pending and do not become error rows."""


class TokenCapError(LlenvsError):
    """The job has used its tokens. Stops a run, because a rollout that was cut short would bias its value."""


class RolloutError(LlenvsError):
    """One rollout failed. Stored as an error row with `code` as its cause, never as a reward."""

    code = "internal"
    blame: Blame = "unclear"
    """`machine` only where the policy's actions cannot have caused it."""
    retry = False
    """Only a failure that the policy cannot have caused is retried. Sampling the others again would bias values."""


class TaskError(RolloutError):
    """The task cannot be loaded, or asks for something that the engine cannot give."""

    code = "task_invalid"
    blame = "machine"


class BuildError(RolloutError):
    code = "build_failed"
    blame = "machine"


class StartError(RolloutError):
    """The container did not start, or did not become healthy."""

    code = "start_failed"
    blame = "machine"
    retry = True


class RuntimeCallError(RolloutError):
    """The container runtime refused a request."""

    code = "runtime_failed"
    blame = "machine"
    retry = True


class ContainerLostError(RolloutError):
    """The container was stopped or removed from outside."""

    code = "container_lost"
    blame = "machine"
    retry = True


class ContainerUnreachableError(RolloutError):
    """The container runs but does not answer, and either side may be to blame."""

    code = "container_unreachable"


class ActorLostError(RolloutError):
    code = "actor_lost"
    blame = "machine"
    retry = True


class NodeLostError(RolloutError):
    code = "node_lost"
    blame = "machine"
    retry = True


class DiskFullError(RolloutError):
    """The node's scratch disk ran out of bytes or inodes, and this rollout was not found to be the cause."""

    code = "disk_full"
    retry = True


class OutOfMemoryError(RolloutError):
    """The node's kernel killed a process for want of memory, and this rollout was not found to be the cause."""

    code = "out_of_memory"
    retry = True


class SuspendedError(RolloutError):
    """The engine was stopped for a while, and the rollout's time limits ran on."""

    code = "suspended"
    blame = "machine"
    retry = True


class SetAsideError(RolloutError):
    """Not played, because the task's rollouts keep failing."""

    code = "task_set_aside"
    blame = "machine"


class SnapshotError(RolloutError):
    """A snapshot cannot be taken or used. Callers fall back to replay and record the message."""

    code = "snapshot_failed"
    blame = "machine"


class RestoreError(RolloutError):
    """A replay ended before it reached its state."""

    code = "restore_failed"
    blame = "machine"
    retry = True


class UnfaithfulRestoreError(RolloutError):
    """The restored container is not known to equal the saved state, so a reward from it could be another state's."""

    code = "restore_unfaithful"
    blame = "machine"


class NeverActedError(RolloutError):
    """The time or the context was used up before the policy's first action, so the rollout says nothing about it."""

    code = "never_acted"
    blame = "machine"


class ModelError(RolloutError):
    code = "model_failed"
    blame: Blame = "machine"
    retry = True


class ConversationRefusedError(ModelError):
    """The server refuses what the conversation holds. The policy's own actions may have put that there."""

    blame = "unclear"
    retry = False


class ModelUnreachableError(RolloutError):
    """No server came back in time. A job then starts no more rollouts."""

    code = "model_unreachable"
    blame = "machine"


class PolicyError(RolloutError):
    """The user's class, or an agent of Harbor's, raised."""

    code = "policy_failed"


class ExposureError(RolloutError):
    """The tests could not be kept from a policy that was to go on."""

    code = "grading_not_hidden"


class VerifierError(RolloutError):
    """The verifier gave no usable reward, and no control shows that the policy is to blame.

    It carries whatever the verifier did give.
    """

    code = "verifier_failed"

    def __init__(self, message: str, output: str | None = None, rewards: dict[str, float] | None = None) -> None:
        super().__init__(message)
        self.output = output
        self.rewards = rewards


class HookError(RolloutError):
    """The user's extractor, extra reward or restore function failed."""

    code = "hook_failed"


class ContainerDestroyedError(RolloutError):
    """The container can run nothing more. An episode turns this into reward 0 when an action caused it."""

    code = "container_destroyed"


class ContextOverflowError(LlenvsError):
    """The conversation outgrew the model. An outcome of the policy: the episode ends and is graded."""


SHORTAGES = (DiskFullError.code, OutOfMemoryError.code)
DISTURBANCES = (*SHORTAGES, SuspendedError.code)
"""The causes for which a rollout is played again without using up one of its attempts."""


def causes() -> set[str]:
    """The codes that an error row can have."""
    return set(_by_code())


def blame_for(code: str) -> Blame:
    """The blame for an error row that has only its code, as in a dataset of format 1."""
    return _by_code().get(code, RolloutError).blame


def _by_code() -> dict[str, type[RolloutError]]:
    return {kind.code: kind for kind in RolloutError.__subclasses__()} | {RolloutError.code: RolloutError}
