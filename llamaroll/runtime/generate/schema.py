"""Validates a value against a JSON schema or a Pydantic class, and finds where its text went wrong."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import regex

from llamaroll._errors import ArgumentError, LlamarollError
from llamaroll.runtime import arguments

Path = tuple[str | int, ...]
_BEFORE_A_VALUE = re.compile(r""">\n?|"?\s*[:=,]\s*["']?""")
_NUMBER = re.compile(r"-?\d[-+.\deE]*")


class SchemaError(LlamarollError):
    """The model did not write a value that fits its schema, although it was given several tries."""


@dataclass(frozen=True)
class Complaint:
    message: str
    places: list[range]
    """The parts of the text that could be written differently."""
    choices: list[str]
    """The only texts that fit there, if the schema lists them."""


def changed(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a schema with `change` applied to it and to each of its subschemas. `true` becomes an empty schema."""
    if isinstance(schema, list):
        return [changed(each, change) for each in schema]
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    made = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            made[key] = {name: changed(each, change) for name, each in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "oneOf", "allOf") or (
            key == "additionalProperties" and value is not True
        ):
            made[key] = changed(value, change)
    return change(made)


def _multiple_of(validator: Any, step: float, value: Any, _: object) -> Iterator[Exception]:
    """In binary, 19.99 is no multiple of 0.01."""
    import jsonschema

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(_: object, pattern: str, value: object, __: object) -> Iterator[Exception]:
    """Python's `re` lacks Unicode's classes, which JSON Schema has."""
    import jsonschema

    if isinstance(value, str) and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is too large")
    return number


class Schema:
    def __init__(self, field: str, given: Any) -> None:
        """`field` names the argument in errors."""
        import jsonschema  # These two take a tenth of a second to import.
        import referencing

        self.field = field
        self.model: Any = given if hasattr(given, "model_json_schema") else None
        """The Pydantic class, if one was given. Its validators may refuse what its JSON schema allows."""
        self.json = arguments.json_object(field, self.model.model_json_schema() if self.model else given)
        # Patterns are not checked, since they may use what Python's `re` lacks.
        drafts = [getattr(jsonschema, f"Draft{name}Validator") for name in ("202012", "7", "4")]
        if re.search('"required": (true|false)', json.dumps(self.json)):  # Otherwise it would hide a misspelt type.
            drafts.append(jsonschema.Draft3Validator)
        drafts = [jsonschema.validators.validator_for(self.json, draft) for draft in drafts]
        errors = (jsonschema.exceptions.best_match(each(each.META_SCHEMA).iter_errors(self.json)) for each in drafts)
        first = next(errors)
        kind = drafts[0] if first is None else next((each for each in drafts[1:] if next(errors) is None), None)
        if kind is None:
            where = "/".join(map(str, first.absolute_path))
            raise ArgumentError(f"{field} is not a JSON schema (at /{where}: {first.message[:200]}).")
        self.older = first is not None
        """Whether it is valid only in an older draft of JSON Schema."""
        exact = jsonschema.validators.extend(kind, {"multipleOf": _multiple_of, "pattern": _pattern})  # type: ignore[no-untyped-call]
        # An empty registry downloads nothing.
        self._validator = exact(self.json, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)

    def complaint(self, data: str, text: str, start: int) -> Complaint | None:
        """Judge the JSON in `data`. The model wrote its values in `text` from `start` on, in JSON or in any markup."""
        try:
            value = json.loads(data, parse_float=_finite)
        except ValueError as error:
            return Complaint(f"it is not JSON ({error})", [range(start, len(text))], [])
        if not (found := self._fault(data, value)):
            return None
        path, message, choices = found
        places = [place for at, place in _places(value, text, [start], ()) if at[: len(path)] == path]
        where = "/".join(map(str, path))
        return Complaint(f"at /{where}: {message[:200]}", places or [range(start, len(text))], choices)

    def _fault(self, data: str, value: Any) -> tuple[Path, str, list[str]] | None:
        import jsonschema
        import pydantic
        import referencing.exceptions

        try:
            if self.model:
                self.model.model_validate_json(data)
            error = jsonschema.exceptions.best_match(self._validator.iter_errors(value))
        except pydantic.ValidationError as refusal:
            return _inside(value, refusal.errors()[0]["loc"]), refusal.errors()[0]["msg"], []
        except (referencing.exceptions.Unresolvable, re.error, regex.error) as cause:
            if self.model:
                return None
            raise ArgumentError(f"{self.field} cannot be used to validate ({cause}).") from None
        if error is None:
            return None
        listed: Any = {"enum": error.validator_value, "const": [error.validator_value]}.get(str(error.validator), [])
        choices = [each for each in listed if isinstance(each, str) and isinstance(error.instance, str)]
        return tuple(error.absolute_path), error.message, choices


def _inside(value: Any, location: Path) -> Path:
    """Return the steps of a location that lead into the value. Pydantic also names the members of unions."""
    path = []
    for step in location:
        with suppress(LookupError, TypeError):
            value = value[step]
            path.append(step)
    return tuple(path)


def find(word: str, text: str, start: int) -> range:
    """Return where a word next stands on its own, or else an empty range at `start`."""
    before, after = (r"(?<!\w)" * bool(re.match(r"\w", word)), r"(?!\w)" * bool(re.match(r"\w", word[-1:])))
    found = re.compile(before + re.escape(word) + after).search(text, start)
    return range(*found.span()) if found else range(start, start)


def _places(value: object, text: str, cursor: list[int], path: Path) -> Iterator[tuple[Path, range]]:
    """Yield the path and the place of each number, string and empty container, in the order of the text."""
    if isinstance(value, dict | list) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            cursor[0] = find(key, text, cursor[0]).stop if isinstance(key, str) else cursor[0]
            yield from _places(each, text, cursor, (*path, key))
        return
    written = json.dumps(value, ensure_ascii=False)
    forms = (written[1:-1], value) if isinstance(value, str) else (written,)
    start = found.end() if (found := _BEFORE_A_VALUE.match(text, cursor[0])) else cursor[0]
    if type(value) in (int, float) and (number := _NUMBER.match(text, start)):  # It can be spelled in many ways.
        place = range(*number.span())
    else:
        place = next(filter(None, (find(form, text, cursor[0]) for form in forms)), range(start, start))
    cursor[0] = place.stop
    yield path, place
