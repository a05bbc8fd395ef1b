"""What a cached proof outlives, and what it does not."""

import shutil

import pytest
import support

from llamaroll import _code
from llamaroll.build.options import TOOLS, Options
from llamaroll.checks.proof import cache
from llamaroll.checks.proof.prover import Prover
from llamaroll.checks.scenario import parse
from llamaroll.checks.server import catalogue
from llamaroll.source import recipe


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(support.ROOT / "llamaroll", tmp_path_factory.mktemp("copy") / "llamaroll", ignore=ignore)


@pytest.mark.parametrize(
    ("file", "addition", "changes"),
    [
        ("checks/oracle/verdict.py", "LIMIT = 1", {"library", "server"}),
        ("checks/oracle/deep/new.py", "LIMIT = 1", {"library", "server"}),
        ("native/gates.c", "int limit;", {"library", "server"}),
        ("models/shapes.json", " ", {"library", "server"}),
        ("models/weights.py", "LIMIT = 1", {"library", "server"}),
        ("checks/server/slots.py", "LIMIT = 1", {"server"}),
        ("harness/pool.py", "LIMIT = 1", {"library", "server"}),
        ("checks/fuzz/shrink.py", "LIMIT = 1", set()),
        ("checks/repro/repro.c.in", "int limit;", set()),
        ("checks/upstream/cases.py", "LIMIT = 1", set()),
        ("models/weights.py", '# A comment.\n"""A docstring."""', set()),
        ("native/gates.c", "// A comment.\n/* And\n   another. */", set()),
    ],
)
def test_which_edits_change_the_key(package, file, addition, changes):
    def keys():
        return {kind: cache.code_key(package, server=kind == "server") for kind in ("library", "server")}

    before, path = keys(), package / file
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as stream:
        stream.write(f"{addition}\n")
    assert {kind for kind, key in keys().items() if key != before[kind]} == changes


@pytest.mark.parametrize(
    ("name", "one", "other", "same"),
    [
        ("a.py", 'def f():\n    """Old."""\n    return 1  # old\n', "def f():\n\n    return (\n        1)\n", True),
        ("a.py", 'x = "# old"', 'x = "# new"', False),
        ("a.c", "int a; // it's old\nint b; /* \" */", "int a;\n\n  int b;", True),
        ("a.c", 'char * a = "// old";', 'char * a = "// new";', False),
        ("a.c", 'char * a = "a b";', 'char * a = "a  b";', False),
        ("a.c", "#define A\nint b;", "#define A int b;", False),
    ],
)
def test_only_comments_and_layout_are_ignored(tmp_path, name, one, other, same):
    digests = set()
    for text in (one, other):
        (tmp_path / name).write_text(text)
        digests.add(_code.digest([tmp_path / name]))
    assert (len(digests) == 1) == same


class BuildError(Exception):
    pass


@pytest.fixture
def toy_series(project, monkeypatch):
    """Gives the toy's series, after setting the trailer that proves its first patch."""
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)

    def toy_series(trailer):
        path = project.patches / "first.patch"
        path.write_text(path.read_text().replace("Bases:", f"{trailer}\nBases:"))
        return recipe.of_series(sdist=project.sdist)

    return toy_series


def test_a_scenario_counts_by_its_steps_and_not_by_its_comments(toy_series, project, monkeypatch):
    builds, full = [], toy_series("Proved-By: mine")
    monkeypatch.setattr(parse, "find", lambda names, find=parse.find: find([str(project.root / "mine.txt")]))
    monkeypatch.setattr(Prover, "_check", lambda *_: {})
    for text in ("about Old.\ndecode 0:5\n", "about New.\n# Why.\ndecode 0:5\n", "decode 0:6\n"):
        (project.root / "mine.txt").write_text(text)
        Prover(full, lambda source, options: builds.append(text), Options()).patch("first")  # noqa: B023
    assert builds == ["about Old.\ndecode 0:5\n"] * 2 + ["decode 0:6\n"] * 2


def test_a_server_proof_builds_only_the_server_and_builds_it_quickly(toy_series):
    def build(source, options):
        raise BuildError(options)

    with pytest.raises(BuildError) as asked:
        Prover(toy_series(f"Proved-By: {next(iter(catalogue.CHECKS))}"), build, Options()).patch("first")
    [options] = asked.value.args
    assert options.programs == ("llama-server", "ggml-rpc-server")
    assert options.all_defines() == Options(programs=TOOLS, quick=True).all_defines()


def test_a_borrowed_proof_says_so(toy_series, project, monkeypatch):
    path = project.patches / "second.patch"
    path.write_text(path.read_text().replace("Bases:", "Needs: first\nProved-By: isolation\nBases:"))
    monkeypatch.setattr(Prover, "_compare", lambda *_: ({"qwen35": "wrong"}, None))
    proof = Prover(toy_series("Enables: second"), None, Options()).patch("first")
    assert (proof.holds, proof.borrowed_from) == (True, "second")
    assert proof.reason.startswith("it borrows the proof of second")
