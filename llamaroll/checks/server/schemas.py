"""Checks of the grammar that llama-server makes of a JSON schema."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial

from llamaroll.build.result import Build
from llamaroll.checks.server.client import text
from llamaroll.harness import llama_server
from llamaroll.harness.server_models import model

_PART = re.compile(r'("(?:\\.|[^"])*")|(\[[^]]*\]|\{[^}]*\})|([a-z][a-z0-9-]*)| ')


def _pattern(rules: Mapping[str, str], name: str) -> str:
    """Writes a rule that has no recursion as a regular expression."""

    def written(part: re.Match[str]) -> str:
        literal, kept, rule = part.groups()
        return f"(?:{re.escape(json.loads(literal))})" if literal else _pattern(rules, rule) if rule else kept or ""

    return f"(?:{_PART.sub(written, rules[name])})"


def _allows(cases: list[tuple[dict[str, object], str]], build: Build) -> bool:
    with llama_server.serving(build, "-m", model(build, "llama", "target")) as server:
        for schema, value in cases:
            grammar = server.complete(text(3, 1), 1, json_schema=schema, ignore_eos=False)["generation_settings"][
                "grammar"
            ]
            if not re.fullmatch(_pattern(dict(re.findall("(.*) ::= (.*)", grammar)), "root"), value):
                return False
    return True


CHECKS: dict[str, Callable[[Build], bool]] = {
    "grammar-numbers": partial(_allows, [({"type": "number"}, "1e-05"), ({"type": "integer"}, str(2**63))]),
    "grammar-minimum": partial(_allows, [({"type": "integer", "minimum": 115}, "1024")]),
    "schema-wide-bounds": partial(_allows, [({"type": "integer", "maximum": 2**64 - 1}, "7")]),
}
