"""One try at one request: to an OpenAI-compatible server, or through litellm. The answer is a chat completion.

The direct way uses httpx alone. Importing the `openai` client would cost every actor 0.8 s and 20 MB more, and that
client does not validate what it parses.
"""

import asyncio
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from importlib import import_module
from typing import Any, Protocol

import httpx

import llenvs_ray.tasks  # noqa: F401  # It keeps litellm from calling out.
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.policy_config import ModelConfig
from llenvs_ray.policies.model.failures import CUT, TIMED_OUT, UNREACHABLE, Failure

type Json = dict[str, Any]
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2
"""Servers close a connection that has been idle for 5 s, which can cut a request that has just been put on it."""
_MAX_ANSWER_BYTES = 256 * 2**20
_NEVER_TAKEN = (ConnectionRefusedError, httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class Transport(Protocol):
    async def send(self, url: str, body: Json) -> Any:
        """Raises `Failure`."""

    async def models(self, url: str) -> list[str]:
        """Those that the server lists, if it does."""

    async def close(self) -> None: ...


def open_transport(config: ModelConfig, key: str) -> Transport:
    for url in config.base_url:
        try:
            if not (parsed := httpx.URL(url)).host or not 0 <= (parsed.port or 0) < 2**16:
                raise httpx.InvalidURL("it needs a host, and a port below 65536")
        except (httpx.InvalidURL, ValueError) as error:
            raise JobError(f"The `base_url` {url} is no valid address: {error}.") from None
    return _Direct(key) if config.api == "chat" else _LiteLLM(config, key)


class _Direct:
    def __init__(self, key: str) -> None:
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS),
        )

    async def send(self, url: str, body: Json) -> Any:
        return await self._request("POST", f"{url.rstrip('/')}/chat/completions", body)

    async def models(self, url: str) -> list[str]:
        with suppress(Failure, TimeoutError, LookupError, TypeError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                listing = await self._request("GET", f"{url.rstrip('/')}/models")
            return [model["id"] for model in listing["data"] if isinstance(model["id"], str)]
        return []

    async def close(self) -> None:
        await self._http.aclose()

    async def _request(self, method: str, url: str, body: Json | None = None) -> Any:
        content = bytearray()
        try:
            async with self._http.stream(method, url, json=body) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > _MAX_ANSWER_BYTES:
                        raise Failure(CUT, f"its reply is over {_MAX_ANSWER_BYTES // 2**20} MiB")
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # The second is for the target of a redirect.
            status = UNREACHABLE if isinstance(error, _NEVER_TAKEN) else CUT
            raise Failure(status, str(error) or type(error).__name__) from None
        text = content.decode("utf-8-sig", errors="replace")
        if not response.is_success:
            raise Failure(response.status_code, text, _retry_after(response.headers))
        return _parsed(text)


class _LiteLLM:
    """litellm picks an error's class by words in its text, and cannot read some valid replies.

    So the server's own answer is used wherever it can be had, and litellm's reading only where it translates.
    """

    def __init__(self, config: ModelConfig, key: str) -> None:
        provider, _, name = config.model.partition("/")
        self._model = f"{provider}/responses/{name}" if config.api == "responses" else config.model
        self._key, self._timeout = key or None, config.timeout_sec

    async def send(self, url: str, body: Json) -> Any:
        litellm: Any = await asyncio.to_thread(import_module, "litellm")
        litellm.suppress_debug_info = True
        received: list[object] = []
        settings = {"api_base": url or None, "api_key": self._key, "timeout": self._timeout, "max_retries": 0}
        hook = {"model": self._model, "logger_fn": lambda details: received.append(details.get("original_response"))}
        try:
            # Many providers have no seed. Any other parameter that one lacks is refused, and never dropped.
            known = litellm.get_supported_openai_params(self._model) or ()
            body = {name: value for name, value in body.items() if name != "seed" or "seed" in known}
            translated = (await litellm.acompletion(**body | settings | hook)).model_dump(warnings=False)
        except litellm.UnsupportedParamsError as error:
            raise JobError(f"{error} Set such a key of the policy to null.") from None
        except Exception as error:  # litellm passes on errors of every provider's library.
            if completion := _completion_among(received):
                return completion
            raise _failure_behind(error) from None
        return _completion_among(received) or translated

    async def models(self, url: str) -> list[str]:
        return []

    async def close(self) -> None:
        pass


def _parsed(text: str) -> Any:
    """The body of a 200. A gateway that has sent its headers early puts an error there, with the status as its code."""
    try:
        answer = json.loads(text)
    except (ValueError, RecursionError):
        raise Failure(CUT, f"its reply is not JSON: {text}") from None
    if isinstance(answer, dict) and (error := answer.get("error")) and not answer.get("choices"):
        code = error.get("code") if isinstance(error, dict) else None
        raise Failure(code if isinstance(code, int) and 400 <= code < 600 else 500, text)
    return answer


def _completion_among(received: list[object]) -> Any:
    """The server's own answer, where that is a chat completion. Raises `Failure` where it is an error."""
    if received and isinstance(text := received[-1], str) and text.startswith("{"):
        match answer := _parsed(text):
            case {"choices": [{"message": dict()}, *_]}:
                return answer
    return None


def _failure_behind(error: BaseException) -> Failure:
    causes = list(_causes(error))
    for cause in reversed(causes):
        if isinstance(cause, httpx.HTTPStatusError):
            with suppress(httpx.ResponseNotRead):
                return Failure(cause.response.status_code, cause.response.text, _retry_after(cause.response.headers))
    if any(isinstance(cause, _NEVER_TAKEN) for cause in causes):
        return Failure(UNREACHABLE, str(error))
    if any(isinstance(cause, httpx.TimeoutException) for cause in causes):
        return Failure(TIMED_OUT, str(error))
    stated = next((code for each in reversed(causes) if (code := getattr(each, "status_code", None))), None)
    # No server sent this status. litellm gives a 4xx for a wrong setting, and a 500 for an answer that it cannot read.
    return Failure(stated if isinstance(stated, int) and 400 <= stated < 500 else CUT, str(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _retry_after(headers: httpx.Headers) -> float | None:
    seconds = math.nan
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        seconds = (parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)).total_seconds()
    for name, per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) / per_second
    return max(seconds, 0) if math.isfinite(seconds) else None
