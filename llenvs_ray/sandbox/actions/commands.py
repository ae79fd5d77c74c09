"""Running one of the policy's commands, and saying what came of it. Both modes do that here."""

from llenvs_ray.core.params import EnvParams
from llenvs_ray.sandbox.output import MAX_CHARS, CommandResult, cut
from llenvs_ray.sandbox.sandbox import Sandbox

MAX_COMMAND_BYTES = 4 * 2**20


def observation_limit(params: EnvParams) -> int:
    return min(params.max_observation_chars or MAX_CHARS, MAX_CHARS)


async def run_command(sandbox: Sandbox, command: str, timeout: float) -> tuple[str, int | None]:
    """The observation, and the exit code unless it timed out."""
    limit = observation_limit(sandbox.prepared.params)
    if "\0" in command:
        outcome = CommandResult("", 2, "A command cannot hold a NUL character. Nothing was run.")
    elif len(command.encode()) > MAX_COMMAND_BYTES:
        outcome = CommandResult("", 2, f"A command can be {MAX_COMMAND_BYTES} bytes at most. Nothing was run.")
    else:
        outcome = await sandbox.run(command, timeout, limit)
    return describe(outcome, timeout, limit), outcome.exit_code


def describe(outcome: CommandResult, timeout: float, limit: int) -> str:
    text, notes = outcome.text, [f"[{outcome.note}]"] if outcome.note else []
    if outcome.exit_code is None:
        text = text if text.strip() else "[No output]"
        notes.insert(0, f"[Command timed out after {round(timeout, 2):g} s and was stopped]")
    elif not text.strip() and not notes:
        text = (
            f"[exit code: {code}]" if (code := outcome.exit_code) else "[Command completed successfully with no output]"
        )
    return cut("\n".join(filter(None, [text, *notes])), limit)
