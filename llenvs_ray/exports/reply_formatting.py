"""Formats a command that no model wrote, such as a forced action, as the reply that a model's prompt asks for."""

import re

from llenvs_ray.core.params import EnvParams
from llenvs_ray.policies.conversation import PromptFormat
from llenvs_ray.policies.terminus.formatting import format_reply

_TAG_HINT = re.compile(r"<([\w-]+)>\.\.\.</\1>")


def command_as_reply(command: str, prompt_format: PromptFormat, params: EnvParams) -> str | None:
    """Return the command as a reply, or None if only the user's own extractor knows the format.

    For a policy that has no prompt, the reply is the bare command.
    """
    if prompt_format.parser:
        submits = command.strip() == params.submit_keyword
        return format_reply(prompt_format.parser, "", [] if submits else [(f"{command}\n", 1.0)], submits)
    if prompt_format.system_prompt is None:
        return command
    if params.answer_extractor:
        hinted = _TAG_HINT.search(prompt_format.system_prompt)
        tag = hinted[1] if hinted else "answer" if params.answer_extractor.endswith("TagBasedExtractor") else None
        return tag and f"<{tag}>{command}</{tag}>"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}bash\n{command}\n{fence}"
