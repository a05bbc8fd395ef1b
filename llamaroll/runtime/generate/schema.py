"""Validates a value against a JSON schema or a Pydantic class, and finds where its text went wrong."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import regex

from llamaroll._errors import ArgumentError, LlamarollError
from llamaroll.runtime import arguments
from llamaroll.runtime.generate.formats import FORMATS

Path = tuple[str | int, ...]
_BEFORE_A_VALUE = re.compile(r""">\n?|"?\s*[:=,]\s*["']?""")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WRAPPER = {"type", "name", "description", "strict", "schema", "json_schema"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class SchemaError(LlamarollError):
    """The model did not write a value that fits its schema, although it was given several tries."""


@dataclass(frozen=True)
class Complaint:
    message: str
    places: list[range]
    """The parts of the text that could be written differently."""
    wanted: dict[str, Any]
    """The keywords that the string or the number there breaks, if it is only that."""


def changed(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a schema with `change` applied to it and to each of its subschemas. `true` becomes an empty schema."""
    if isinstance(schema, list):
        return [changed(each, change) for each in schema]
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    made = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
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


def _for_python(pattern: str) -> str:
    r"""Unlike JSON Schema's, Python's `$` also matches before a last line break, and `\d` any script's digits."""

    def translated(part: re.Match[str]) -> str:
        if part[0].startswith("["):
            return re.sub(r"(?s)\\.", lambda escape: "0-9" if escape[0] == r"\d" else escape[0], part[0])
        return {"$": r"\Z", r"\d": "[0-9]"}.get(part[0], part[0])

    return re.sub(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\$", translated, pattern)


def _with_keys_for_python(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(patterns := schema.get("patternProperties"), dict):
        return schema
    return schema | {"patternProperties": {_for_python(pattern): each for pattern, each in patterns.items()}}


def _pattern(_: object, pattern: str, value: object, __: object) -> Iterator[Exception]:
    """Python's `re` lacks Unicode's classes, which JSON Schema has."""
    import jsonschema

    if isinstance(value, str) and not regex.search(_for_python(pattern), value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _format(validator: Any, name: str, value: object, _: object) -> Iterator[Exception]:
    import jsonschema

    if not isinstance(value, str):
        return
    if not (re.fullmatch(FORMATS[name], value) if name in FORMATS else validator.FORMAT_CHECKER.conforms(value, name)):
        yield jsonschema.ValidationError(f"{value!r} is not a {name!r}")


def unwrapped(field: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema inside one of OpenAI's wrappers. As a schema, a wrapper would allow any JSON."""
    kind = schema.get("type", "json_schema")
    if kind in ("json_schema", "json_object") and schema.keys() <= _WRAPPER:
        for key in schema.keys() & {"json_schema", "schema"}:
            return unwrapped(f"{field}.{key}", arguments.json_object(f"{field}.{key}", schema[key]))
        if kind == "json_object":
            return {"type": "object"}
        if schema.keys() & {"type", "strict"}:
            raise ArgumentError(f"{field} is OpenAI's wrapper without a schema in it. Add the key `schema`.")
    return schema


class _Number(float):
    whole = False


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is too large")
    return number


class Schema:
    def __init__(self, field: str, given: Any) -> None:
        """`field` names the argument in errors."""
        self.field = field
        self.model: Any = given if hasattr(given, "model_json_schema") else None
        """The Pydantic class, if one was given. Its validators may refuse what its JSON schema allows."""
        with self._within_depth():
            self.json = unwrapped(
                field, arguments.json_object(field, given.model_json_schema() if self.model else given)
            )
            self._read()

    @contextmanager
    def _within_depth(self) -> Iterator[None]:
        """References can nest deeper than the schema's own JSON."""
        try:
            yield
        except RecursionError:
            limit = f"It may be {arguments.MAX_NESTING} levels deep"
            raise ArgumentError(f"{self.field} is nested too deeply, or refers to itself alone. {limit}.") from None

    def _read(self) -> None:
        import jsonschema  # These two take a tenth of a second to import.
        import referencing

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
            raise ArgumentError(f"{self.field} is not a JSON schema (at /{where}: {first.message[:200]}).")
        self.older = first is not None
        """Whether it is valid only in an older draft of JSON Schema."""
        ours = {"multipleOf": _multiple_of, "pattern": _pattern, "format": _format}
        exact = jsonschema.validators.extend(kind, ours)  # type: ignore[no-untyped-call]
        # With `$schema`, a reference to the root would turn to jsonschema's own keywords.
        plain = {key: each for key, each in changed(self.json, _with_keys_for_python).items() if key != "$schema"}
        self._validator = exact(plain, registry=referencing.Registry())  # An empty registry downloads nothing.

    def value(self, data: str) -> Any:
        """Return what a text that fits stands for."""
        return self.model.model_validate_json(data) if self.model else self.parsed(data)

    def parsed(self, data: str) -> Any:
        """Parse JSON that fits. Where the schema wants an integer, `1e3` and `2.0` become one."""
        import jsonschema
        import referencing

        def mark(validator: Any, kinds: Any, value: object, schema: object) -> Any:
            if isinstance(value, _Number) and "integer" in kinds and "number" not in kinds:
                value.whole = value.is_integer()
            return self._validator.VALIDATORS["type"](validator, kinds, value, schema)

        def note(text: str) -> _Number:
            numbers.append(_Number(text))
            return numbers[-1]

        numbers: list[_Number] = []
        value = json.loads(data, parse_float=note)
        if any(each.is_integer() for each in numbers):
            marking = jsonschema.validators.extend(type(self._validator), {"type": mark})  # type: ignore[no-untyped-call]
            marking(self._validator.schema, registry=referencing.Registry()).is_valid(value)
        marks = iter(numbers)
        return json.loads(data, parse_float=lambda text: int(Decimal(text)) if next(marks).whole else float(text))

    def complaint(self, data: str, text: str, start: int) -> Complaint | None:
        """Judge the JSON in `data`. The model wrote its values in `text` from `start` on, in JSON or in any markup."""
        try:
            value = json.loads(data, parse_float=_finite)
            arguments.require_shallow("it", value)
        except (ValueError, RecursionError) as error:
            return Complaint(f"it is not JSON ({error})", [range(start, len(text))], {})
        with self._within_depth():
            if not (found := self._fault(data, value)):
                return None
        path, message, wanted = found
        places = [place for at, place in _places(value, text, [start], ()) if at[: len(path)] == path]
        if message.endswith("enough properties") and (twice := _repeated_keys(data)):
            places = [find(twice[0], text, find(twice[0], text, start).stop)]
        where = "/".join(map(str, path))
        return Complaint(f"at /{where}: {message[:200]}", places or [range(start, len(text))], wanted)

    def _fault(self, data: str, value: Any) -> tuple[Path, str, dict[str, Any]] | None:
        import jsonschema
        import pydantic
        import referencing.exceptions

        try:
            if error := jsonschema.exceptions.best_match(self._validator.iter_errors(value)):
                return tuple(error.absolute_path), error.message, _wanted(error)
        except (referencing.exceptions.Unresolvable, re.error, regex.error) as cause:
            if not self.model:
                raise ArgumentError(f"{self.field} cannot be used to validate ({cause}).") from None
        try:
            if self.model:
                self.model.model_validate_json(data)
        except pydantic.ValidationError as refusal:
            return _inside(value, refusal.errors()[0]["loc"]), refusal.errors()[0]["msg"], {}
        return None


def _repeated_keys(data: str) -> list[str]:
    """Return the keys that an object has twice. A grammar counts those as two properties."""
    objects: list[list[tuple[str, object]]] = []
    json.loads(data, object_pairs_hook=objects.append)
    return [key for pairs in objects for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def _wanted(error: Any) -> dict[str, Any]:
    # An optional value fails in each branch, but only in one for more than its type.
    while error.context and not isinstance(error.instance, dict | list):
        error = min(error.context, key=lambda each: (each.validator == "type", each.validator_value != "integer"))
    keyword, value = error.validator, error.validator_value
    if not isinstance(error.instance, str):
        if type(error.instance) not in (int, float) or keyword not in (*BOUNDS, "type"):
            return {}
        kinds = error.schema.get("type", "number")
        bounds = {key: error.schema[key] for key in BOUNDS if key in error.schema}
        return bounds | ({"type": "integer"} if "integer" in kinds and "number" not in kinds else {})
    if keyword in ("enum", "const"):
        return {"enum": [each for each in (value if keyword == "enum" else [value]) if isinstance(each, str)]}
    return {keyword: value} if keyword in ("format", "pattern") else {}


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
    spellings = (each for each in _NUMBER.finditer(text, cursor[0]) if json.loads(each[0]) == value)
    if type(value) in (int, float) and (number := next(spellings, None)):
        place = range(*number.span())
    else:
        place = next(filter(None, (find(form, text, cursor[0]) for form in forms)), range(start, start))
    cursor[0] = place.stop
    yield path, place
