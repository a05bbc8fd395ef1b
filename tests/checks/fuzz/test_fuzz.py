import shlex
import subprocess

import pytest
import support

from llamaroll.build.options import compiler
from llamaroll.checks.scenario import parse
from llamaroll.models.architectures import KEYS

REACHED = [
    "aborted decodes",
    "decodes beside a pending rewind",
    "decodes past a sliding window",
    "failed restores",
    "forks with a rewind pending",
    "partial restores",
    "ragged decodes",
    "ranged forks",
    "restores from files",
    "rewinds accepted at the limit",
    "rewinds accepted after a rewind",
    "rewinds refused",
    "saves with a rewind pending",
    "steps in replay mode",
    "whole-context restores",
]


@pytest.fixture
def fuzz(tmp_path):
    def fuzz(*arguments, status=0):
        found = support.report("fuzz", "--out", tmp_path, *arguments, status=status)
        print({key: found[key] for key in ("seconds", "reached", "findings")})
        return found

    return fuzz


def test_a_seeded_run_reaches_everything_and_finds_nothing(fuzz):
    found = fuzz("--seed", 1, "--steps", 20_000)
    assert found["steps_by_model"].keys() == KEYS.keys()
    assert [what for what in REACHED if found["reached"].get(what, 0) < 20] == []


@pytest.mark.slow
def test_a_failure_is_shrunk_saved_and_runs_again(fuzz):
    found = fuzz("--stock", "--arch", "qwen35", "--seed", 1, "--steps", 50_000, "--findings", 6, status=1)["findings"]
    assert {"wrong", "crashed"} <= {finding["verdict"] for finding in found}
    for finding in found:
        assert len(finding["steps"]) <= 10
        again = shlex.split(finding["command"])[2:]
        assert list(support.verdicts(*again, status=1).values()) == [finding["verdict"]]
        assert list(support.verdicts("--arch", "qwen35", "--scenario", finding["file"]).values()) == ["exact"]


def test_a_run_that_reaches_no_rewind_is_no_pass(tmp_path):
    assert "no rewind" in support.error("fuzz", "--arch", "qwen35", "--seconds", 1e-9, "--out", tmp_path)


def run_repro(folder, build):
    flags = [f"-I{build.include_dirs[0]}", f"-L{build.lib_dir}", f"-Wl,-rpath,{build.lib_dir}"]
    command = [*compiler("CC"), "-Wall", "-Wextra", "-Werror", "repro.c", *flags, "-lllama", "-lggml-base", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.run(["./a.out"], cwd=folder, capture_output=True, text=True, env={"GGML_NO_BACKTRACE": "1"})


@pytest.mark.parametrize(
    "name",
    [
        "fork-pending",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("moved-cell", "drop-all", "restore-truncated", "aborted", "fork-range")
        ),
    ],
)
def test_a_repro_fails_on_stock_and_passes_when_patched(tmp_path, stock, patched, name):
    support.llamaroll("repro", parse.BUILT_IN / f"{name}.txt", "--arch", "qwen35", "--out", tmp_path)
    assert run_repro(tmp_path, stock).returncode in (1, -6)
    done = run_repro(tmp_path, patched)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "exact")


def test_a_repro_can_say_every_step(tmp_path, patched):
    support.llamaroll("repro", support.ROOT / "tests/data/scenario-format-1.txt", "--no-edits", "--out", tmp_path)
    assert run_repro(tmp_path, patched).stdout.endswith("exact\n")
    assert "exists" in support.error("repro", "fork-pending", "--out", tmp_path)


@pytest.mark.slow
def test_a_repro_can_change_modes(tmp_path, patched):
    support.llamaroll("repro", "replay-restore", "--arch", "qwen35", "--no-edits", "--out", tmp_path)
    assert run_repro(tmp_path, patched).stdout.endswith("exact\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "needed"),
    [
        ("recurrent-fork-pending", {"rewind", "fork"}),
        ("recurrent-moved-cell", {"rewind"}),
        ("state-pending-copy", {"fork", "save", "restore"}),
    ],
)
def test_a_missing_fix_is_found_unaided(fuzz, patch, needed):
    without = ("--without", patch, *support.QUICKLY)
    found = fuzz(*without, "--seed", 1, "--steps", 60_000, "--findings", 6, status=1)["findings"]
    wrong = [finding["steps"] for finding in found if finding["verdict"] == "wrong"]
    assert any(needed <= {step.split()[0] for step in steps} for steps in wrong)
    assert max(len(finding["steps"]) for finding in found) <= 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "steps"),
    [((), 1_080_000), (("--base", "0.3.35"), 200_000), (("--sanitize",), 15_000)],
    ids=["default", "0.3.35", "sanitized"],
)
def test_a_long_run_finds_nothing(fuzz, choice, steps):
    found = fuzz(*choice, "--seed", 2026, "--steps", steps)
    assert found["reached"]["steps"] >= steps
    assert choice or found["reached"]["steps in replay mode"] >= 500_000
    assert found["not_checked"] == {}
