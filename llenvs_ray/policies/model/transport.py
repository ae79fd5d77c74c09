"""Sends a request once, directly to an OpenAI-compatible server or through litellm, and returns the response.

The direct transport uses only httpx. Importing the `openai` client would cost every actor 0.8 s and 20 MB more, and
that client does not validate what it parses.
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

import llenvs_ray.tasks  # noqa: F401  # Importing this package switches off litellm's own network calls.
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.policy_config import ModelConfig
from llenvs_ray.policies.model.failures import BAD_RESPONSE, TIMED_OUT, UNREACHABLE, RequestError
from llenvs_ray.policies.model.proxies import bypass_proxy_for_local
from llenvs_ray.policies.model.token_apis import LlamaCpp, Post, Vllm, complete_by_ids, with_llama_ids

type Json = dict[str, Any]
_CONNECT_SECONDS = 10
_KEEPALIVE_SECONDS = 2
"""Servers close a connection that has been idle for 5 s, which can break a request that has just been sent on it. So
the client drops idle connections sooner."""
_MAX_RESPONSE_BYTES = 256 * 2**20
_CONNECTION_ERRORS = (ConnectionRefusedError, httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class Transport(Protocol):
    async def send(self, url: str, body: Json) -> Any:
        """Send a request and return the decoded response. Raises `RequestError`."""

    async def models(self, url: str) -> list[str]:
        """Return the names of the models that the server lists, or an empty list if it lists none."""

    async def close(self) -> None: ...


def open_transport(config: ModelConfig, key: str) -> Transport:
    """Check the policy's URLs, and return the transport that its `api` calls for."""
    for url in config.base_url:
        try:
            if not (parsed := httpx.URL(url)).host or not 0 <= (parsed.port or 0) < 2**16:
                raise httpx.InvalidURL("it needs a host, and a port below 65536")
        except (httpx.InvalidURL, ValueError) as error:
            raise JobError(f"The `base_url` {url} is not a valid address: {error}.") from None
    bypass_proxy_for_local(httpx.URL(url).host for url in config.base_url)
    if not config.is_direct:
        return _LiteLLMTransport(config, key)
    return _HttpTransport(key) if config.api == "chat" else _TokenTransport(key)


class _HttpTransport:
    def __init__(self, key: str) -> None:
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS),
        )

    async def send(self, url: str, body: Json) -> Any:
        response = await self._request("POST", f"{url.rstrip('/')}/chat/completions", body)
        return await with_llama_ids(LlamaCpp(self._poster(url), body), response)

    async def models(self, url: str) -> list[str]:
        with suppress(RequestError, TimeoutError, LookupError, TypeError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                listing = await self._request("GET", f"{url.rstrip('/')}/models")
            return [model["id"] for model in listing["data"] if isinstance(model["id"], str)]
        return []

    async def close(self) -> None:
        await self._http.aclose()

    def _poster(self, url: str) -> Post:
        return lambda path, body: self._request("POST", url.rstrip("/").removesuffix("/v1") + path, body)

    async def _request(self, method: str, url: str, body: Json | None = None) -> Any:
        content = bytearray()
        try:
            async with self._http.stream(method, url, json=body) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > _MAX_RESPONSE_BYTES:
                        raise RequestError(BAD_RESPONSE, f"its reply is over {_MAX_RESPONSE_BYTES // 2**20} MiB")
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # InvalidURL can come from the target of a redirect.
            status = UNREACHABLE if isinstance(error, _CONNECTION_ERRORS) else BAD_RESPONSE
            raise RequestError(status, str(error) or type(error).__name__) from None
        text = content.decode("utf-8-sig", errors="replace")
        if not response.is_success:
            raise RequestError(response.status_code, text, _retry_after(response.headers))
        return _parse_body(text)


class _TokenTransport(_HttpTransport):
    def __init__(self, key: str) -> None:
        super().__init__(key)
        self._vllm_urls: set[str] = set()

    async def send(self, url: str, body: Json) -> Any:
        """Only llama.cpp has the route that it asks first."""
        if url not in self._vllm_urls:
            try:
                return await complete_by_ids(LlamaCpp(self._poster(url), body))
            except RequestError as error:
                if error.status != 404:
                    raise
        response = await complete_by_ids(Vllm(self._poster(url), body))
        self._vllm_urls.add(url)
        return response


class _LiteLLMTransport:
    """Reaches any provider through litellm.

    litellm classifies an error by words in its text, and cannot parse some valid replies. So the server's raw response
    is used whenever it is a chat completion, and litellm's result only where litellm has translated another API.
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
            # Many providers take no seed, so it is dropped for them. Any other unsupported parameter is an error.
            supported = litellm.get_supported_openai_params(self._model) or ()
            body = {name: value for name, value in body.items() if name != "seed" or "seed" in supported}
            translated = (await litellm.acompletion(**body | settings | hook)).model_dump(warnings=False)
        except litellm.UnsupportedParamsError as error:
            raise JobError(f"{error} Set the unsupported key of the policy to null.") from None
        except Exception as error:  # litellm passes on the exceptions of every provider's library.
            if completion := _raw_completion(received):
                return completion
            raise _to_request_error(error) from None
        return _raw_completion(received) or translated

    async def models(self, url: str) -> list[str]:
        return []

    async def close(self) -> None:
        pass


def _parse_body(text: str) -> Any:
    """Parse the body of a successful response.

    A gateway that has already sent its 200 header reports a later error in the body, with the real status as its code.
    """
    try:
        answer = json.loads(text)
    except (ValueError, RecursionError):
        raise RequestError(BAD_RESPONSE, f"its reply is not JSON: {text}") from None
    if isinstance(answer, dict) and (error := answer.get("error")) and not answer.get("choices"):
        code = error.get("code") if isinstance(error, dict) else None
        raise RequestError(code if isinstance(code, int) and 400 <= code < 600 else 500, text)
    return answer


def _raw_completion(received: list[object]) -> Any:
    """Return the raw response that litellm logged, if it is a chat completion.

    Raises `RequestError` if it is an error.
    """
    if received and isinstance(text := received[-1], str) and text.startswith("{"):
        match answer := _parse_body(text):
            case {"choices": [{"message": dict()}, *_]}:
                return answer
    return None


def _to_request_error(error: BaseException) -> RequestError:
    """Find the HTTP or network failure behind one of litellm's exceptions."""
    causes = list(_exception_chain(error))
    for cause in reversed(causes):
        if isinstance(cause, httpx.HTTPStatusError):
            with suppress(httpx.ResponseNotRead):
                return RequestError(
                    cause.response.status_code, cause.response.text, _retry_after(cause.response.headers)
                )
    if any(isinstance(cause, _CONNECTION_ERRORS) for cause in causes):
        return RequestError(UNREACHABLE, str(error))
    if any(isinstance(cause, httpx.TimeoutException) for cause in causes):
        return RequestError(TIMED_OUT, str(error))
    status = next((code for each in reversed(causes) if (code := getattr(each, "status_code", None))), None)
    # litellm made this status up: a 4xx for a wrong setting, and a 500 for a response that it cannot parse.
    return RequestError(status if isinstance(status, int) and 400 <= status < 500 else BAD_RESPONSE, str(error))


def _exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _retry_after(headers: httpx.Headers) -> float | None:
    """Return the seconds that the server asks the client to wait. It can give a date, seconds or milliseconds."""
    seconds = math.nan
    with suppress(KeyError, ValueError, TypeError, OverflowError):
        seconds = (parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)).total_seconds()
    for name, per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) / per_second
    return max(seconds, 0) if math.isfinite(seconds) else None
