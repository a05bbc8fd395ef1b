"""Reads the fixes' cases for upstream's test-llama-context from patches/tests/, and adds them to a tree."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llamaroll import _places
from llamaroll._errors import LlamarollError
from llamaroll.source.patch import Patch
from llamaroll.source.recipe import Recipe

_FILE = re.compile(r'// model: (\S+)-(dense|moe)\n+(.*?^struct (\w+) .*? name\(\)[^"]*"([^"]+)".*)', re.M | re.S)
_LIST = re.compile(r"^std::vector<ctx_test_ptr> make_\w+_cases\(\).*?(?=\n    return cases;)", re.M | re.S)


@dataclass(frozen=True)
class Case:
    architecture: str
    kind: str
    text: str
    struct: str
    name: str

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
    return Case(*found.groups())


def _added(source: str, case: Case) -> str:
    """Returns the text of the case's file with the case in it, as the last column of the table."""
    if not (found := _LIST.search(source)):
        raise LlamarollError(f"{case.file} no longer ends in a list of cases. Adapt {__name__} to this base.")
    listed = f"{found[0]}    cases.push_back(std::make_unique<{case.struct}>());\n"
    source = f"{source[: found.start()]}{case.text.rstrip()}\n\n{listed}{source[found.end() :]}"
    if "std::filesystem" in case.text and (include := "#include <filesystem>\n") not in source:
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
