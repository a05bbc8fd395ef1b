"""Read scenario files. docs/fuzzing.md describes the format."""

import codecs
import difflib
import re
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, assert_never

from llamaroll._errors import LlamarollError, unknown
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.format import DIRTY, FORMAT, NAN, Scenario
from llamaroll.checks.scenario.steps import ALL, UNNAMED, Chunk, Step
from llamaroll.models import tiny
from llamaroll.native.context import Settings

MOST_BYTES = 256 * 1024
MOST_STEPS = 2000
WIDEST = 256
BUILT_IN = Path(__file__).with_name("suite")

_RANGES = {
    "window": (0, WIDEST),
    "sequences": (1, 16),
    "length": (256, 8192),
    "batch": (1, 2048),
    "ubatch": (1, 2048),
    "threads": (1, 64),
}
_SWITCHES = ("replay", "portable", "unified", "swa_full", "flash", "quantized")
_BOOLEANS = {"": True, "on": True, "yes": True, "true": True, "off": False, "no": False, "false": False}
_N, _NAME = r"(\d{1,9})", r"([a-z_][\w-]*)"
_CHUNK = re.compile(rf" (\d{{1,9}}(?:\+\d{{1,9}})*):{_N}(?:x{_N}|(v))?(?:@{_N})?(?: gap {_N}(?: at {_N})?| (more))?")
_BATCH = "((?:" + re.sub(r"\((?!\?)", "(?:", _CHUNK.pattern) + ")+)( embeddings)?"
_SIGNED = r"([-+]?\d{1,9})"
_FARTHEST = 1_000_000
"""The largest gap or shift. Two thousand of them still fit a position into 32 bits."""
_Word = Literal[
    "decode", "abort", "rewind", "fork", "keep", "drop", "clear", "save", "restore", "reopen", "same", "warned",
    "remove", "shift", "divide", "adapter", "misuse",
]  # fmt: skip
# word: (what follows it, how that is written in a message)
_FORMS: dict[_Word, tuple[str, str]] = {
    "decode": (_BATCH, "SEQ:COUNT ..."),
    "abort": (rf"{_BATCH} after {_N}", "SEQ:COUNT ... after NODES"),
    "rewind": (rf" {_N} {_N}", "SEQ COUNT"),
    "fork": (rf" {_N} {_N}(?: first {_N})?", "SEQ SEQ [first COUNT]"),
    "keep": (rf" {_N}", "SEQ"),
    "drop": (r" (\d{1,9}|all)", "SEQ|all"),
    "clear": (r"( data)?", "[data]"),
    "save": (
        rf" (\d{{1,9}}|all)(?: as {_NAME})?((?: partial| device| file)*)",
        "SEQ|all [as NAME] [partial] [device] [file]",
    ),
    "restore": (
        rf"(?: {_NAME})? into (\d{{1,9}}|all)(?: cut (\d\d?)%?| damage {_N})?",
        "[NAME] into SEQ|all [cut PERCENT|damage NUMBER]",
    ),
    "reopen": (rf"(?: (replay|snapshots))?(?: window {_N})?", "[replay|snapshots] [window N]"),
    "same": (rf" {_N} (\d{{1,9}}|[a-z_][\w-]*)", "SEQ SEQ|NAME"),
    "warned": ("", ""),
    "remove": (rf" {_N} from {_N} to {_N}", "SEQ from POSITION to POSITION"),
    "shift": (rf" {_N} from {_N} by {_SIGNED}", "SEQ from POSITION by DISTANCE"),
    "divide": (rf" {_N} from {_N} by {_N}", "SEQ from POSITION by DIVISOR"),
    "adapter": (r" (100|\d\d?)%?", "PERCENT"),
    "misuse": (rf" ({'|'.join(steps.MISUSES)}) {_SIGNED}", f"{'|'.join(steps.MISUSES)} ID"),
}


class _MistakeError(Exception):
    """What is wrong with the line being read."""


def built_in() -> dict[str, Scenario]:
    return {path.stem: replace(load(path), path=None) for path in sorted(BUILT_IN.glob("*.txt"), key=lambda p: p.stem)}


def find(names: list[str]) -> list[Scenario]:
    """Look up built-in scenarios by name, and files by path. No names at all give the whole suite."""
    suite = built_in()
    found: dict[str, Scenario] = {}
    for name in dict.fromkeys(names):
        if name.lower() in suite:
            scenario = suite[name.lower()]
        elif Path(name).exists() or set(name) & set("./"):
            scenario = load(Path(name))
        else:
            raise unknown("scenario", name, suite)
        scenario = replace(scenario, name=name) if scenario.name in found else scenario
        found[scenario.name] = scenario
    return list((found or suite).values())


def load(path: Path) -> Scenario:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise LlamarollError(f"cannot read {path}: {error.strerror}. Check the name.") from None
    if len(data) > MOST_BYTES:
        raise LlamarollError(f"{path} is larger than the {MOST_BYTES // 1024} KiB that a scenario may be. Split it.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments can hold anything but ASCII, so an unknown code page does no harm.
    return parse(data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace"), path)


def parse(text: str, path: Path) -> Scenario:
    reader = _Reader()
    for number, line in enumerate(re.split(r"\r\n|\r|\n", unicodedata.normalize("NFKC", text)), 1):
        try:
            reader.read(line.partition("#")[0].strip(" \t\ufeff\u200b\x1a"))
        except (_MistakeError, LlamarollError) as mistake:
            raise LlamarollError(f"{path}, line {number}: {mistake}") from None
    if not any(isinstance(step, steps.Decode) for step in reader.steps):
        raise LlamarollError(f"{path} decodes nothing, so it checks nothing. Add a step such as `decode 0:9`.")
    return Scenario(path.stem, tuple(reader.steps), reader.settings, reader.about, reader.only, str(path))


class _Reader:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.settings: dict[str, Any] = {}
        self.about = ""
        self.only: tuple[str, ...] = ()
        self._saves: dict[str, steps.Save] = {}

    def read(self, line: str) -> None:
        if about := re.fullmatch(r"about\b:?\s*(.*)", line, re.IGNORECASE):
            self.about = f"{self.about} {about[1]}".strip()
            return
        for statement in line.lower().replace(",", " ").replace("\N{MULTIPLICATION SIGN}", "x").split(";"):
            if words := re.sub(r"(?<=\d)\s*([:@+x])\s*", r"\1", re.sub(r"(?<=[a-z])\s*[:=]", " ", statement)).split():
                self._statement(words[0], words[1:])

    def _statement(self, word: str, rest: list[str]) -> None:
        name = word.replace("-", "_")
        if word in _FORMS:
            pattern, usage = _FORMS[word]
            if not (found := re.fullmatch(pattern, "".join(f" {item}" for item in rest), re.ASCII)):
                raise _MistakeError(
                    f"cannot read `{' '.join([word, *rest])[:60]}`. Write `{f'{word} {usage}'.strip()}`."
                )
            if len(self.steps) == MOST_STEPS:
                raise _MistakeError(f"a scenario may have {MOST_STEPS} steps. Split it.")
            self.steps.append(self._step(word, found.groups()))
        elif word == "format":
            if rest not in (["1"], ["2"]):
                raise _MistakeError(f"this llamaroll reads formats 1 to {FORMAT}. Upgrade it.")
        elif word == "only":
            self.only += tuple(tiny.named(rest))
        elif name in (*_RANGES, *_SWITCHES, "dirty"):
            if self.steps or name in self.settings:
                raise _MistakeError(f"set {word} once, before the first step.")
            self.settings[name] = _setting(name, " ".join(rest))
        else:
            switches = [switch.replace("_", "-") for switch in _SWITCHES]
            nearest = difflib.get_close_matches(word, [*_FORMS, *_RANGES, *switches, "dirty"], 1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The steps are: {', '.join(_FORMS)}."
            raise _MistakeError(f"unknown word {word[:30]!r}. {hint}")

    def _seq(self, word: str) -> int:
        sequences = Settings(**self.settings).sequences
        if word != "all" and int(word) >= sequences:
            raise _MistakeError(f"there is no sequence {word}: they are 0 to {sequences - 1}. Raise `sequences`.")
        return ALL if word == "all" else int(word)

    def _step(self, word: _Word, parts: tuple[Any, ...]) -> Step:
        match word:
            case "decode" | "abort":
                return steps.Decode(self._chunks(parts[0]), int(parts[2]) if word == "abort" else None, bool(parts[1]))
            case "rewind":
                return steps.Rewind(self._seq(parts[0]), _count(parts[1]))
            case "fork":
                if self._seq(parts[0]) == self._seq(parts[1]):
                    raise _MistakeError("a fork needs two different sequences.")
                return steps.Fork(int(parts[0]), int(parts[1]), parts[2] and _count(parts[2]))
            case "keep" | "drop":
                return (steps.Keep if word == "keep" else steps.Drop)(self._seq(parts[0]))
            case "clear":
                return steps.Clear(bool(parts[0]))
            case "save":
                save = steps.Save(self._seq(parts[0]), parts[1] or UNNAMED, **dict.fromkeys(parts[2].split(), True))
                if (save.partial or save.device) and (save.file or save.seq == ALL):
                    raise _MistakeError("llama.cpp has `partial` and `device` for one sequence, and not for a file.")
                self._saves[save.name] = save
                return save
            case "restore":
                restore = steps.Restore(self._seq(parts[1]), parts[0] or UNNAMED, *(p and int(p) for p in parts[2:]))
                if (self._saved(restore.name).seq == ALL) != (restore.seq == ALL):
                    raise _MistakeError("restore a sequence into a sequence, and `all` into `all`.")
                return restore
            case "same":
                if parts[1].isdigit():
                    return steps.Same(self._seq(parts[0]), self._seq(parts[1]))
                if not self._saved(parts[1]).partial or self._saved(parts[1]).device:
                    raise _MistakeError(f"`same` compares partial states. Save {parts[1]} with `partial` alone.")
                return steps.Same(self._seq(parts[0]), parts[1])
            case "reopen":
                return steps.Reopen(parts[0] and parts[0] == "replay", parts[1] and _setting("window", parts[1]))
            case "remove":
                if int(parts[1]) >= int(parts[2]):
                    raise _MistakeError("a range must end after its start.")
                return steps.Remove(self._seq(parts[0]), int(parts[1]), int(parts[2]))
            case "shift":
                return steps.Shift(self._seq(parts[0]), int(parts[1]), _distance(parts[2]))
            case "divide":
                return steps.Divide(self._seq(parts[0]), int(parts[1]), _count(parts[2]))
            case "adapter":
                return steps.Adapter(int(parts[0]))
            case "misuse":
                if ALL <= int(parts[1]) < Settings(**self.settings).sequences:
                    raise _MistakeError(f"{parts[1]} is a valid id. Take one below -1, or from `sequences` on.")
                return steps.Misuse(parts[0], int(parts[1]))
            case "warned":
                return steps.Warned()
            case _:
                assert_never(word)

    def _saved(self, name: str) -> steps.Save:
        if name not in self._saves:
            what = "without a name" if name == UNNAMED else f"as {name}"
            raise _MistakeError(f"nothing has been saved {what}. Add a `save` before this.")
        return self._saves[name]

    def _chunks(self, batch: str) -> tuple[Chunk, ...]:
        chunks = [self._chunk(*parts) for parts in _CHUNK.findall(batch)]
        settings = Settings(**self.settings)
        if sum(chunk.count for chunk in chunks) > settings.batch:
            raise _MistakeError(f"a batch holds {settings.batch} tokens. Split it, or raise `batch`.")
        # Sequences may share the first tokens of a batch and then part, but llama.cpp does not let them join.
        groups: dict[int, set[int]] = {}
        for chunk in chunks:
            group = set(chunk.seqs)
            if len(group) < len(chunk.seqs) or any(seq in groups and not group < groups[seq] for seq in group):
                raise _MistakeError("a batch names a sequence twice. Add up its counts, and put shared tokens first.")
            groups |= dict.fromkeys(group, group)
        if max(chunk.count for chunk in chunks) >= settings.length:
            raise _MistakeError(f"a sequence holds fewer than {settings.length} tokens. Raise `length`.")
        return tuple(chunks)

    def _chunk(
        self, seqs: str, size: str, height: str, vectors: str, text: str, gap: str, after: str, more: str
    ) -> Chunk:
        seq, *others = map(self._seq, seqs.split("+"))
        count = _count(size) * _count(height or "1")
        if gap and (height or int(after or 0) >= count):
            raise _MistakeError("a gap comes before one of its chunk's tokens, and an image cannot have one.")
        if more and not height:
            raise _MistakeError("`more` continues an image. Write WIDTHxHEIGHT before it.")
        return Chunk(
            seq,
            count,
            int(text) if text else None,
            tuple(others),
            vectors=bool(height or vectors),
            width=int(size) if height else None,
            gap=steps.Gap(_distance(gap), int(after or 0)) if gap else None,
            more=bool(more),
        )


def _distance(word: str) -> int:
    if not 0 < abs(int(word)) <= _FARTHEST:
        raise _MistakeError(f"a gap or a shift takes 1 to {_FARTHEST} positions.")
    return int(word)


def _count(word: str) -> int:
    if not int(word):
        raise _MistakeError("a count must be 1 or more.")
    return int(word)


def _setting(name: str, value: str) -> int | None:
    if name in _RANGES:
        low, high = _RANGES[name]
        if not re.fullmatch(r"[0-9]{1,9}", value) or not low <= int(value) <= high:
            raise _MistakeError(f"{name} takes a number from {low} to {high}.")
        return int(value)
    if name in _SWITCHES:
        if value not in _BOOLEANS:
            raise _MistakeError(f"{name.replace('_', '-')} takes on or off.")
        return _BOOLEANS[value]
    if value in _BOOLEANS:
        return DIRTY if _BOOLEANS[value] else None
    if not re.fullmatch(r"nan|0x[0-9a-f]{1,2}", value):
        raise _MistakeError("dirty takes on, off, nan, or a byte such as 0x3e.")
    return NAN if value == "nan" else int(value, 16)
