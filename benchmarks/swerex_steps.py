"""Runs in SWE-ReX's own virtual environment.

For each line of input, it runs that command and prints its time and output.
"""

import asyncio
import sys
import time

from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
from swerex.runtime.local import LocalRuntime


async def main() -> None:
    runtime = LocalRuntime()
    await runtime.create_session(CreateBashSessionRequest())
    for command in sys.stdin:
        began = time.perf_counter()
        observation = await runtime.run_in_session(BashAction(command=command.strip()))
        print(time.perf_counter() - began, observation.output.strip(), flush=True)
    await runtime.close()


asyncio.run(main())
