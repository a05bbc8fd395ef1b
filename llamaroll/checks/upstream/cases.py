"""Reads the fixes' cases for upstream's test-llama-context from patches/tests/, and adds them to a tree."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llamaroll import _places
from llamaroll._errors import LlamarollError
from llamaroll.source.patch import Patch
from llamaroll.source.recipe import Recipe

_NAME = r'(?: name\(\)[^"]*| arch_test\(\w+,\s*"[^"]+",\s*)"([^"]+)"'
_FILE = re.compile(rf"// model: (\S+)-(dense|moe)\n+(.*?^struct (\w+) .*?{_NAME}.*)", re.M | re.S)
_INCLUDE = re.compile(r'^#include "helpers.h"\n+', re.M)
_HELPER = re.compile(r"^(?:#define|struct|using|static [^(]*?) (\w+)(?=\(| [:={])", re.M)
_LIST = re.compile(r"^std::vector<ctx_test_ptr> make_\w+_cases\(\).*?(?=\n    return cases;)", re.M | re.S)


@dataclass(frozen=True)
class Case:
    architecture: str
    kind: str
    text: str
    struct: str
    name: str
    helpers: tuple[str, ...] = ()
    """The shared definitions that must stand before it, in their order."""

    @property
    def model(self) -> str:
        """The file that test-llama-archs writes for it."""
        return f"{self.architecture}-{self.kind}.gguf"

    @property
    def file(self) -> str:
        """The file of the harness that it belongs in."""
        return f"tests/llama-context/cases-{'rs' if 'TEST_GROUP_RS' in self.text else 'kv'}.cpp"


def of(fix: str) -> Case | None:
    if not (path := _places.patches() / "tests" / f"{fix}.cpp").exists():
        return None
    if not (found := _FILE.match(path.read_text("utf-8-sig"))):
        raise LlamarollError(f"{path} is no case. Write `// model: NAME-dense` or `NAME-moe`, and then one struct.")
    architecture, kind, text, struct, name = found.groups()
    helpers = _used(path.with_name("helpers.h").read_text("utf-8-sig"), text) if _INCLUDE.search(text) else ()
    return Case(architecture, kind, _INCLUDE.sub("", text), struct, name, helpers)


def _used(header: str, text: str) -> tuple[str, ...]:
    """Returns the definitions of a header that a text needs. Upstream's compiler would warn of any other."""
    used: list[str] = []
    for definition in reversed(re.split(r"\n\n+(?=\S)", header.strip())):
        code = re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", "\n".join([text, *used]))
        if (found := _HELPER.search(definition)) and found[1] in re.findall(r"\w+", code):
            used.insert(0, definition)
    return tuple(used)


def _added(source: str, case: Case) -> str:
    """Returns the text of the case's file with the case in it, as the last column of the table."""
    if not (found := _LIST.search(source)):
        raise LlamarollError(f"{case.file} no longer ends in a list of cases. Adapt {__name__} to this base.")
    listed = f"{found[0]}    cases.push_back(std::make_unique<{case.struct}>());\n"
    text = "\n\n".join([*(helper for helper in case.helpers if helper not in source), case.text.rstrip()])
    source = f"{source[: found.start()]}{text}\n\n{listed}{source[found.end() :]}"
    if "std::filesystem" in text and (include := "#include <filesystem>\n") not in source:
        later = next(line for line in re.findall(r"^#include <.*\n", source, re.M) if line > include)
        source = source.replace(later, include + later, 1)
    return source


def as_patch(source: Recipe, cases: Sequence[Case]) -> Patch:
    """Returns the patch that adds the cases to a recipe's base."""
    (repo, commit), diff = source.pristine(), ""
    for file in dict.fromkeys(case.file for case in cases):
        new = old = repo.raw("show", f"{commit}:{file}")
        for case in cases:
            new = _added(new, case) if case.file == file else new
        lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{file}", f"b/{file}")
        diff += f"diff --git a/{file} b/{file}\n{''.join(lines)}"
    return Patch("tests", "Tests\n", diff)
