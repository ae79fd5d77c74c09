"""Running one of the policy's commands and turning its result into an observation, for text mode and tool mode."""

from llenvs_ray.core.params import EnvParams
from llenvs_ray.sandbox.output import MAX_CHARS, CommandResult, truncate_middle
from llenvs_ray.sandbox.sandbox import Sandbox

MAX_COMMAND_BYTES = 4 * 2**20


def observation_limit(params: EnvParams) -> int:
    return min(params.max_observation_chars or MAX_CHARS, MAX_CHARS)


async def run_command(sandbox: Sandbox, command: str, timeout: float) -> tuple[str, int | None]:
    """Return the observation and the exit code, which is None if the command timed out."""
    limit = observation_limit(sandbox.prepared.params)
    if "\0" in command:
        result = CommandResult("", 2, "A command cannot hold a NUL character. Nothing was run.")
    elif len(command.encode()) > MAX_COMMAND_BYTES:
        result = CommandResult("", 2, f"A command can be {MAX_COMMAND_BYTES} bytes at most. Nothing was run.")
    else:
        result = await sandbox.run(command, timeout, limit)
    return format_observation(result, timeout, limit), result.exit_code


def format_observation(result: CommandResult, timeout: float, limit: int) -> str:
    text, notes = result.text, [f"[{result.note}]"] if result.note else []
    if result.exit_code is None:
        text = text if text.strip() else "[No output]"
        notes.insert(0, f"[Command timed out after {round(timeout, 2):g} s and was stopped]")
    elif not text.strip() and not notes:
        text = (
            f"[exit code: {code}]" if (code := result.exit_code) else "[Command completed successfully with no output]"
        )
    return truncate_middle("\n".join(filter(None, [text, *notes])), limit)
