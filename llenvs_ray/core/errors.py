"""The engine's exceptions. An exception's class decides who is blamed, and whether the rollout is retried."""

from llenvs_ray.core.blame import Blame


class LlenvsError(Exception):
    """A failure whose message can be shown to the user without a traceback."""


class JobError(LlenvsError, ValueError):
    """The job file or an argument is wrong, and the user must change it. This error stops the run."""


class MachineError(LlenvsError):
    """This machine cannot continue.

    This error stops the run, so pending rollouts stay pending instead of becoming error rows.
    """


class TokenCapError(LlenvsError):
    """The job has reached `max_total_tokens`.

    This error stops the run, because grading a rollout that was cut short would bias its state's value.
    """


class RolloutError(LlenvsError):
    """One rollout failed. It is stored as an error row, with `code` as its cause, and never gets a reward."""

    code = "internal"
    blame: Blame = "unclear"
    """A subclass sets this to `machine` only if the policy's actions cannot have caused the failure."""
    retry = False
    """Whether to play the rollout again. Retrying a failure that the policy caused would give it a second chance and
    bias the value."""


class TaskError(RolloutError):
    """The task cannot be loaded, or requires something that the engine cannot provide."""

    code = "task_invalid"
    blame = "machine"


class BuildError(RolloutError):
    """The task's image could not be built."""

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
    """The container is running but does not answer. Either the policy or the machine may be to blame."""

    code = "container_unreachable"


class ActorLostError(RolloutError):
    """The Ray actor that was playing the rollout died."""

    code = "actor_lost"
    blame = "machine"
    retry = True


class NodeLostError(RolloutError):
    """The node on which the rollout was running left the cluster."""

    code = "node_lost"
    blame = "machine"
    retry = True


class DiskFullError(RolloutError):
    """The node's scratch disk ran out of bytes or inodes, and this rollout was not found to be the cause."""

    code = "disk_full"
    retry = True


class OutOfMemoryError(RolloutError):
    """The node's kernel killed a process for lack of memory, and this rollout was not found to be the cause."""

    code = "out_of_memory"
    retry = True


class SuspendedError(RolloutError):
    """The engine's process was suspended for a while, during which the rollout's time limits kept running."""

    code = "suspended"
    blame = "machine"
    retry = True


class OtherUserError(RolloutError):
    """A program wanted a user other than root, which a container cannot have without a subuid range."""

    code = "needs_other_user"


class CancelledRolloutError(RolloutError):
    """Its caller cancelled it or went away. A caller may do that because of how the rollout was going."""

    code = "cancelled"


class SetAsideError(RolloutError):
    """The rollout was not played, because the other rollouts of its task keep failing."""

    code = "task_set_aside"
    blame = "machine"


class SnapshotError(RolloutError):
    """A snapshot cannot be taken or used. Callers fall back to replay and record the message."""

    code = "snapshot_failed"
    blame = "machine"


class DumpRefusedError(SnapshotError):
    """CRIU, or a check of the launcher's, refuses to dump a container's processes or to restore their dump.

    gVisor may be able to, so this error can move the task there. A full quota or a damaged file is no refusal.
    """


class RestoreError(RolloutError):
    """A replay ended before it reached its state."""

    code = "restore_failed"
    blame = "machine"
    retry = True


class UnfaithfulRestoreError(RolloutError):
    """The restored container is not known to equal the saved state, so its reward could belong to a different state."""

    code = "restore_unfaithful"
    blame = "machine"


class NeverActedError(RolloutError):
    """The time or the context ran out before the policy's first action, so the rollout says nothing about it."""

    code = "never_acted"
    blame = "machine"


class ModelError(RolloutError):
    """A request to the model server failed, even after retries."""

    code = "model_failed"
    blame: Blame = "machine"
    retry = True


class ConversationRefusedError(ModelError):
    """The model server rejects the conversation's content, which the policy's own actions may have produced."""

    blame = "unclear"
    retry = False


class ModelUnreachableError(RolloutError):
    """No model server answered within `max_outage_sec`. The job then starts no more rollouts."""

    code = "model_unreachable"
    blame = "machine"


class PolicyError(RolloutError):
    """The user's policy class, or one of Harbor's agents, raised an exception."""

    code = "policy_failed"


class ExposureError(RolloutError):
    """Grading in mid-episode was needed, but the tests could not be hidden from the policy that would continue."""

    code = "grading_not_hidden"


class VerifierError(RolloutError):
    """The verifier gave no usable reward, and no control (see `blame`) shows that the policy is at fault.

    `output` and `rewards` hold whatever the verifier did produce.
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
    """The container cannot run any more commands.

    If the policy's action caused that, the episode ends with reward 0.
    """

    code = "container_destroyed"


class ContextOverflowError(LlenvsError):
    """The conversation no longer fits into the model's context.

    This counts as an outcome of the policy: the episode ends and is graded.
    """


SHORTAGES = (DiskFullError.code, OutOfMemoryError.code)
DISTURBANCES = (*SHORTAGES, SuspendedError.code)
"""The error codes after which a rollout is played again without using up one of its attempts."""


def error_codes() -> set[str]:
    """Return every code that the `error` column of a rollout can hold."""
    return set(_by_code())


def blame_for(code: str) -> Blame:
    """Return the blame for an error code. Datasets of format 1 store only the code, and not the blame."""
    return _by_code().get(code, RolloutError).blame


def _by_code() -> dict[str, type[RolloutError]]:
    return {kind.code: kind for kind in RolloutError.__subclasses__()} | {RolloutError.code: RolloutError}
