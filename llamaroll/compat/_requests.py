"""Adapts the OpenAI requests that llama-cpp-python's server would fail on, or would answer only in part."""

import json
from typing import Any

from llama_cpp.llama_grammar import LlamaGrammar
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class _BadFieldError(Exception):
    """Its arguments are the request's field, and what is wrong with it."""


def _adapt(body: dict[str, Any]) -> None:
    for field in ("n", "best_of"):
        if body.get(field) not in (None, 1):
            raise _BadFieldError(field, "this server generates one choice for a request. Send a request for each.")
    wanted = body.get("response_format")
    if isinstance(wanted, dict) and wanted.get("type") == "json_schema":
        field, wrapper = "response_format.json_schema.schema", wanted.get("json_schema")
        if not isinstance(wrapper, dict) or not isinstance(wrapper.get("schema"), dict):
            raise _BadFieldError(field, "a JSON schema is missing here.")
        try:  # the server itself would silently fall back to any JSON
            LlamaGrammar.from_json_schema(json.dumps(wrapper["schema"]), verbose=False)
        except Exception as error:
            raise _BadFieldError(field, f"this schema is not supported ({error}).") from None
        body["response_format"] = {"type": "json_object", "schema": wrapper["schema"]}


class AdaptRequests:
    """ASGI middleware for the completion routes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].endswith("/completions"):
            await self._app(scope, receive, send)
            return
        data = await Request(scope, receive).body()
        try:
            if isinstance(body := json.loads(data), dict):
                _adapt(body)
                data = json.dumps(body).encode()
        except ValueError:
            pass  # the server has its own answer to a body that is not JSON
        except _BadFieldError as error:
            field, cause = error.args
            details = {"message": f"{field}: {cause}", "type": "invalid_request_error", "param": field, "code": None}
            await JSONResponse({"error": details}, status_code=400)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": data}]

        async def receive_adapted() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_adapted, send)
