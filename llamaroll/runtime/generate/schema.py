"""Validates a value against a JSON schema or a Pydantic class, and finds where its text went wrong."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llamaroll._errors import ArgumentError, LlamarollError
from llamaroll.runtime import arguments

Path = tuple[str | int, ...]


class SchemaError(LlamarollError):
    """The model did not write a value that fits its schema, although it was given several tries."""


@dataclass(frozen=True)
class Complaint:
    message: str
    places: list[range]
    """The parts of the text that could be written differently."""
    choices: list[str]
    """The only texts that fit there, if the schema lists them."""


class Schema:
    def __init__(self, field: str, given: Any) -> None:
        """`field` names the argument in errors."""
        import jsonschema  # These two take a tenth of a second to import.
        import referencing

        self.field = field
        self.model: Any = given if hasattr(given, "model_json_schema") else None
        """The Pydantic class, if one was given. Its validators may refuse what its JSON schema allows."""
        self.json = arguments.json_object(field, self.model.model_json_schema() if self.model else given)
        kind = jsonschema.validators.validator_for(self.json, jsonschema.Draft202012Validator)
        # Patterns are not checked, since Pydantic's may use what Python's `re` lacks.
        if error := jsonschema.exceptions.best_match(kind(kind.META_SCHEMA).iter_errors(self.json)):
            where = "/".join(map(str, error.absolute_path))
            raise ArgumentError(f"{field} is not a JSON schema (at /{where}: {error.message[:200]}).")
        self._validator = kind(self.json, registry=referencing.Registry())  # An empty registry downloads nothing.

    def complaint(self, data: str, text: str, start: int) -> Complaint | None:
        """Judge the JSON in `data`. The model wrote its values in `text` from `start` on, in JSON or in any markup."""
        try:
            value = json.loads(data)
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
            return refusal.errors()[0]["loc"], refusal.errors()[0]["msg"], []
        except (referencing.exceptions.Unresolvable, re.error) as cause:
            if self.model:
                return None
            raise ArgumentError(f"{self.field} cannot be used to validate ({cause}).") from None
        if error is None:
            return None
        listed: Any = {"enum": error.validator_value, "const": [error.validator_value]}.get(str(error.validator), [])
        choices = [each for each in listed if isinstance(each, str) and isinstance(error.instance, str)]
        return tuple(error.absolute_path), error.message, choices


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
    place = next(filter(None, (find(form, text, cursor[0]) for form in forms)), range(cursor[0], cursor[0]))
    cursor[0] = place.stop
    yield path, place
