"""Builds what Terminus-2 is told about its container: the screen, the MCP servers and the skills."""

from contextlib import suppress
from xml.etree import ElementTree

import yaml

from llenvs_ray.core.bounded_yaml import BoundedLoader
from llenvs_ray.core.errors import ContainerDestroyedError
from llenvs_ray.core.files import script_text
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.sandbox.actions.extraction import storable
from llenvs_ray.sandbox.output import CommandResult
from llenvs_ray.sandbox.terminal import WHOLE_SCREEN_HEADER
from llenvs_ray.sandbox.tmux import TmuxShell
from llenvs_ray.tasks.harbor_internals import terminus_prompt, terminus_template

_MAX_OUTPUT_BYTES = 10_000


async def first_prompt(policy_input: PolicyInput, reply_format: str, instruction: str) -> str:
    """Build the prompt that opens a conversation, from the instruction and the current screen."""
    additions = _describe_mcp_servers(policy_input) + await _describe_skills(policy_input)
    return terminus_template(reply_format).format(
        instruction=instruction + additions,
        terminal_state=truncate_output(WHOLE_SCREEN_HEADER + await capture_screen(policy_input)),
    )


async def capture_screen(policy_input: PolicyInput) -> str:
    """Return the text on the terminal's screen, or an empty string if the container has been destroyed."""
    assert policy_input.idle_sandbox is not None
    sandbox = await policy_input.idle_sandbox()
    shell = sandbox.shell

    async def capture() -> CommandResult:
        assert isinstance(shell, TmuxShell)
        return CommandResult(await shell.terminal.screen(), 0)

    with suppress(ContainerDestroyedError):  # The next step detects that, and ends the episode.
        return (await sandbox.with_reconnect(capture)).text
    return ""


def truncate_output(output: str) -> str:
    """Cut the middle out of a long output, with the limit and the wording of Harbor's agent."""
    if len(content := output.encode()) <= _MAX_OUTPUT_BYTES:
        return output
    half = _MAX_OUTPUT_BYTES // 2
    head, tail = content[:half].decode(errors="ignore"), content[-half:].decode(errors="ignore")
    omitted = len(content) - len((head + tail).encode())
    return terminus_prompt("output limited to", head, _MAX_OUTPUT_BYTES, omitted, tail)


def _describe_mcp_servers(policy_input: PolicyInput) -> str:
    lines = [
        terminus_prompt("stdio transport", server.name, server.command, " ".join(server.args))
        if server.transport == "stdio"
        else terminus_prompt(" transport, url", server.name, server.transport, server.url)
        for server in policy_input.task.harbor.config.environment.mcp_servers
    ]
    return terminus_prompt("The following MCP servers") + "".join(lines) if lines else ""


async def _describe_skills(policy_input: PolicyInput) -> str:
    """List the skills in the task's `skills_dir` as XML. The files are read from the container."""
    folder = policy_input.task.harbor.config.environment.skills_dir
    if not (policy_input.idle_sandbox and folder):
        return ""
    sandbox = await policy_input.idle_sandbox()

    async def read() -> CommandResult:
        _, found = await sandbox.channel.call("script", script_text(__package__, "skills.sh"), folder)
        return CommandResult(found.decode(errors="replace"), 0)

    fields, listing = [], ElementTree.Element("available_skills")
    with suppress(ContainerDestroyedError):
        fields = (await sandbox.with_reconnect(read)).text.split("\0")
    for path, text in zip(fields[::2], fields[1::2], strict=False):
        if metadata := _front_matter(text):
            skill = ElementTree.SubElement(listing, "skill")
            for tag, value in (metadata | {"location": path}).items():
                ElementTree.SubElement(skill, tag).text = value
    ElementTree.indent(listing)
    return f"\n{ElementTree.tostring(listing, encoding='unicode')}" if len(listing) else ""


def _front_matter(text: str) -> dict[str, str] | None:
    """Return the name and description from a SKILL.md file's YAML front matter, or None if it has no valid one."""
    before, *sections = f"\n{text.removeprefix('\ufeff')}".replace("\r\n", "\n").split("\n---", 2)
    with suppress(yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError):
        metadata = yaml.load(sections[0], BoundedLoader)
        return None if before else {key: storable(str(metadata[key])) for key in ("name", "description")}
    return None
