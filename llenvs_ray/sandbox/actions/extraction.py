"""Finding the command in a policy's text, with the user's extractor."""

import json
from dataclasses import dataclass
from typing import Any

from llenvs_ray.core.errors import HookError
from llenvs_ray.core.hooks import hook_name, load_hook
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.records import Turn


@dataclass(frozen=True)
class TagBasedExtractor:
    """Extracts the text of the last `<answer>...</answer>` element."""

    tag_name: str = "answer"

    @property
    def format_hint(self) -> str:
        return f"Put your command in <{self.tag_name}>...</{self.tag_name}>."

    def extract(self, response: str) -> tuple[str | None, dict[str, Any]]:
        before, closed, _ = response.rpartition(f"</{self.tag_name}>")
        _, opened, answer = before.rpartition(f"<{self.tag_name}>")
        found = bool(opened and closed)
        return answer.strip() if found else None, {"found": found, "tag_name": self.tag_name}


class Extraction:
    def __init__(self, params: EnvParams) -> None:
        self._params = params
        self._extractor = load_hook(params.answer_extractor, "answer_extractor", "extract")
        self.hint: str = getattr(self._extractor, "format_hint", "Give your command in the expected format.")

    def read(self, text: str) -> Turn:
        """Return the turn that `text` asks for, not yet played. Without a command, it is an invalid action."""
        try:
            found = getattr(self._extractor, "extract", self._extractor)(text)
            command, details = found if isinstance(found, tuple) else (found, None)
            if not isinstance(command, str | None):
                raise TypeError(f"it gave {command!r:.60}, which is neither text nor None")
            extraction = storable(json.dumps(details, default=str, ensure_ascii=False)) if details else None
        except Exception as error:
            raise HookError(f"The extractor {hook_name(self._extractor)} failed: {error}") from error
        if command and command.strip():
            return Turn(storable(command), "", None, reply=None if command == text else text, extraction=extraction)
        params = self._params
        stored_action = text if params.invalid_action_text is None else params.invalid_action_text
        reminder = params.invalid_action_observation or f"[Invalid action: nothing was run. {self.hint}]"
        return Turn(stored_action, reminder, None, reply=text, invalid_action=True, extraction=extraction)


def storable(text: str) -> str:
    """Replace lone surrogates, which cannot be encoded as UTF-8 and so can be neither run nor stored."""
    return text.encode(errors="replace").decode()
