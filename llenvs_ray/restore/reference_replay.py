"""Gives a fingerprint to a state that was saved without one, by replaying it once more.

Every other replay of the state must then agree with this reference. The node keeps the most recent references on its
scratch disk, so a state costs one extra replay, and not one for each rollout.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from llenvs_ray.core.files import publish, staged
from llenvs_ray.core.records import Turn
from llenvs_ray.core.states import Fingerprint, Restore
from llenvs_ray.restore.replay_cache import history_ids
from llenvs_ray.restore.saving import Checkpointer
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox

_APART_SECONDS = 1
"""Two replays within one second would agree on a time that a step wrote, although the original has another."""
_SLOT_DIGITS = 4
"""A reference is filed under the first digits of its id, and replaces any other there. That bounds their number."""


async def reference_fingerprint(
    prepared: PreparedTask, prefix: Sequence[Turn], replay: Callable[[], Awaitable[tuple[Sandbox, Restore]]]
) -> Fingerprint | None:
    """`replay` brings a new container to the end of `prefix`. This returns once the replay to be checked may begin."""
    history_id = history_ids(prepared, prefix)[-1]
    file = prepared.runtime.scratch / "reference-replays" / history_id[:_SLOT_DIGITS]

    def stored() -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            found: dict[str, Any] = json.loads(file.read_text())
            return found if found["history_id"] == history_id else None
        return None

    if not (record := stored()):
        sandbox, _ = await replay()
        try:
            found = (await Checkpointer(sandbox).save(len(prefix), None, "replay")).fingerprint
        finally:
            await sandbox.close()
        if found is None:
            return None
        if not (record := stored()):  # Another rollout of the same state may have been quicker.
            record = {"history_id": history_id, "ended": time.time(), "fingerprint": asdict(found)}
            file.parent.mkdir(exist_ok=True)
            with staged(file.parent) as draft:
                draft.write_text(json.dumps(record))
                publish(draft, file)
    await asyncio.sleep(min(record["ended"] + _APART_SECONDS - time.time(), _APART_SECONDS))
    return Fingerprint.from_dict(record["fingerprint"])
