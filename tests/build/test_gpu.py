"""Who gets the GPU without naming a backend. Scripts stand in for nvcc and nvidia-smi."""

import json
import logging
import sys
from pathlib import Path

import pytest
import support

import llamaroll
from llamaroll.build import bundled
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.result import Build
from llamaroll.cli import llamaroll as command
from llamaroll.cli.fitting import within_memory
from llamaroll.models import header
from llamaroll.native.library import Library


@pytest.fixture
def decided(capsys):
    """Gives the backend, and all that was said about it, which is one line at most."""

    def decided(**options):
        backend, said = with_gpu(Choice(**options)).backend, capsys.readouterr()
        assert (said.out, said.err.count("\n")) == ("", bool(said.err))
        return backend, said.err

    return decided


@pytest.fixture
def ready(machine):
    machine.toolkit()
    machine.cards("8.6")
    return machine


def test_a_card_is_chosen_and_named(ready, decided):
    backend, line = decided()
    assert (backend, "Using the Card 8.6 through CUDA" in line, "--backend cpu" in line) == ("cuda", True, True)


def test_without_a_visible_card_nothing_is_said(ready, decided, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert decided() == (None, "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    ready.cards()
    assert decided() == (None, "")


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "cpu"},
        {"backend": "vulkan"},
        {"gpu_layers": 0},
        {"define": ("GGML_HIP=ON",)},
        {"lib": Path("lib")},
        {"sanitize": True},
    ],
)
def test_the_users_own_choice_stands(ready, decided, options):
    assert decided(**options) == (options.get("backend"), "")


@pytest.mark.parametrize(
    ("toolkit", "card", "driver", "reason", "step"),
    [
        (None, "8.6", "13.0", "there is no CUDA compiler", 'pip install ".[cuda]"'),
        (None, "6.1", "13.0", "there is no CUDA compiler", "CUDACXX"),
        (None, "8.6", "12.4", "there is no CUDA compiler", "driver"),
        ({"release": "11.5"}, "8.9", "13.0", "nvcc 11.5 does not serve the Card 8.9", 'pip install ".[cuda]"'),
        ({"headers": False}, "8.9", "13.0", "headers of cuBLAS", 'pip install ".[cuda]"'),
        ({}, "6.1", "13.0", "nvcc 13.0 does not serve the Card 6.1", "CUDACXX"),
        ({}, "8.6", "12.4", "needs a newer driver", "CUDACXX"),
    ],
)
def test_a_card_that_cannot_be_built_for_gets_a_next_step(machine, decided, toolkit, card, driver, reason, step):
    machine.cards(card, driver=driver)
    if toolkit is not None:
        machine.toolkit(**toolkit)
    backend, line = decided()
    assert (backend, line.startswith(f"Using the CPU and not the Card {card}")) == (None, True)
    assert reason in line
    assert step in line


def test_an_old_card_can_be_hidden(ready, decided, monkeypatch):
    ready.cards("6.1", "8.6")
    assert decided()[0] is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1abc")
    assert decided()[0] == "cuda"


def test_nvcc_alone_is_not_enough(ready, decided, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "absent-c++")
        assert "absent-c++ was not found" in decided()[1]
    (tmp_path / "file").touch()
    monkeypatch.setenv("LLAMAROLL_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setenv("CUDACXX", str(ready.wheels()))
    assert "LLAMAROLL_CACHE" in decided()[1]


def test_a_cached_build_needs_no_compiler(ready, decided, project, monkeypatch):
    project.build("--backend", "cuda")
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    (ready.bin / "nvcc").unlink()
    assert decided()[0] == "cuda"
    ready.cards("9.0")
    assert decided()[0] is None


def test_metal_is_compiled_only_for_layers_that_were_asked_for(machine, decided, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert (decided()[0], decided(gpu_layers=3)[0]) == (None, "metal")


def test_a_wheel_for_another_gpu_backend_keeps_it(ready, decided, monkeypatch):
    monkeypatch.setattr(bundled, "build", lambda: Build(Path("lib"), (), {"options": {"targets": []}}, "vulkan"))
    assert (decided()[0], decided(stock=True)[0]) == ("vulkan", "cuda")


class Asked(Exception):
    pass


@pytest.fixture
def asked(ready, monkeypatch):
    """Gives the backend of the first build that a call asks for."""

    def build(choice, *_, **__):
        raise Asked(choice.backend or "cpu")

    def asked(function, *arguments, **options):
        with pytest.raises(Asked) as caught:
            function(*arguments, **options)
        return caught.value.args[0]

    monkeypatch.setattr(Choice, "build", build)
    monkeypatch.setattr(Library, "current", None)
    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    return asked


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        *((line, "cuda") for line in ("serve M", "doctor M", "generate M hello", "run -- true", "env", "build")),
        *((line, "cpu") for line in ("check", "fuzz", "count", "bench", "serve --backend cpu M")),
    ],
)
def test_commands_that_run_a_model_choose_the_gpu_and_checks_do_not(asked, line, backend, caplog):
    for name in ("llamaroll", "llamaroll.llama"):  # A command sets these levels, and caplog puts them back.
        caplog.set_level(logging.NOTSET, name)
    words = [str(support.tiny_model("qwen35")) if word == "M" else word for word in line.split()]
    assert asked(command.main, words, standalone_mode=False) == backend


def test_load_chooses_the_gpu_for_layers(asked):
    model = support.tiny_model("qwen35")
    assert asked(llamaroll.load, model, gpu_layers=-1) == "cuda"
    assert asked(llamaroll.load, model) == asked(llamaroll.load, model, gpu_layers=-1, backend="cpu") == "cpu"


def test_a_program_is_run_on_the_gpus_build(ready, project):
    done = project.run("run", "--", "sh", "-c", 'cat "$LLAMA_CPP_LIB_PATH/../manifest.json"')
    assert json.loads(done.stdout)["options"]["cmake"]["CMAKE_CUDA_ARCHITECTURES"] == "86-real"
    assert done.stderr.count("through CUDA") == 1


def test_a_model_that_is_too_large_gets_a_share_of_its_layers(ready, tmp_path):
    (model := tmp_path / "model.gguf").write_bytes(support.tiny_model("qwen35").read_bytes())
    with model.open("r+b") as file:
        file.truncate(30 << 20)
    assert within_memory(Choice(backend="cuda"), model).gpu_layers is None
    ready.cards("8.6", mib=20)
    assert within_memory(Choice(backend="cuda"), model).gpu_layers == header.layers_of(model) // 2 > 0
    assert within_memory(Choice(backend="cuda", gpu_layers=99), model).gpu_layers == 99
