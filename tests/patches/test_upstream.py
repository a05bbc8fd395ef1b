"""llama.cpp's own tests, on the patched trees."""

import os
import shutil
import subprocess

import pytest

from llamaroll.build.choice import Choice, compile_
from llamaroll.build.options import Options
from llamaroll.checks.upstream import cases
from llamaroll.source import recipe

pytestmark = pytest.mark.slow


def run(build, program, *arguments, cwd):
    env = os.environ | {"GGML_SCHED_DEBUG_REALLOC": "1"}
    done = subprocess.run([build.bin_dir / program, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
    return done.stdout + done.stderr


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    yield tmp_path / "models"
    shutil.rmtree(tmp_path / "models")


@pytest.fixture(scope="module")
def programs():
    """The whole series, with the tests of its fixes."""
    full = recipe.of_series()
    tests = cases.as_patch(full, [case for each in full.patches if (case := cases.of(each.name))])
    return compile_(full.plus([tests]), Options(programs=("test-llama-archs", "test-llama-context"), quick=True))


def test_llama_archs(programs, tmp_path):
    assert "qwen35" in run(programs, "test-llama-archs", "-s", "1", cwd=tmp_path)


def test_llama_context(programs, models):
    run(programs, "test-llama-archs", "-s", "1", "-o", models, cwd=models.parent)
    table = run(programs, "test-llama-context", "--models", models, cwd=models.parent)
    assert "rs-cp" in table
    assert "dsv4-cp" in table


def test_recurrent_state_rollback_on_the_second_base(models):
    programs = Choice(base="0.3.35", quick_build=True).build(("test-llama-archs", "test-recurrent-state-rollback"))
    for architecture, file in (("kimi-k3", "moe"), ("qwen35", "dense"), ("nemotron_h", "dense")):
        subprocess.run([programs.bin_dir / "test-llama-archs", "-a", architecture, "-o", models], check=True)
        command = [programs.bin_dir / "test-recurrent-state-rollback", "-m", models / f"{architecture}-{file}.gguf"]
        assert "restored successfully" in subprocess.run(command, capture_output=True, text=True, check=True).stderr
