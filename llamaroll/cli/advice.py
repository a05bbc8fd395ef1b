"""The flags that `serve` gives llama-server, that `doctor` prints, and that `bench --against-stock` measures."""

import re
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.build.placement import ALL_LAYERS, CPU, Placement
from llamaroll.build.result import Build
from llamaroll.checks.driver import diagnosis
from llamaroll.cli.fitting import within_memory
from llamaroll.cli.server_settings import OFF
from llamaroll.harness import pool, tested

OWN_ORIGIN = "localhost"
"""With this as its --cors-origins, llama-server refuses every page but its own, whatever its address and port."""
_DECIDED = re.compile(r"(spec-|draft|embedding|rerank).*|gdn-replay|rs-window|model-draft|hf-repo-draft|md|hfr?d")
"""With one of these settings, the user has decided about drafts and rollback."""
_UNKNOWN = re.compile(r"rpc|m|model|mu|model-url|dr|docker-repo|hfr?|hf-repo|fim-.*|.*-default")
"""These bring devices or a model that the library is not asked about."""
_UNKNOWN_ON_A_GPU = re.compile(
    r"device|ot|override-(tensor|kv)|n?cmoe|ncffn|(n-)?cpu-(moe|ffn)|moe-cache-.*|nkvo|kv-offload|sm|split-mode|lora.*"
)
"""Nor is it asked about these, which matter only to a GPU's promise."""
_FITTING = re.compile(r"ctx-size|kv-unified-per-slot|fit[tc]|fit-(target|ctx)")
"""To make room for these, the server may move layers to the CPU, unless it is given their number."""


@dataclass(frozen=True)
class Drafts:
    flags: tuple[str, ...] = ()
    """Drafts that cannot change the text."""
    option: tuple[str, ...] = ()
    """Where there are none, what the user can add."""
    cause: str | None = None
    """Why the same bits are off, if they are."""

    def notes(self) -> list[str]:
        if not self.option:
            return []
        how = "With these flags they cannot, but the model may run slower" if self._is_exact else "To have them anyway"
        return [f"Drafts are off, since they could change the text. {how}: {shlex.join(self.option)}"]

    @property
    def _is_exact(self) -> bool:
        return "--same-bits" in self.option


def origin_flags(build: Build, given: Mapping[str, str]) -> list[str]:
    """A tree that is no pinned base may be too old to know the flag."""
    return ["--cors-origins", OWN_ORIGIN] if build.base and "cors-origins" not in given else []


def ngram_flags(build: Build, modes: list[diagnosis.Mode]) -> tuple[str, ...]:
    """Returns the flags for n-gram drafts, if a rejected draft needs no checkpoint."""
    names = {mode.name for mode in modes}
    drafts = ("--spec-type", "ngram-mod", "--spec-ngram-mod-n-max", str(diagnosis.WINDOW))
    if "replay" in names and "server-replay" in build.provides:
        return (*drafts, "--gdn-replay")
    if "snapshots" in names and "server-window" in build.provides:
        return (*drafts, "--rs-window", str(diagnosis.WINDOW))
    return drafts if "attention" in names else ()


def _placement(choice: Choice, path: Path, given: Mapping[str, str]) -> Placement:
    """Returns where the server puts the model if it finds a GPU. Even with no layers, that computes large batches."""
    if given.get("device") == "none":
        return CPU
    named = given.get("n-gpu-layers", "")
    layers = int(named) if named.isdecimal() else ALL_LAYERS if named == "all" else None
    if layers is None or choice.gpu_layers is not None:
        layers = within_memory(choice, path, quietly=True).gpu_layers
    return replace(choice.placement, gpu_layers=ALL_LAYERS if layers is None else max(1, layers))


def drafts(choice: Choice, build: Build, path: Path, given: Mapping[str, str]) -> Drafts:
    """Asks the library which drafts would change no bit in a server with the `given` settings. No weights are read."""

    def has(settings: re.Pattern[str]) -> bool:
        return any(map(settings.fullmatch, given))

    if has(_DECIDED):
        return Drafts()
    asked = given["same-bits"] not in OFF if "same-bits" in given else None
    cache_types, flash = {given.get(f"cache-type-{part}", "f16") for part in "kv"}, given.get("flash-attn") not in OFF
    [model] = tested.models(build, files=[path], placement=_placement(choice, path, given))
    with closing(pool.Worker(build, tested.limits([model])[1])) as worker:
        try:
            found = diagnosis.drafting(worker, model, same_bits=asked, cache_types=cache_types, flash=flash)
        except LlamarollError:  # It may put out embeddings. If it is broken, the server says how.
            return Drafts()
    # A shift is outside the promise of the same bits.
    is_covered = not has(_UNKNOWN) and given.get("context-shift", "0") in OFF and asked is not False
    cause = found.same_bits_cause
    if found.offloaded and found.has_head:
        head = ("--spec-type", "draft-mtp")
        may_move = has(_FITTING) and not re.fullmatch(r"\d+|all", given.get("n-gpu-layers", ""))
        is_exact = is_covered and found.same_draft_bits and not (has(_UNKNOWN_ON_A_GPU) or may_move)
        return Drafts(head, cause=cause) if is_exact else Drafts(option=head, cause=cause)
    ngrams = ngram_flags(build, found.modes)
    if is_covered and found.same_bits:
        return Drafts(ngrams)
    can_ask = ngrams and is_covered and found.same_bits_on_request
    return Drafts(option=("--same-bits", *ngrams) if can_ask else ngrams, cause=cause)
