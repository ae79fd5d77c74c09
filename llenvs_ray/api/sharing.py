"""Lets the environments and runners of a process share runtimes and Ray, which close with their last user."""

import atexit
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from llenvs_ray.core.params import MACHINE_PARAMS, EnvParams
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import open_runtime

_lock = threading.RLock()
_open: dict[Hashable, tuple[Any, ExitStack]] = {}
_holders: Counter[Hashable] = Counter()


@contextmanager
def shared[T](key: Hashable, opener: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """The first holder of `key` opens it, and the last one closes it."""
    with _lock:
        if key not in _open:
            stack = ExitStack()
            _open[key] = stack.enter_context(opener()), stack
        _holders[key] += 1
    try:
        yield _open[key][0]
    finally:
        with _lock:
            _holders[key] -= 1
            if not _holders[key]:
                _open.pop(key)[1].close()


def shared_runtime(params: EnvParams) -> AbstractContextManager[Runtime]:
    settings = params.model_dump_json(include={"environment_type", *MACHINE_PARAMS} - {"setup_script"})
    return shared((settings, params.shared_images, id(params.env_factory)), lambda: open_runtime(params))


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Call `close`, which must not refer to `owner`, when that is dropped or the program ends."""

    def at_exit() -> None:
        with suppress(RuntimeError):  # No thread can start at exit. The node daemon then clears up.
            close()

    def when_dropped() -> None:
        atexit.unregister(at_exit)
        threading.Thread(target=at_exit).start()  # The collector may run on the loop that `close` waits for.

    atexit.register(at_exit)
    weakref.finalize(owner, when_dropped).atexit = False
