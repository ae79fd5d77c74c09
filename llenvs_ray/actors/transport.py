"""Sends requests to a worker without repeating what it has already.

A worker caches tasks, settings and states, and a request names them by id. So a long prefix travels once, however many
rollouts start from it. The sender keeps an index of each worker's cache and says what to evict, which bounds the cache
and means that no lookup can miss. Messages must arrive in the order in which they were packed.
"""

import itertools
import pickle
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llenvs_ray.actors.events import Assignment, RequestFailed
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.states import SavedState
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.sandbox.prepared_task import PreparedTask

WORKER_CACHE_BYTES = 32 * 2**20
"""How much a worker caches, measured in pickled form."""
_PIECE_BYTES = 96_000
"""Ray sends a larger argument through its object store, which costs more than the call."""

type _Key = int | str
"""A shared object has a number, and a state has the result of `_state_key`."""


class _Message(NamedTuple):
    objects: list[tuple[int, bytes]]
    states: list[tuple[str, str | None, bytes]]
    """Each comes with its own key and its parent's, and after its parent."""
    assignments: list[tuple[int, int, type, dict[str, Any]]]
    """The ticket, the attempt, and the request's class and fields, with keys in place of what is cached."""
    evicted: list[_Key]


class SharedPickles:
    """Pickles each shared object once for all workers, and forgets it when its owner drops it."""

    def __init__(self) -> None:
        self._by_identity: dict[int, tuple[int, bytes]] = {}
        self._numbers = itertools.count()

    def of(self, shared: object) -> tuple[int, bytes]:
        if id(shared) not in self._by_identity:
            self._by_identity[id(shared)] = next(self._numbers), pickle_user_code(shared)
            weakref.finalize(shared, self._by_identity.pop, id(shared))
        return self._by_identity[id(shared)]


class Packer:
    """The sending end, for one worker."""

    def __init__(self, pickles: SharedPickles, capacity_bytes: int = WORKER_CACHE_BYTES) -> None:
        self._pickles, self._room = pickles, capacity_bytes
        self._sizes = OrderedDict[_Key, int]()
        """The worker's cache, least recently used first."""

    def pack(self, assignments: Sequence[Assignment]) -> tuple[list[bytes], list[RequestFailed]]:
        """Return a message in pieces, and a failure for each request that cannot be sent."""
        message, failures = _Message([], [], [], []), []
        for ticket, attempt, request in assignments:
            try:
                keys = {name: self._add_object(getattr(request, name), message) for name in request.SHARED_FIELDS}
            except Exception as error:  # Pickling runs the user's code.
                failures.append(RequestFailed(ticket, _not_transferable(error)))
            else:
                start = request.start and self._add_state(request.prepared, request.start, message)
                message.assignments.append((ticket, attempt, type(request), vars(request) | keys | {"start": start}))
        while self._room < 0:
            key, size = self._sizes.popitem(last=False)
            self._room += size
            message.evicted.append(key)
        whole = pickle.dumps(message)
        return [whole[start : start + _PIECE_BYTES] for start in range(0, len(whole), _PIECE_BYTES)], failures

    def _add_object(self, shared: object, message: _Message) -> int:
        number, pickled = self._pickles.of(shared)
        if number not in self._sizes:
            message.objects.append((number, pickled))
            self._record(number, pickled)
        self._sizes.move_to_end(number)
        return number

    def _add_state(self, prepared: PreparedTask, start: SavedState, message: _Message) -> str:
        path = start.path
        keys = [_state_key(prepared, state) for state in path]
        for state, key, parent_key in zip(path, keys, [None, *keys], strict=False):
            if key not in self._sizes:
                pickled = pickle.dumps((state.key, state.turn, state.checkpoint))
                message.states.append((key, parent_key, pickled))
                self._record(key, pickled)
        for key in reversed(keys):  # A state holds on to its ancestors, so they are evicted after it.
            self._sizes.move_to_end(key)
        return keys[-1]

    def _record(self, key: _Key, pickled: bytes) -> None:
        self._sizes[key] = len(pickled)
        self._room -= len(pickled)


class Unpacker:
    """The receiving end, in a worker. It moves each task onto the runtimes of the worker's node."""

    def __init__(self, runtimes: Mapping[str, Runtime]) -> None:
        self._runtimes = runtimes
        self.cache: dict[_Key, Any] = {}

    def unpack(self, pieces: Sequence[bytes]) -> list[Assignment | RequestFailed]:
        message: _Message = pickle.loads(b"".join(pieces))
        for number, pickled in message.objects:
            self.cache[number] = self._load(pickled)
        for key, parent_key, pickled in message.states:
            state_key, turn, checkpoint = pickle.loads(pickled)
            self.cache[key] = SavedState(state_key, self.cache[parent_key] if parent_key else None, turn, checkpoint)
        unpacked = [self._assignment(*each) for each in message.assignments]
        for evicted in message.evicted:
            del self.cache[evicted]
        return unpacked

    def _load(self, pickled: bytes) -> object:
        try:
            shared = pickle.loads(pickled)
        except Exception as error:  # Unpickling imports the user's modules.
            return _not_transferable(error)
        return shared.with_runtime(self._runtimes[shared.runtime_name]) if isinstance(shared, PreparedTask) else shared

    def _assignment(self, ticket: int, attempt: int, kind: Any, fields: dict[str, Any]) -> Assignment | RequestFailed:
        for name in kind.SHARED_FIELDS:
            fields[name] = self.cache[fields[name]]
            if isinstance(fields[name], JobError):
                return RequestFailed(ticket, fields[name])
        fields["start"] = fields["start"] and self.cache[fields["start"]]
        return Assignment(ticket, attempt, kind(**fields))


def pickle_user_code(value: object) -> bytes:
    """Ray's pickler is slower than Python's, but also takes lambdas and local classes."""
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(value))  # type: ignore[no-untyped-call]


def _state_key(prepared: PreparedTask, state: SavedState) -> str:
    """A task that starts over under gVisor saves states with the same ids as before, but with other checkpoints."""
    return f"{state.key.state_id} moved" if prepared.moved_from else state.key.state_id


def _not_transferable(error: Exception) -> JobError:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    return JobError(f"A function or object of yours cannot be pickled for an actor: {cause}")
