"""Work on its way to an actor. What rollouts share is pickled once for a run, and an actor remembers its stages.

Every parcel is whole, so neither side has to know what the other still remembers.
"""

import pickle
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from llenvs_ray.actors.messages import Work
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.sandbox.prepared_task import PreparedTask

_REMEMBERED = 256
_PIECE_BYTES = 96_000
"""Ray sends a larger argument through its object store, which costs more than the call."""


class Packer:
    def __init__(self) -> None:
        self._sealed: dict[int, tuple[bytes, object]] = {}

    def pack(self, works: Sequence[Work], runtimes: Mapping[str, Runtime]) -> list[bytes]:
        """A parcel, in pieces. `runtimes` are those of the actor's node."""
        parcel = pickle.dumps((self._shared(runtimes), [self._fields(work) for work in works]))
        return [parcel[start : start + _PIECE_BYTES] for start in range(0, len(parcel), _PIECE_BYTES)]

    def _fields(self, work: Work) -> dict[str, object]:
        shared = {name: self._shared(getattr(work, name)) for name in ("prepared", "policy", "store")}
        return vars(work) | shared | {"restorer": work.restorer and _seal(work.restorer)}

    def _shared(self, part: object) -> bytes:
        if id(part) not in self._sealed:
            self._sealed[id(part)] = _seal(part), part  # Holding it keeps its id from being given to another.
        return self._sealed[id(part)][0]


def unpack(pieces: Sequence[bytes], owner: str) -> list[Work]:
    """With the node's runtimes, which start containers in the name of `owner`."""
    runtimes, batch = pickle.loads(b"".join(pieces))
    for fields in batch:
        fields["prepared"], fields["store"] = _stage(fields["prepared"], runtimes, owner), _remembered(fields["store"])
        # The user's code may change what these hold, so each rollout has its own.
        fields["policy"] = pickle.loads(fields["policy"])
        fields["restorer"] = fields["restorer"] and pickle.loads(fields["restorer"])
    return [Work(**fields) for fields in batch]


def _seal(part: object) -> bytes:
    """Ray's pickler is slower than Python's, and also takes the user's lambdas and local classes."""
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(part))  # type: ignore[no-untyped-call]


@lru_cache(_REMEMBERED)
def _remembered(sealed: bytes) -> Any:
    return pickle.loads(sealed)


@lru_cache(_REMEMBERED)
def _stage(sealed: bytes, runtimes: bytes, owner: str) -> PreparedTask:
    prepared: PreparedTask = pickle.loads(sealed)
    return prepared.with_runtime(_remembered(runtimes)[prepared.params.environment_type].owned_by(owner))
