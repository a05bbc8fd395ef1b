"""Checks OpenAI-style messages and tools, and makes plain copies of them. Each error names its field."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from llamaroll._errors import ArgumentError
from llamaroll.runtime import arguments
from llamaroll.runtime.generate import schema


class _Dumpable(Protocol):
    def model_dump(self) -> dict[str, Any]: ...


Message = dict[str, Any]
AnyMessage = str | Mapping[str, Any] | _Dumpable
AnyTool = Mapping[str, Any] | Callable[..., object]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def _object(field: str, value: object) -> dict[str, Any]:
    """Return a copy without the keys that are None, which clients write for what is absent."""
    if hasattr(value, "model_dump") and not isinstance(value, type):  # The OpenAI SDK's objects have this.
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{field} is a {type(value).__name__}. Pass a dict.")
    return {key: each for key, each in value.items() if each is not None}


def list_of(field: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ArgumentError(f"{field} is a {type(value).__name__}. Pass a list.")
    return list(value)


def _require_text(field: str, owner: Mapping[str, object], key: str, *, optional: bool = False) -> None:
    if not isinstance(owner.get(key, "" if optional else None), str):
        raise ArgumentError(
            f"{field}.{key} is {f'a {type(owner[key]).__name__}' if key in owner else 'missing'}. Pass a str."
        )


def _function(field: str, value: object) -> dict[str, Any]:
    """Check the part that a tool and a call of it have in common."""
    entry: dict[str, Any] = {"type": "function"} | _object(field, value)
    if entry["type"] != "function":
        raise ArgumentError(f'{field}.type is {entry["type"]!r}. Pass "function".')
    if "function" not in entry:
        raise ArgumentError(f"{field}.function is missing. Pass a dict with the function's name.")
    entry["function"] = _object(f"{field}.function", entry["function"])
    _require_text(f"{field}.function", entry["function"], "name")
    if not entry["function"]["name"]:
        raise ArgumentError(f"{field}.function.name is empty. Pass the function's name.")
    return entry


def _call(field: str, value: object) -> dict[str, Any]:
    call = _function(field, value)
    _require_text(field, call, "id", optional=True)
    given, field = call["function"].get("arguments") or "{}", f"{field}.function.arguments"
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{field} is not JSON ({error}).") from None
    parsed = arguments.json_object(field, parsed)
    call["function"]["arguments"] = given if isinstance(given, str) else json.dumps(parsed, ensure_ascii=False)
    return call


def _part(field: str, value: object) -> dict[str, Any]:
    part = _object(field, value)
    if (kind := part.get("type")) not in ("text", "refusal"):
        raise ArgumentError(f'{field}.type is {kind!r}. Only "text" is supported.')
    _require_text(field, part, kind)
    return {"type": "text", "text": part[kind]}


def message(index: int, value: object) -> Message:
    """A str stands for a user's message."""
    field = f"messages[{index}]"
    found: Message = {"role": "user", "content": value} if isinstance(value, str) else _object(field, value)
    if found.get("role") not in _ROLES:
        raise ArgumentError(f"{field}.role is {found.get('role')!r}. Pass one of: {', '.join(_ROLES)}.")
    if found["role"] == "assistant":
        if "reasoning" in found:  # Most servers but llama.cpp's use this name.
            found.setdefault("reasoning_content", found.pop("reasoning"))
        refusal = found.pop("refusal", "")
        found["content"] = found.get("content") or refusal
    if isinstance(found.get("content"), list | tuple):
        found["content"] = [_part(f"{field}.content[{i}]", part) for i, part in enumerate(found["content"])]
    else:
        _require_text(field, found, "content")
    for key in ("reasoning_content", "name", "tool_call_id"):
        _require_text(field, found, key, optional=True)
    if calls := list_of(f"{field}.tool_calls", found.pop("tool_calls", ())):
        found["tool_calls"] = [_call(f"{field}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    return arguments.json_object(field, found)


def messages(values: object, start: int = 0) -> list[Message]:
    return [message(i, value) for i, value in enumerate(list_of("messages", values), start)]


def _described(field: str, function: Any) -> dict[str, Any]:
    """Describe a typed function as a tool, by its name, its docstring and its parameters."""
    import pydantic

    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
    except RecursionError:
        raise ArgumentError(f"{field} has a type that is nested too deeply. Make it flatter.") from None
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise ArgumentError(f"{field} has a parameter whose type has no JSON schema ({error.message}).") from None
    if parameters.get("type") != "object" or not hasattr(function, "__name__"):
        raise ArgumentError(f"{field} is no named function whose arguments can all be passed by keyword.")
    described = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _spelled_out(parameters: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp finds no parameters behind a `$ref`, which a recursive class has, and refuses `true` as a schema."""
    root = parameters.get("$defs", {}).get(str(parameters.get("$ref")).removeprefix("#/$defs/"))
    if isinstance(root, dict) and not parameters.keys() & {"properties", "required"}:
        parameters = root | {key: each for key, each in parameters.items() if key != "$ref"}
    return dict(schema.changed(parameters, lambda each: each))


def variables(value: object) -> dict[str, Any]:
    found = arguments.json_object("variables", {} if value is None else value)
    if not isinstance(found.get("enable_thinking", True), bool):
        raise ArgumentError("variables.enable_thinking must be True or False.")
    return found


def tools(values: object) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for i, value in enumerate(list_of("tools", () if values is None else values)):
        value = _described(f"tools[{i}]", value) if callable(value) else value
        function = (tool := _function(f"tools[{i}]", value))["function"]
        _require_text(f"tools[{i}].function", function, "description", optional=True)
        field = f"tools[{i}].function.parameters"
        if parameters := arguments.json_object(field, function.get("parameters", {})):
            function["parameters"] = _spelled_out(schema.unwrapped(field, parameters))
        if function["name"] in found:
            raise ArgumentError(f"tools[{i}].function.name repeats {function['name']!r}. Give each tool its own name.")
        found[function["name"]] = arguments.json_object(f"tools[{i}]", tool)
    return list(found.values())
