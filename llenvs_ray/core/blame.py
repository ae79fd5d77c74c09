"""Decides who is to blame when a rollout goes wrong. The functions here only judge evidence, and do no I/O.

| Blame | Consequence |
|---|---|
| `policy` | The rollout is scored: by its verifier if that still works, and otherwise with reward 0. |
| `machine` | The rollout is retried if that can help. Otherwise it is stored as an error row that values leave out. |
| `unclear` | The rollout is stored as an error row, which counts as 0 for a lower bound and 1 for an upper bound. |

A control is a fresh container of the same task in which no policy has acted. If an operation fails in the rollout's
container but works in the control, the policy broke it. Starting a control takes time, so the caller first asks without
one, and runs the control only if the answer is `unclear`.
"""

from typing import Literal, NamedTuple

type Blame = Literal["policy", "machine", "unclear"]
type ContainerStatus = Literal["running", "broken", "exited", "lost"]
"""A `broken` container is running but cannot start a process. An `exited` one was ended from inside, and a `lost` one
was stopped or removed from outside."""
type StopCause = Literal["container", "channel", "crowded_out"]
"""Why the engine's process inside a container cannot run.

`container` means that the whole container is stopped or frozen, `channel` that a signal has stopped only the engine's
process, and `crowded_out` that other processes have used up the container's limits.
"""

_DOMINANT_FRACTION = 0.75
"""A rollout caused a shortage if it held at least this fraction of what was in use."""
_FAIR_FRACTION = 1 / 8
"""A rollout may fairly use this fraction of its node's capacity, or its task's allowance if that is less."""


class ResourceShare(NamedTuple):
    """How much one rollout used of a resource that its node ran short of: bytes of disk, inodes or memory."""

    held: int
    """The amount that the rollout's containers held."""
    taken: int
    """The total amount in use, out of what the node had free for rollouts."""
    allowance: int
    """The amount that the rollout's task is allowed to need."""
    capacity: int
    """The amount that the node has when nothing is in use."""


def for_unresponsive_container(
    status: ContainerStatus, stopped: StopCause | None, *, control_answers: bool = False
) -> Blame:
    """Assign the blame for a container that does not answer.

    Nothing inside a container can stop, freeze or kill its first process, so those cases are never the policy's fault.
    """
    if status == "lost" or stopped == "container":
        return "machine"
    return "policy" if status != "running" or stopped or control_answers else "unclear"


def for_missing_reward(*, starved: bool, control_is_graded: bool = False) -> Blame:
    """Assign the blame for a verifier that gave no reward.

    `starved` means that the policy had used up the memory or disk that the verifier needs.
    """
    return "policy" if starved or control_is_graded else "unclear"


def for_shortage(share: ResourceShare) -> Blame:
    """Assign the blame for a rollout that ran while its node was short of disk, inodes or memory.

    The rollout is the cause if it held most of what was in use, because it would then have run short even when alone.
    But if it held no more than a task may fairly need, the node is too small or was nearly full already.
    """
    if not share.held or share.held < _DOMINANT_FRACTION * share.taken:
        return "machine"
    return "policy" if share.held > min(share.allowance, _FAIR_FRACTION * share.capacity) else "unclear"


def for_memory_kill(share: ResourceShare, *, at_own_limit: bool, files_take_memory: bool = False) -> Blame:
    """Assign the blame for a container that may have lost a process to the kernel's out-of-memory killer.

    `files_take_memory` means that its files counted against its memory, which they would not on a node with a disk.
    """
    if files_take_memory:
        return "unclear"
    return "policy" if at_own_limit else for_shortage(share)
