"""Reads a model's API key, and redacts it from everything that the server sends back."""

import html
import json
import os
import re
from urllib.parse import quote

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.policy_config import ModelConfig
from llenvs_ray.tasks.variables import redacted, secrets

_PLACEHOLDER = re.compile(r".{0,7}|[a-z]{0,15}")
"""Matches dummy keys such as `anything`, which a local server accepts. They are not redacted from replies, because
replacing an ordinary word would change the model's commands."""
_SHORTEST_KEY = 4


class ApiKeys:
    def __init__(self, config: ModelConfig) -> None:
        self.to_send = os.environ.get(config.key_variable or "", "").strip()
        """The key to send with each request. It is empty if litellm is to find the provider's key itself."""
        if not (self.to_send.isascii() and self.to_send.isprintable()):
            raise JobError(f"The key in ${config.key_variable} has characters that no key has. Copy it again.")
        provider_keys = {os.environ.get(name, "").strip() for name in config.variables}.intersection(secrets())
        keys = [key for key in {self.to_send, *provider_keys} if len(key) >= _SHORTEST_KEY]
        self._in_replies = sorted((key for key in keys if not _PLACEHOLDER.fullmatch(key)), key=len, reverse=True)
        self._in_errors = sorted({form for key in keys for form in _quoted_forms(key)}, key=len, reverse=True)

    def redact_reply(self, text: str) -> str:
        return _redact(text, self._in_replies)

    def redact_error(self, text: str) -> str:
        """Redact keys from an error.

        Pass the whole text and truncate afterwards, because half a key is not recognised.
        """
        return redacted(_redact(text, self._in_errors), self._in_errors)


def _redact(text: str, keys: list[str]) -> str:
    for key in keys:
        text = text.replace(key, "[redacted]")
    return text


def _quoted_forms(key: str) -> set[str]:
    """Return the key as it would appear in JSON, in a Python string, in a URL and in an HTML page."""
    in_json = json.dumps(key)[1:-1]
    escaped = re.sub("[<>&'+=]", lambda match: f"\\u{ord(match[0]):04x}", in_json)
    return {key, in_json, in_json.replace("/", "\\/"), escaped, repr(key)[1:-1], quote(key, ""), html.escape(key)}
