import subprocess

import pytest
import support

from llamaroll.build.options import compiler
from llamaroll.checks.scenario import parse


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
            for name in (
                "moved-cell",
                "drop-all",
                "restore-truncated",
                "aborted",
                "fork-range",
                "image-rewind",
                "shared-pending",
                "shared-then-apart",
                "shift-unsupported",
                "bad-ids",
            )
        ),
    ],
)
def test_a_repro_fails_on_stock_and_passes_when_patched(tmp_path, stock, patched, name):
    done = support.llamaroll("repro", parse.BUILT_IN / f"{name}.txt", "--arch", "qwen35", "--out", tmp_path)
    assert "It reproduces the failure" in done.stdout
    assert run_repro(tmp_path, stock).returncode in (1, -6)
    done = run_repro(tmp_path, patched)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "exact")


def test_a_scenario_of_replay_mode_is_not_tried_on_stock(tmp_path, patched):
    done = support.llamaroll("repro", "replay-reach", "--arch", "qwen35", "--out", tmp_path)
    assert f"does not fail on {patched.title}" in done.stderr
    assert run_repro(tmp_path, patched).stdout.endswith("exact\n")


def test_a_repro_can_say_every_step(tmp_path, patched):
    support.llamaroll("repro", support.ROOT / "tests/data/scenario-format-1.txt", "--no-edits", "--out", tmp_path)
    assert run_repro(tmp_path, patched).stdout.endswith("exact\n")
    assert "exists" in support.error("repro", "fork-pending", "--out", tmp_path)


@pytest.mark.parametrize("architecture", ["qwen35", pytest.param("nemotron_h", marks=pytest.mark.slow)])
def test_a_repro_can_say_every_step_of_format_2(tmp_path, patched, architecture):
    scenario = support.ROOT / "tests/data/scenario-format-2.txt"
    support.llamaroll("repro", scenario, "--arch", architecture, "--no-edits", "--out", tmp_path)
    assert run_repro(tmp_path, patched).stdout.endswith("exact\n")
    assert "damages a state" in support.error("repro", "damaged-cells", "--out", tmp_path / "other")


@pytest.mark.slow
def test_a_repro_can_change_modes(tmp_path, patched):
    support.llamaroll("repro", "replay-restore", "--arch", "qwen35", "--no-edits", "--out", tmp_path)
    assert run_repro(tmp_path, patched).stdout.endswith("exact\n")


def test_a_program_that_misses_the_failure_is_reported(tmp_path, stock):
    """The scenario fails for want of a warning, and the program looks only at logits."""
    done = support.llamaroll("repro", "window-warning", "--arch", "rwkv7", "--out", tmp_path, status=1)
    assert "does not reproduce the failure" in done.stdout
    assert run_repro(tmp_path, stock).returncode == 0
