"""Which tests `scripts/test` runs, on how many processes, and that the scheduled workflow leaves none out."""

import os
import shutil
import subprocess

import pytest
import shards
import support
import yaml

from llamaroll._cpus import cores

SAMPLE = """
import pytest
pytestmark = pytest.mark.slow
def test_long(): pass
@pytest.mark.quick
def test_short(): pass
@pytest.mark.quick(size=1)
@pytest.mark.parametrize("size", [1, 2])
def test_sized(size): pass
"""


@pytest.mark.parametrize(
    ("arguments", "passed"),
    [
        ([], {"short", "sized[1]"}),
        (["tests/test_wheel.py"], {"short", "sized[1]"}),
        (["--all"], {"long", "short", "sized[1]", "sized[2]"}),
        (["--shard", "packages"], {"long", "sized[2]"}),
        (["--shard", "library"], set()),
    ],
    ids=["quick", "named", "all", "shard", "other shard"],
)
def test_what_runs_and_only_the_whole_quick_tier_runs_in_parallel(tmp_path, arguments, passed):
    (tmp_path / "tests").mkdir()
    for name in ("pyproject.toml", "tests/conftest.py"):
        shutil.copy(support.ROOT / name, tmp_path / name)
    (tmp_path / "tests/test_wheel.py").write_text(SAMPLE)
    paths = os.pathsep.join([str(support.ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_XDIST_WORKER": ""}
    command = ["-m", "pytest", "-p", "xdist.plugin", "-v", "-rp", *arguments]
    printed = support.python(*command, cwd=tmp_path, env=env, status=0 if passed else 5).stdout
    assert {line.partition("::test_")[2] for line in printed.splitlines() if line.startswith("PASSED")} == passed
    assert ("[gw0]" in printed) == (not arguments and cores() > 1)


def test_the_script_joins_our_options_to_their_values(tmp_path):
    """The environment's Python is a stand-in that prints its arguments."""
    script = shutil.copy(support.ROOT / "scripts/test", tmp_path)
    (tmp_path / "environment.sh").write_text("root=. venv=.; ensure_environment() { :; }")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text('#!/bin/sh\nprintf "%s|" "$@"')
    (tmp_path / "bin/python").chmod(0o755)
    printed = subprocess.check_output([script, "--shard", "upstream", "-x", "--build", "a b"], cwd=tmp_path, text=True)
    assert printed == "-m|pytest|--shard=upstream|-x|--build=a b|"
    assert subprocess.check_output([script], cwd=tmp_path, text=True) == "-m|pytest|"


def test_the_workflow_runs_every_shard():
    [job] = yaml.safe_load((support.ROOT / ".github/workflows/slow.yml").read_text())["jobs"].values()
    assert [entry["shard"] for entry in job["strategy"]["matrix"]["include"]] == list(shards.STARTS)


def test_a_shard_names_only_tests_that_exist():
    for start in (start for starts in shards.STARTS.values() for start in starts):
        path, _, test = start.partition("::")
        assert (support.ROOT / "tests" / path).exists()
        assert not test or f"def {test.partition('[')[0]}" in (support.ROOT / "tests" / path).read_text()


def test_the_longest_start_decides_the_shard():
    ids = ["new/test_new.py::test_it", "checks/proof/test_new.py::test_it"]
    ids += [f"{shards.WHOLE_PROOF}[{base}]" for base in ("0.3.38", "0.3.35")]
    assert [shards.of(f"tests/{each}") for each in ids] == ["library", "variants", "proof", "proof-second-base"]
