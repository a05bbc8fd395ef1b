"""The files that GitHub runs, and how a checkout fares on other systems."""

import fnmatch
import os
import shlex
import shutil
import subprocess
import sys

import junitparser
import pytest
import support
import yaml

from llamaroll.source import recipe

ACTION = yaml.safe_load((support.ROOT / "action.yml").read_text())
WORKFLOWS = sorted((support.ROOT / ".github/workflows").glob("*.yml"))
RELEASE = yaml.safe_load((support.ROOT / ".github/workflows/release.yml").read_text())["jobs"]


def test_nothing_is_interpolated_into_a_shell():
    jobs = [job for path in WORKFLOWS for job in yaml.safe_load(path.read_text())["jobs"].values()]
    scripts = [step["run"] for job in [ACTION["runs"], *jobs] for step in job["steps"] if "run" in step]
    assert scripts
    assert not [script for script in scripts if "${{" in script]


def test_a_release_gets_the_wheels_and_no_other_artifact():
    [download] = [step["with"] for step in RELEASE["draft"]["steps"] if "download-artifact" in step.get("uses", "")]
    [upload] = [step["with"] for step in RELEASE["wheel"]["steps"] if "upload-artifact" in step.get("uses", "")]
    names = [upload["name"], "me~llamaroll~A1B2C3.dockerbuild"]
    assert fnmatch.filter(names, download.get("pattern", "*")) == [upload["name"]]


@pytest.mark.parametrize("job", ["wheel", "image"])
def test_a_job_that_compiles_cuda_first_frees_the_disk(job):
    steps = [step.get("run") or step["uses"] for step in RELEASE[job]["steps"]]
    build = next(i for i, step in enumerate(steps) if "--cuda" in step or "build-push" in step)
    assert ".github/free-disk" in steps[1:build]
    assert os.access(support.ROOT / ".github/free-disk", os.X_OK)


def run_action(folder, **inputs):
    """Run the action's build and check as a runner would. Returns the status of the last one that ran.

    They use this machine's cache, so the step that prunes the cache is left out.
    """
    values = {f"inputs.{name}": inputs.get(name, entry["default"]) for name, entry in ACTION["inputs"].items()}
    values["steps.python.outputs.python-path"] = sys.executable
    files = {"GITHUB_OUTPUT": str(folder / "output"), "GITHUB_STEP_SUMMARY": str(folder / "summary")}
    for step in [step for step in ACTION["runs"]["steps"] if step.get("name") in ("Build", "Check")]:
        given = {name: values[value.strip("${} ")] for name, value in step["env"].items() if name != "LLAMAROLL_CACHE"}
        env = os.environ | given | files | {"GITHUB_ACTION_PATH": str(support.ROOT)}
        if status := subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=folder, env=env).returncode:
            break
    return status


def test_the_actions_commands(tmp_path):
    assert run_action(tmp_path, source="", base="0.3.38", shard="2/4", architectures="qwen35,kimi-k3") == 0
    assert (tmp_path / "output").read_text().startswith("lib-dir=/")
    assert "The contract holds" in (tmp_path / "summary").read_text()
    assert junitparser.JUnitXml.fromfile(str(tmp_path / "llamaroll-junit.xml")).tests > 10


@pytest.mark.slow
def test_with_a_baseline_the_action_fails_only_for_a_new_fault(tmp_path):
    recipe.choose(stock=True).tree().mirror(fork := tmp_path / "fork", tmp_path / "index")
    inputs = {"source": str(fork), "architectures": "qwen35", "baseline": str(tmp_path / "baseline")}
    support.llamaroll("check", "--source", fork, "--arch", "qwen35", "--write-baseline", inputs["baseline"])
    assert "wrong" in (tmp_path / "baseline").read_text()
    assert run_action(tmp_path, **inputs) == 0
    assert "rewind-depths" not in (tmp_path / "summary").read_text()
    source = fork / "src/llama-memory-recurrent.cpp"
    source.write_text(source.read_text().replace("(uint32_t) rollback)", "(uint32_t) rollback - 1)"))
    assert run_action(tmp_path, **inputs) == 1
    assert "rewind-depths" in (tmp_path / "summary").read_text()


def test_an_input_is_never_run(tmp_path):
    assert run_action(tmp_path, source="$(touch ran); touch ran") == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_workflows_pass_actionlint(tmp_path):
    program = shutil.which("actionlint")
    if not program:
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", tmp_path / "env", "-c", "conda-forge", "actionlint"], check=True
        )
        program = tmp_path / "env/bin/actionlint"
    done = subprocess.run([program, *WORKFLOWS], cwd=support.ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_autocrlf_leaves_a_checkout_as_it_is(tmp_path):
    names = ["patches/series", "patches/fixes/library/fork-range.patch", "scripts/llamaroll"]
    support.git(support.ROOT, "-c", "core.autocrlf=true", "checkout-index", f"--prefix={tmp_path}/", *names)
    assert not [name for name in names if b"\r" in (tmp_path / name).read_bytes()]


def test_windows_is_told_that_it_is_not_supported():
    program = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import llamaroll.cli"
    assert "does not support Windows" in support.python("-c", program, status=1).stderr.splitlines()[-1]


def test_the_drop_in_explains_a_build_that_has_no_base(tmp_path):
    (tmp_path / "manifest.json").write_text('{"base": null}')
    done = support.python("-c", "import llamaroll.compat", env={"LLAMA_CPP_LIB_PATH": f"{tmp_path}/lib"}, status=1)
    assert "None" not in done.stderr.splitlines()[-1]
    assert "--source" in done.stderr.splitlines()[-1]


def test_the_action_prunes_and_saves_its_cache_after_a_failure_too(tmp_path):
    *_, prune, save = ACTION["runs"]["steps"]
    for name in "abc":
        (tmp_path / "builds" / name).mkdir(parents=True)
        shutil.copy(support.ROOT / "tests/data/manifest-format-1.json", tmp_path / "builds" / name / "manifest.json")
    scripts = shutil.copytree(support.ROOT / "scripts", tmp_path / "scripts")
    (scripts / "llamaroll").write_text(f'#!/bin/sh\nexec {shlex.join(support.COMMAND)} "$@"')  # This needs no set-up.
    env = os.environ | {"LLAMAROLL_CACHE": str(tmp_path), "GITHUB_ACTION_PATH": str(tmp_path)}
    subprocess.run(["bash", "-c", prune["run"]], env=env, check=True)
    assert len(list((tmp_path / "builds").iterdir())) == 2
    assert save["uses"].startswith("actions/cache/save@")
    assert all("!cancelled()" in step["if"] for step in (prune, save))


def test_set_up_keeps_the_environment_that_it_runs_in(tmp_path):
    """As when pyproject.toml has changed, and the checkout's environment is the active one. pip is a stand-in."""
    venv = tmp_path / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "pip.py").touch()
    (tmp_path / "pyproject.toml").touch()
    (stamp := venv / "ready-hub").write_text("old")
    script = support.ROOT / "scripts/environment.py"
    subprocess.run([venv / "bin/python", script, venv, f"{tmp_path}[hub]", stamp, "new"], check=True)
    assert stamp.read_text() == "new"


@pytest.mark.parametrize("backend", ["cpu", "cuda", "vulkan"])
def test_the_containers_script_builds_a_folder_for_its_backend(tmp_path, backend):
    """Stand-ins print what the package manager and scripts/wheel are asked for."""
    for name in ("apt-get", "wheel"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    script, env = shutil.copy(support.ROOT / "scripts/container", tmp_path), {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    build, runtime = (
        subprocess.check_output([script, step, backend, "/out"], env=env, text=True) for step in ("build", "runtime")
    )
    assert f"wheel --folder-only --backend {backend} --out /out" in build
    assert ("glslc" in build, "libvulkan1" in runtime, "g++" in runtime) == (backend == "vulkan",) * 2 + (False,)
