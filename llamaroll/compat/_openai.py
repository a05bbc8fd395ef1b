"""Rewrites the fields of OpenAI's chat requests into the forms that llama-cpp-python knows."""

from typing import Any

from llamaroll._errors import ArgumentError
from llamaroll.runtime.generate import guide
from llamaroll.runtime.generate.schema import Schema


class FieldError(ArgumentError):
    """A field of a request is wrong."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field = field

    def __str__(self) -> str:
        return ": ".join(self.args)


def adapt(request: dict[str, Any]) -> dict[str, Any]:
    """Return a rewritten copy. What has the wrong shape passes through, for the server's own validation to name."""
    request = dict(request)
    if (limit := request.pop("max_completion_tokens", None)) is not None:
        request["max_tokens"] = limit
    if isinstance(wanted := request.get("response_format"), dict) and wanted.get("type") in (
        "json_schema",
        "json_object",
    ):
        request["response_format"] = {"type": "json_object", "schema": _schema(wanted)}
    if _is_list_of_dicts(request.get("messages")):
        request["messages"] = _messages(request["messages"])
    if _is_list_of_dicts(request.get("tools")):
        request["tools"] = [_tool(tool) for tool in request["tools"]]
        chosen = choice.get("function") if isinstance(choice := request.get("tool_choice"), dict) else None
        for i, function in enumerate(tool.get("function") for tool in request["tools"]):
            if isinstance(function, dict) and isinstance(chosen, dict) and function.get("name") == chosen.get("name"):
                rules_of(f"tools.{i}.function.parameters", function["parameters"])
    return request


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, dict) for each in value)


def rules_of(field: str, given: object) -> tuple[Schema, guide.Rules]:
    """Return a schema and its Lark rules. For a bad schema, llama-cpp-python would silently fall back to any JSON."""
    try:
        schema = Schema("this", given)
        return schema, guide.rules_of(schema, space=r"\x20")  # Its replies have always had one line.
    except ArgumentError as error:
        raise FieldError(field, str(error)) from None


def _schema(wanted: dict[str, Any]) -> object:
    if wanted["type"] == "json_object":
        return rules_of("response_format.schema", wanted.get("schema") or {"type": "object"})[0].json
    field = "response_format.json_schema.schema"
    if not isinstance(wrapper := wanted.get("json_schema"), dict) or not isinstance(wrapper.get("schema"), dict):
        raise FieldError(field, "a JSON schema is missing here.")
    return rules_of(field, wrapper["schema"])[0].json


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function := tool.get("function"), dict) and "parameters" not in function:
        return tool | {"function": function | {"parameters": {"type": "object", "properties": {}}}}
    return tool


def _messages(given: list[dict[str, Any]]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for each in given:
        message = {key: value for key, value in each.items() if value is not None}
        content = message.setdefault("content", "")
        if _is_list_of_dicts(content) and all(isinstance(part.get("text"), str) for part in content):
            message["content"] = "\n".join(part["text"] for part in content)
        if message.get("role") == "developer":
            message["role"] = "system"
        pair = [*found[-1:], message]
        if len(pair) == 2 and all(one.get("role") == "system" and isinstance(one["content"], str) for one in pair):
            found[-1]["content"] += "\n\n" + message["content"]  # Most formats take only one system message.
        else:
            found.append(message)
    return found
