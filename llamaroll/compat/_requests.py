"""Adapts the OpenAI requests that llama-cpp-python's server would fail on, and answers bad ones with status 400."""

import json
from typing import Any

from fastapi.exceptions import RequestValidationError
from llama_cpp.server.errors import RouteErrorHandler
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamaroll.compat._openai import FieldError, adapt
from llamaroll.runtime.arguments import MAX_NESTING

_plain_answer = RouteErrorHandler.error_message_wrapper


def _answer(handler: RouteErrorHandler, error: Exception, body: Any = None) -> Any:
    """Return the status and the details for an error. The server itself gives 500 for a request that is not valid."""
    if isinstance(error, RequestValidationError):
        # A message is tried as every role, and the errors of the roles that it does not have are only noise.
        others = {each["loc"][:-1] for each in error.errors() if each["loc"][-1] == "role"}
        first = min(error.errors(), key=lambda each: each["loc"][:4] in others)
        cause = "the role is missing or unknown" if first["loc"][:4] in others else first["msg"]
        path = [step for step in first["loc"][1:] if isinstance(step, int) or (step.isidentifier() and step.islower())]
        error = FieldError(".".join(map(str, path)) or "body", f"{cause}.")
    if isinstance(error, FieldError):
        return 400, _details(error)
    return _plain_answer(handler, error, body)


RouteErrorHandler.error_message_wrapper = _answer  # type: ignore[method-assign,assignment]


def _details(error: FieldError) -> dict[str, object]:
    return {"message": str(error), "type": "invalid_request_error", "param": error.field, "code": None}


def _adapted(data: bytes) -> bytes:
    try:
        body = json.loads(data)
    except RecursionError:
        raise FieldError("body", f"this is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError:
        body = None
    if not isinstance(body, dict):
        return data  # The server's validation names what is wrong with it.
    for field in ("n", "best_of"):
        if body.get(field) not in (None, 1):
            raise FieldError(field, "this server generates one choice for a request. Send a request for each.")
    # Null stands for a field's default, except that a `max_tokens` of null is no limit.
    given = {field: value for field, value in body.items() if value is not None or field == "max_tokens"}
    return json.dumps(adapt(given)).encode()


class AdaptRequests:
    """ASGI middleware for the completion routes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].endswith("/completions"):
            await self._app(scope, receive, send)
            return
        unread: list[Message] = []
        unsent: list[Message] = []
        started = False

        async def receive_adapted() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_a_body(message: Message) -> None:
            """A stream renders its prompt after it has given its status, so the status waits for the first event."""
            nonlocal started
            unsent.append(message)
            started |= bool(message.get("body"))
            while started and unsent:
                await send(unsent.pop(0))

        try:
            unread.append({"type": "http.request", "body": _adapted(await Request(scope, receive).body())})
            await self._app(scope, receive_adapted, send_with_a_body)
        except* FieldError as errors:
            error: Any = errors
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if started:
                raise
            await JSONResponse({"error": _details(error)}, status_code=400)(scope, receive, send)
        else:
            for message in unsent:
                await send(message)
