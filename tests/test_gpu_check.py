"""scripts/gpu-check: its steps, its limit and its report. tests/checks/driver/test_backends.py runs it on Vulkan."""

import os
import shutil
import subprocess
import sys

import pytest
import support

from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.models import tiny


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT / "scripts")
    return __import__("gpu_check")


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    """Runs the script on steps that are shell commands, and returns its exit status and its report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script.options, "can_build_ui", lambda: False)
    monkeypatch.setattr(script.gpu_steps, "timings", lambda *_, **__: [])

    def run(commands, *arguments):
        steps = [script.Step(name, ("sh", "-c", text), name.split()[0]) for name, text in commands.items()]
        monkeypatch.setattr(script.gpu_steps, "checks", lambda *_: steps)
        status = script.gpu_check.main(["--backend", "vulkan", *arguments], standalone_mode=False)
        return status, (tmp_path / "gpu-check/report.md").read_text()

    return run


def test_a_run_goes_on_where_it_stopped_and_repeats_only_errors(run, tmp_path):
    steps = {"check a": "echo a >>ran", "check b": "echo b >>ran; test -e mended || exit 2", "check c": "echo c >>ran"}
    status, report = run(steps, "--one-step")
    assert (status, "check a: passed" in report, "check b: not run" in report) == (3, True, True)
    assert run(steps)[0] == 2
    (tmp_path / "mended").touch()
    assert run(steps)[0] == run(steps)[0] == 0
    assert (tmp_path / "ran").read_text().split() == ["a", "b", "c", "b"]
    with pytest.raises(LlamarollError, match="other options"):
        run(steps, "--seconds", "5")


def test_a_failure_is_reported_as_text_and_the_run_goes_on(run):
    status, report = run({"check <b>": "printf 'wrong\\n# <i>'; exit 1", "check next": "true"})
    assert (status, "check next: passed" in report) == (1, True)
    assert "## check ?b?: FAILED" in report
    assert "\n    wrong\n    # <i>\n" in report


@pytest.mark.parametrize("kind", ["build", "device"])
def test_nothing_runs_without_a_build_and_a_device(run, kind):
    status, report = run({kind: "echo error: no GPU; exit 2", "check": "true"})
    assert (status, "    error: no GPU" in report, "check: not run" in report) == (2, True, True)


def test_at_the_time_limit_a_build_goes_on_and_a_check_has_not_passed(run, script, monkeypatch):
    monkeypatch.setattr(script, "STEP_SECONDS", 1)
    status, report = run({"build": "test -e half || { touch half; sleep 600; }", "check": "sleep 600; true"})
    assert (status, "build: passed" in report, "check: stopped at the time limit" in report) == (2, True, True)


@pytest.mark.parametrize(("device", "shown"), [("llvmpipe (LLVM 20)", False), ("NVIDIA H100", True)])
def test_a_software_drivers_times_are_left_out(run, device, shown):
    assert ("42 ms" in run({"device": f"echo '{device}'", "timing": "echo $((6 * 7)) ms"})[1]) == shown


def test_cuda_runs_with_its_replay_op_and_without(run, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_CUDA_REPLAY", "1")
    steps = {kind: f"echo {kind}$GGML_CUDA_REPLAY >>ran" for kind in ("build", "check", "timing")}
    assert "$ GGML_CUDA_REPLAY=1 sh" in run(steps, "--backend", "cuda")[1]
    assert (tmp_path / "ran").read_text().split() == ["build0", "check0", "check1", "timing0", "timing1"]


def test_the_plan_has_every_architecture_and_every_way_of_offloading(script, tmp_path):
    choice = Choice(backend="cuda")
    steps = script.gpu_steps.checks(choice, [], None, 60, tmp_path)
    steps += script.gpu_steps.timings(choice, None, software=False)
    assert len({step.name for step in steps}) == len(steps)
    lines = [" ".join(step.command) for step in steps]
    assert all("--backend cuda" in line for line in lines)
    whole = [line.split()[-1] for line in lines if " check --backend cuda --thorough --arch" in line]
    assert ",".join(whole).split(",") == list(tiny.known_to("0.3.38"))
    for command in ("check", "fuzz"):
        for option in ("--gpu-layers 2", "--no-kv-offload"):
            assert any(f" {command} --backend cuda {option}" in line for line in lines)
    assert [line.split()[-1] for line in lines if "time_mtp" in line] == ["1", "2", "3"]


@pytest.mark.slow
def test_mtp_is_timed_with_snapshots_and_replay(server_build):
    lines = support.python(support.ROOT / "scripts/time_mtp.py", "--quick-build", "--depth", 2, "--tiny").stdout
    rounds = {line[:12].strip(): float(line.split()[-1]) for line in lines.splitlines()[-3:]}
    assert rounds["no drafts"] == 1 < rounds["snapshots"] == rounds["replay"] < 3


@pytest.mark.slow
def test_a_prepared_folder_is_all_that_a_new_machine_needs(tmp_path):
    script, files, copy = "scripts/gpu-check", tmp_path / "my files", tmp_path / "checkout"
    support.python(support.ROOT / "scripts/gpu_check.py", "--prepare", files)
    shutil.copytree(support.ROOT, copy, ignore=shutil.ignore_patterns(".*", "vendor", "__pycache__"))
    # The only index that the copy knows is a folder that does not exist.
    env = os.environ | {"PIP_INDEX_URL": (tmp_path / "none").as_uri(), "PIP_EXTRA_INDEX_URL": ""}
    env |= {"PIP_CONFIG_FILE": os.devnull, "LLAMAROLL_CACHE": str(tmp_path / "cache"), "PYTHON": sys.executable}
    # CMake stops at this script, so the build gets as far as patching the source, and compiles nothing.
    (tmp_path / "stop.cmake").write_text('message(FATAL_ERROR "the source is here")')
    options = ["--backend", "cpu", f"-DCMAKE_PROJECT_INCLUDE={tmp_path}/stop.cmake", "--offline"]
    done = subprocess.run([script, *options, tmp_path], cwd=copy, env=env, capture_output=True, text=True)
    assert (done.returncode, "not a prepared folder" in done.stderr) == (2, True)
    done = subprocess.run([script, *options, files], cwd=copy, env=env, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "the source is here" in (copy / "gpu-check/report.md").read_text(), done.stdout
