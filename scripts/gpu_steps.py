"""The steps of scripts/gpu-check. Each is one command."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from llamaroll.build.choice import Choice
from llamaroll.models import header, sized, tiny
from llamaroll.source import bases

LLAMAROLL = (sys.executable, "-P", "-m", "llamaroll")
_TIME_MTP = (sys.executable, str(Path(__file__).with_name("time_mtp.py")))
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
    env: dict[str, str] = field(default_factory=dict)


def _step(name: str, command: str, choice: Choice, *words: object, kind: str = "check") -> Step:
    return Step(name, (*LLAMAROLL, command, *choice.words(), *map(str, words)), kind)


def _build(name: str, choice: Choice, *words: str) -> list[Step]:
    return [] if choice.lib else [_step(name, "build", choice, "--no-chat", *words, kind="build")]


def checks(choice: Choice, architectures: list[str], model: Path | None, seconds: float, out: Path) -> list[Step]:
    every = architectures or list(tiny.known_to(bases.get(choice.base).version) or ())
    few = ("--arch", ",".join(architectures[: len(_ONE_OF_EACH_KIND)] or _ONE_OF_EACH_KIND))
    steps = _build("build", choice)
    steps.append(_step("device", "check", choice, "--arch", "llama", "--scenario", "isolation", kind="device"))
    for start in range(0, len(every), _ARCHITECTURES_IN_A_STEP):
        group = every[start : start + _ARCHITECTURES_IN_A_STEP]
        steps.append(_step(f"check {', '.join(group)}", "check", choice, "--thorough", "--arch", ",".join(group)))
    fuzzing = ("--seconds", f"{seconds:g}", "--out", out / "findings")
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


def timings(choice: Choice, model: Path | None, *, software: bool) -> list[Step]:
    """A `software` driver is too slow for models of a real size, so it gets tiny ones."""
    steps = _build("build stock", replace(choice, stock=True, patch=(), without=()))
    rounds = ("--sweep", 1, "--sweep", 2, "--sweep", 3, "--way", "snapshots", "--way", "replay")
    if model:
        subjects = {model.name: ("--model", model)}
    elif software:
        path = tiny.candidates("qwen35", bases.get(choice.base).version)[0]
        subjects = {"a tiny model": ("--model", path, "--seconds", 0, "--portable")}
    else:
        subjects = {name: ("--shape", name, "--portable") for name in sized.REAL}
    steps += [_step(f"bench {name}", "bench", choice, *rounds, *how, kind="timing") for name, how in subjects.items()]
    if why_no_mtp(choice):
        return steps
    steps += _build("build llama-server", choice, "--tools")
    which = ["--model", str(model)] if model and header.has_mtp_head(model) else ["--tiny"] * software
    return steps + [
        Step(f"MTP depth {depth}", (*_TIME_MTP, *choice.words(), "--depth", str(depth), *which), "timing")
        for depth in (1, 2, 3)
    ]


def with_and_without_the_cuda_op(choice: Choice, steps: list[Step]) -> list[Step]:
    """CUDA's replay op is opt-in, so on CUDA each step that decodes is followed by a copy that turns the op on."""
    if choice.backend != "cuda":
        return steps
    both = []
    for step in steps:
        both.append(replace(step, env={"GGML_CUDA_REPLAY": "0"}))
        if step.kind in ("check", "timing"):
            both.append(replace(step, name=f"{step.name}, with the CUDA op", env={"GGML_CUDA_REPLAY": "1"}))
    return both


def why_no_mtp(choice: Choice) -> str:
    if choice.backend == "rpc":
        return "llamaroll starts no RPC server for llama-server"
    if choice.lib and not (choice.lib.resolve().parent / "bin/llama-server").exists():
        return "there is no bin/llama-server beside the --lib folder"
    return ""
