"""Digests of source files that ignore comments, docstrings and layout, for cache keys that outlive a rewording."""

import ast
import functools
import re
from collections.abc import Iterable
from pathlib import Path

from llamaroll import _files

_C_TOKEN = re.compile(r"""//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S|\n)""", re.DOTALL)
"""Matches a comment, or else captures a token or the end of a line, which ends a preprocessor directive."""


def files_in(folder: Path) -> list[Path]:
    """Returns the files in a folder and its subfolders, without Python's compiled files and editors' hidden ones."""
    found = [path for path in folder.rglob("[!.]*") if path.is_file() and not path.name.endswith("~")]
    return sorted(path for path in found if path.parent.name != "__pycache__")


def digest(paths: Iterable[Path]) -> str:
    """Returns a key for what the files do. A file that is neither Python nor C counts with every byte."""
    return _files.digest([_digest_of(path.suffix, path.read_bytes()) for path in paths])


@functools.cache
def _digest_of(suffix: str, data: bytes) -> str:
    if suffix == ".py":
        return _files.digest(ast.dump(_WithoutDocstrings().visit(ast.parse(data))))
    if suffix in (".c", ".h"):
        lines = " ".join(filter(None, _C_TOKEN.findall(data.decode()))).split("\n")
        return _files.digest([line.strip() for line in lines if line.strip()])
    return _files.digest(data.hex())


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str) else node
