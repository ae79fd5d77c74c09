"""Calls an OCI runtime: runc or runsc. A detached container inherits the call's streams, so errors go to a file."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, watched
from llenvs_ray.runtimes.programs import ENV

_QUIET: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


def call(
    program: Sequence[str],
    action: str,
    arguments: Sequence[str],
    scratch: Path,
    *,
    seconds: float = SHORT_SECONDS,
    progress: Callable[[], object] | None = None,
    variables: Mapping[str, str] | None = None,
    **streams: Any,
) -> None:
    """`program` includes the runtime's global flags. `seconds` and `progress` set the deadline, as for `watched`."""
    with tempfile.NamedTemporaryFile("w+", errors="replace", dir=scratch) as log:
        command = [*program, f"--log={log.name}", "--log-format=json", action, *arguments]
        env = {**ENV, **(variables or {})}
        with (
            subprocess.Popen(command, env=env, umask=0o22, process_group=0, **_QUIET | streams) as process,
            watched(process, f"The runtime's {action}", seconds, progress),
        ):
            status = process.wait()
        if status:
            output = [json.loads(line)["msg"] for line in log if line.startswith("{")]
            raise RuntimeCallError(
                f"The runtime's {action} failed: {output[-1][:400] if output else f'status {status}'}"
            )
