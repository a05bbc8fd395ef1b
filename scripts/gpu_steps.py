"""The steps of scripts/gpu-check. Each is one command."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll.build.choice import Choice
from llamaroll.models import header, sized, tiny
from llamaroll.source import bases

LLAMAROLL = (sys.executable, "-P", "-m", "llamaroll")
_TIME = (sys.executable, str(Path(__file__).with_name("time_full_size.py")))
_ARCHITECTURES_IN_A_STEP = 4
_ONE_OF_EACH_KIND = ("qwen35", "kimi-linear", "nemotron_h", "mamba", "lfm2")
_SOME_LAYERS = 2
"""llama.cpp counts the output as a layer, so this offloads only the last layer of a model."""


@dataclass(frozen=True)
class Step:
    name: str
    command: tuple[str, ...]
    kind: str = "check"
    """A `build` goes on where it was stopped. Nothing runs after a `build` or the `device` has ended in an error. The
    output of a `timing` holds times."""


def _step(name: str, command: str, choice: Choice, *words: object, kind: str = "check") -> Step:
    return Step(name, (*LLAMAROLL, command, *choice.words(), *map(str, words)), kind)


def _time(name: str, table: str, choice: Choice, *words: object) -> Step:
    return Step(name, (*_TIME, table, *choice.words(), *map(str, words)), "timing")


def _first(choice: Choice) -> list[Step]:
    build = [] if choice.lib else [_step("build", "build", choice, "--no-chat", kind="build")]
    return [*build, _step("device", "check", choice, "--arch", "llama", "--scenario", "isolation", kind="device")]


def _tools(name: str, choice: Choice) -> list[Step]:
    """`run` builds fewer tools than `build --tools` does."""
    return [] if choice.lib else [_step(name, "run", choice, "--", "llama-server", "--version", kind="build")]


def _fuzzing(seconds: float, out: Path) -> tuple[object, ...]:
    return "--seconds", f"{seconds:g}", "--out", out / "findings"


def checks(choice: Choice, architectures: list[str], model: Path | None, seconds: float, out: Path) -> list[Step]:
    every = architectures or list(tiny.known_to(bases.get(choice.base).version) or ())
    few = ("--arch", ",".join(architectures[: len(_ONE_OF_EACH_KIND)] or _ONE_OF_EACH_KIND))
    steps, fuzzing = _first(choice), _fuzzing(seconds, out)
    for start in range(0, len(every), _ARCHITECTURES_IN_A_STEP):
        group = every[start : start + _ARCHITECTURES_IN_A_STEP]
        steps.append(_step(f"check {', '.join(group)}", "check", choice, "--thorough", "--arch", ",".join(group)))
    steps.append(_step("fuzz", "fuzz", choice, *fuzzing, *["--arch", ",".join(every)] * bool(architectures)))
    if choice.placement.gpu_layers:
        for name, how in (
            ("some layers offloaded", replace(choice, gpu_layers=_SOME_LAYERS)),
            ("--no-kv-offload", replace(choice, no_kv_offload=True)),
        ):
            steps += [
                _step(f"check, {name}", "check", how, "--thorough", *few),
                _step(f"fuzz, {name}", "fuzz", how, *few, *fuzzing),
            ]
    steps.append(_step("count", "count", choice, *few))
    if model:
        steps.append(_step(f"doctor {model.name}", "doctor", choice, "--quick", model))
    return steps


def short_checks(choice: Choice, architectures: list[str], seconds: float, out: Path) -> list[Step]:
    """Takes one architecture of each kind, unless some are named, and offloads all layers."""
    few = ("--arch", ",".join(architectures or _ONE_OF_EACH_KIND))
    return [
        *_first(choice),
        _step("check", "check", choice, *few),
        _step("fuzz", "fuzz", choice, *few, *_fuzzing(seconds, out)),
    ]


def timings(choice: Choice, model: Path | None, *, software: bool, short: bool = False) -> list[Step]:
    """A `software` driver is too slow for models of a real size, so it gets tiny ones."""
    steps = _tools("build llama-server", choice)
    steps += _tools("build stock", replace(choice, stock=True, patch=(), without=()))
    for shape in ["tiny"] if software else sized.FULL:
        steps.append(_time(f"rounds of {shape}", "rounds", choice, "--shape", shape, *["--prefill=64"] * software))
        if not why_no_mtp(choice):
            steps.append(_time(f"servers of {shape}", "servers", choice, "--shape", shape, *["--tokens=8"] * software))
    if model and header.has_mtp_head(model) and not why_no_mtp(choice):
        steps.append(_time(f"servers of {model.name}", "servers", choice, "--model", model))
    rounds = ("--sweep", 1, "--sweep", 2, "--sweep", 3, "--way", "snapshots", "--way", "replay")
    if model:
        subjects = {model.name: ("--model", model)}
    elif short:
        subjects = {}
    elif software:
        path = tiny.candidates("qwen35", bases.get(choice.base).version)[0]
        subjects = {"a tiny model": ("--model", path, "--seconds", 0, "--portable")}
    else:
        subjects = {name: ("--shape", name, "--portable") for name in sized.REAL}
    return steps + [
        _step(f"bench {name}", "bench", choice, *rounds, *how, kind="timing") for name, how in subjects.items()
    ]


def why_no_mtp(choice: Choice) -> str:
    if choice.backend == "rpc":
        return "llamaroll starts no RPC server for llama-server"
    if choice.lib and not (choice.lib.resolve().parent / "bin/llama-server").exists():
        return "there is no bin/llama-server beside the --lib folder"
    return ""
