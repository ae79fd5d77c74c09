"""Who is to blame when a rollout goes wrong. Each function here is pure logic over plain evidence.

| Blame | What follows |
|---|---|
| `policy` | The rollout is scored: by its verifier where that still works, and otherwise with reward 0. |
| `machine` | It is played again where that can help, and otherwise stored as an error row that values leave out. |
| `unclear` | It is stored as an error row, which counts as 0 for a lower bound and as 1 for an upper bound. |

A control is a fresh container of the same task, in which no policy has acted. Where a rule needs one, the caller first
asks without it, and runs the control only if the answer is `unclear`.
"""

from typing import Literal, NamedTuple

type Blame = Literal["policy", "machine", "unclear"]
type ContainerStatus = Literal["running", "broken", "exited", "lost"]
"""`broken` runs but can start nothing, `exited` ended from within, and `lost` was stopped or removed from outside."""
type Stopped = Literal["container", "channel", "crowded_out"]
"""Why the engine's process in a container cannot run: the whole container is stopped or frozen, a signal has stopped
that process alone, or a crowd of processes has used up the container's limits."""

_MOST = 0.75
_FAIR_USE = 1 / 8


class Share(NamedTuple):
    """One rollout's part in its node's shortage of bytes, inodes or memory. All fields are in that unit."""

    held: int
    """What its containers held."""
    taken: int
    """What was taken in all, of what the node had free for rollouts."""
    allowance: int
    """What its task may need."""
    capacity: int
    """What the node has when nothing is in use."""


def for_silence(status: ContainerStatus, stopped: Stopped | None, *, control_answers: bool = False) -> Blame:
    """For a container that does not answer.

    Nothing inside a container can stop, freeze or kill its first process, so that is always done from outside.
    """
    if status == "lost" or stopped == "container":
        return "machine"
    return "policy" if status != "running" or stopped or control_answers else "unclear"


def for_missing_reward(*, starved: bool, control_is_graded: bool = False) -> Blame:
    """For a verifier that gave no reward. It is `starved` if the policy had used up the memory or the disk it needs."""
    return "policy" if starved or control_is_graded else "unclear"


def for_shortage(share: Share) -> Blame:
    """For a rollout that ran while its node was short of something.

    It is the cause if it held most of what was taken, because it would then have run short on its own too. If that is
    still no more than a task may fairly need, the node is too small or was nearly full already.
    """
    if not share.held or share.held < _MOST * share.taken:
        return "machine"
    return "policy" if share.held > min(share.allowance, _FAIR_USE * share.capacity) else "unclear"


def for_memory_kill(share: Share, *, at_own_limit: bool) -> Blame:
    """For a container that may have lost a process to the kernel's out-of-memory killer."""
    return "policy" if at_own_limit else for_shortage(share)
