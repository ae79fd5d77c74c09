"""Turns away a request without the token, or with too large a body, before anything else looks at it."""

import base64
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 * 2**20
_TOO_LARGE = f"The request's body is over {MAX_BODY_BYTES // 2**20} MiB."
_NO_TOKEN = "Send the `token` of OUTPUT/service.json as `Authorization: Bearer TOKEN`."


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        app = self._app
        if not secrets.compare_digest(_token_in(headers.get("authorization", ""), scope["method"]), self._token):
            app = JSONResponse({"detail": _NO_TOKEN}, 401, {"WWW-Authenticate": 'Basic realm="llenvs-ray"'})
        elif int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            app = JSONResponse({"detail": _TOO_LARGE}, 413)
        await app(scope, receive_within_limit, send)


def _token_in(authorization: str, method: str) -> bytes:
    """A browser gives the token as a password. Another site could have it do so too, so that is only for reading."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic" and method == "GET":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode() if scheme.lower() == "bearer" else b""
