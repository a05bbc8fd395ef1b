"""scripts/gpu-check: its steps, its limit and its report. tests/checks/driver/test_backends.py runs it on Vulkan."""

import math
import os
import shutil
import subprocess
import sys

import pytest
import support

from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.harness import server_models
from llamaroll.models import sized, tiny
from llamaroll.native import devices
from llamaroll.native.model import tensors_wanted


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


def test_after_its_minutes_a_run_stops_and_leaves_the_step_that_it_cut_for_the_next(run, tmp_path):
    steps = {"check a": "true", "check b": "test -e fast || sleep 600", "check c": "true"}
    status, report = run(steps, "--minutes", "0.03")
    assert (status, "check a: passed" in report, report.count(": not run")) == (3, True, 2)
    (tmp_path / "fast").touch()
    assert run(steps)[0] == 0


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
    tables = [(words[2], words[-1]) for step in steps if "time_full_size" in (words := step.command)[1]]
    assert tables == [(table, shape) for shape in sized.FULL for table in ("rounds", "servers")]


def test_a_short_run_keeps_a_check_and_the_full_size_tables(script, monkeypatch, tmp_path):
    ran = []
    monkeypatch.setattr(script, "perform", lambda step, _: ran.append(step.name) or script.Result("passed", 0, ""))
    assert script.gpu_check.main(["--backend", "cuda", "--short", "-o", tmp_path], standalone_mode=False) == 0
    assert ran[:6] == ["build", "device", "check", "fuzz", "build llama-server", "build stock"]
    assert ran[6:] == [f"{table} of {shape}" for shape in sized.FULL for table in ("rounds", "servers")]


@pytest.fixture
def timing(script):
    return __import__("time_full_size")


def test_a_shape_keeps_as_many_layers_as_the_memory_holds(timing):
    dense, mixture = sized.FULL.values()
    fitting = [timing.layers_within(gib << 30, dense, copies=2) for gib in (0, 12, 24, 80)]
    assert fitting == [4, 12, 40, 64]
    assert timing.layers_within(24 << 30, mixture, copies=1, states=100 << 20) == 36


def test_a_devices_memory_is_asked_of_ggml(timing, library):
    cpu = library.c.ggml_backend_dev_by_type(library.c.GGML_BACKEND_DEVICE_TYPE_CPU)
    assert devices.memory(library, cpu) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert timing._memory(Choice(), library.build) == 0


@pytest.mark.parametrize("name", sized.FULL)
def test_a_full_shape_has_the_published_number_of_weights(library, name):
    shape = sized.FULL[name]
    keys = shape.keys_with(shape.layers)
    shapes = sized.qwen35_shapes(shape.architecture, keys, lambda path: tensors_wanted(library, path))
    sizes = {name: math.prod(dims) for name, dims in shapes.items() if not sized.STRAY.search(name)}
    assert round(sum(sizes.values()) / 1e9, 1) == {"qwen3.5-27b": 27.3, "qwen3.5-35b-a3b": 35.5}[name]
    assert f"blk.{shape.layers}.nextn.eh_proj.weight" in sizes


@pytest.mark.slow
def test_acceptance_is_simulated_at_whatever_depth_a_server_has(timing, server_build):
    model = server_models.model(server_build, "qwen35", "target", server_models.MTP)
    flags = ["-m", model, "-t", 1, "--spec-type", "draft-mtp", "--spec-draft-n-max", 5]
    with timing._server(server_build, flags, simulated=True) as server:
        found = timing.throughput(server, clients=4, tokens=128, text=False)
    assert found.tokens_a_round == pytest.approx(sum(0.75**i for i in range(6)), rel=0.1)


@pytest.mark.slow
def test_the_servers_table_has_each_rival_with_each_drafter(server_build, stock_server_build):
    command = (support.ROOT / "scripts/time_full_size.py", "servers", "--quick-build", "--shape", "tiny")
    rows = support.python(*command, "--tokens", 16).stdout.splitlines()[3:]
    kept = {(row[:13].strip(), row[13:24].strip(), int(row[24:32])): float(row.split()[-1]) for row in rows}
    kinds = [("no drafts", 1), ("no drafts", 4), ("MTP", 1), ("MTP", 4), ("draft model", 1)]
    assert set(kept) == {(kind, rival, n) for kind, n in kinds for rival in ("stock", "stock -bs", "ours")}
    assert all((tokens > 1) == (kind != "no drafts") for (kind, _, _), tokens in kept.items())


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
