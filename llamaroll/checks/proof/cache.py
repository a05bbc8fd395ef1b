"""Keeps the results of the checks that a proof runs, for as long as nothing that decides them has changed."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamaroll import _code, _files, _places
from llamaroll.build.options import Options
from llamaroll.source.recipe import Recipe


def folder() -> Path:
    return _places.cache() / "proofs"


def code_key(package: Path, *, server: bool) -> str:
    """Returns a digest of the code that decides a verdict of the library or, with `server`, one of llama-server.

    It names the parts of `checks` that do not count, so that a new part counts from the start. Scenario files are not
    among them because each question holds the steps of its own scenarios.
    """
    unused = ["forks", "fuzz", "repro", "upstream", "scenario/suite", *([] if server else ["server"])]
    files = [path for part in ("checks", "harness", "native", "models") for path in _code.files_in(package / part)]
    files = [path for path in files if not any(path.is_relative_to(package / "checks" / part) for part in unused)]
    return _code.digest([*files, package / "_process.py"])


def answer(source: Recipe, options: Options, question: object, work_out: Callable[[], Any]) -> Any:
    """Returns the stored answer to a question about a build, or else works it out. An exception stores nothing."""
    code = code_key(_places.PACKAGE, server=bool(options.programs))
    key = _files.digest([source.tree().id, options.machine(), options.all_defines(), code, question])
    path = folder() / f"{key}.json"
    if not path.exists():
        _files.write(path, json.dumps(work_out()))
    return json.loads(path.read_text())
