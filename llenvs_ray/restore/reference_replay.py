"""A record for a state that has none: the fingerprint of an independent replay, with which other replays must agree.

It is kept on this node for as long as the runtime is open, so a state is replayed once more, and not twice as often.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict

from llenvs_ray.core.files import publish, staged
from llenvs_ray.core.records import Fingerprint, Turn
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.replay_cache import history_ids
from llenvs_ray.restore.saving import save
from llenvs_ray.sandbox.prepared_task import PreparedTask

_APART_SECONDS = 1
"""Two replays within one second would agree on a time that a step wrote, which the original cannot have."""


async def reference_fingerprint(
    prepared: PreparedTask, prefix: Sequence[Turn], replay: Callable[[], Awaitable[Episode]]
) -> Fingerprint | None:
    """`replay` brings a new container to the end of `prefix`. Returns once the replay to be checked may begin."""
    file = prepared.runtime.scratch / "witnesses" / history_ids(prepared, prefix)[-1]
    if not file.exists():
        episode = await replay()
        try:
            found = (await save(episode, None, "replay")).fingerprint
        finally:
            await episode.sandbox.close()
        if found is None:
            return None
        file.parent.mkdir(exist_ok=True)
        with staged(file.parent) as draft:
            draft.write_text(json.dumps(asdict(found)))
            if not file.exists():
                publish(draft, file)
    ended, record = file.stat().st_mtime, json.loads(file.read_text())
    await asyncio.sleep(min(ended + _APART_SECONDS - time.time(), _APART_SECONDS))
    return Fingerprint.from_dict(record)
