"""One server of a model: a request in its dialect, with no retries, and its failures in words that can be stored."""

import asyncio
import math
from collections.abc import Sequence

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.policy_config import ModelConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.policies.model.dialect import Dialect
from llenvs_ray.policies.model.failures import TIMED_OUT, Diagnosis, Failure
from llenvs_ray.policies.model.keys import Keys
from llenvs_ray.policies.model.replies import Reply, read_reply
from llenvs_ray.policies.model.transport import Json, Transport
from llenvs_ray.sandbox.actions.extraction import storable

_FOR_TOKENS = frozenset({"return_token_ids", "logprobs"})
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
_GREETING = [{"role": "user", "content": "Reply with the word OK."}]
_GREETING_TOKENS = 16
_SHOWN_CHARS = 500


class Endpoint:
    def __init__(self, url: str, config: ModelConfig, transport: Transport, keys: Keys) -> None:
        """`url` is empty where litellm knows the provider's."""
        self.url, self._config, self._transport, self._keys = url, config, transport, keys
        self.absent_at = -math.inf
        self._dialect = Dialect()
        asks = config.token_ids or (config.token_ids is None and config.api == "chat")
        sampling = config.model_dump(include={"temperature", "top_p", "max_tokens", "stop"})
        given = {name: value for name, value in sampling.items() if value not in (None, [])}
        for_tokens = dict.fromkeys(sorted(_FOR_TOKENS), True) if asks else {}
        self._settings: Json = for_tokens | {"model": config.model} | given | config.extra_body
        self._optional = frozenset() if config.token_ids else _FOR_TOKENS.difference(config.extra_body)

    async def ask(self, request: Json, turns: Sequence[Turn] = ()) -> Reply:
        """Raises `Failure`. A change of dialect is kept for later requests only once it has led to a reply."""
        known = dialect = self._dialect
        while True:
            sent = dialect.shape(self._settings | request)
            try:
                answer = await self._send(sent)
                break
            except Failure as failure:
                if (changed := dialect.after(Diagnosis(failure, sent), sent, self._optional)) == dialect:
                    raise
                dialect = changed
        if dialect is not known:
            self._dialect = dialect
        limit = next((value for name in _LIMITS if isinstance(value := sent.get(name), int) and value > 0), None)
        return read_reply(answer, turns, limit, self._keys.hide_in_reply)

    async def greet(self, request: Json) -> Reply:
        """Asks for a tiny reply to a harmless prompt, with all else as in `request`. Raises `Failure`."""
        greeting = request | {"messages": _GREETING}
        limit = next((name for name in _LIMITS if name in self._settings), "max_tokens")
        try:
            return await self.ask(greeting | {limit: _GREETING_TOKENS})
        except Failure as failure:
            if failure.status not in (400, 422):
                raise
        return await self.ask(greeting)  # A model with a thinking budget refuses so low a limit.

    async def refuses_greeting(self, request: Json) -> bool:
        """Whether a refusal is of the job's settings. If it is of the conversation, a harmless prompt is answered."""
        try:
            await self.ask(greeting := request | {"messages": _GREETING})
        except Failure as failure:
            return self.diagnose(failure, greeting).cause in ("wrong_job", "maybe_wrong_job")
        return False

    async def check(self) -> None:
        """Raises `JobError` if the key, the model's name or a setting is wrong. All else is left to the rollouts."""
        if self._config.model in (listed := await self._transport.models(self.url)):
            return
        try:  # A list can be incomplete, or closed to this key.
            await self.greet({})
        except Failure as failure:
            if (diagnosis := self.diagnose(failure, {})).cause in ("wrong_job", "maybe_wrong_job"):
                names = f" It has {self._shown(', '.join(listed[:5]))}." if listed else ""
                raise JobError(f"{self.describe(failure)} {self.advice(diagnosis)}{names}") from None

    def check_token_ids(self, reply: Reply) -> None:
        if self._config.token_ids and None in (reply.call.prompt_token_ids, reply.call.completion_token_ids):
            raise JobError(f"The model server at {self.url} gives no token ids, which `token_ids: true` insists on.")

    def diagnose(self, failure: Failure, request: Json) -> Diagnosis:
        return Diagnosis(failure, {"messages": []} | self._settings | request, self._insisted)

    def describe(self, failure: Failure) -> str:
        return f"The model server at {self.url or self._config.model} failed: {self._shown(str(failure))}."

    def advice(self, diagnosis: Diagnosis) -> str:
        if self._config.token_ids and any(map(diagnosis.names, _FOR_TOKENS)):
            return "`token_ids: true` needs a server that gives them."
        if diagnosis.param in self._settings.keys() - {"model"}:
            return f"Check the policy's `{diagnosis.param}`."
        key = f"the key in ${self._config.key_variable}" if self._config.key_variable else "the provider's key"
        return f"Check `model`, `base_url` and {key}."

    @property
    def _insisted(self) -> list[str]:
        """The fields that the job cannot do without, and that a server may not know."""
        return [*self._config.extra_body, *(_FOR_TOKENS if self._config.token_ids else ())]

    async def _send(self, body: Json) -> object:
        try:
            async with asyncio.timeout(self._config.timeout_sec):
                return await self._transport.send(self.url, body)
        except TimeoutError:
            raise Failure(TIMED_OUT, f"no reply within `timeout_sec`, {self._config.timeout_sec:g} s") from None

    def _shown(self, text: str) -> str:
        return storable(self._keys.hide_in_error(text)[:_SHOWN_CHARS].strip().rstrip("."))
