"""The steps that save and restore."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll.checks.driver import damaged
from llamaroll.checks.driver.stage import SkipError, Stage
from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.scenario import damage, steps
from llamaroll.checks.scenario.steps import ALL
from llamaroll.native.library import NativeError


@dataclass(frozen=True)
class Saved:
    how: steps.Save
    data: bytes
    entries: list[Entry]
    """What the saved sequences held."""
    replay: bool
    """Whether a context in replay mode wrote it."""
    window: int
    stranded: bool = False
    """Whether its tensors were on a device, and have since been replaced by a later save or freed with the context."""


def _continues(entry: Entry, saved: Entry) -> bool:
    """Whether cutting `entry` back to the saved length leaves the saved tokens, as a partial restore requires."""
    return entry.exact and saved.exact and entry.cut(saved.length).tokens == saved.tokens


class Saves:
    """The states that a run has saved, by name."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.named: dict[str, Saved] = {}

    def context_closed(self) -> None:
        self.named = {name: replace(saved, stranded=saved.how.device) for name, saved in self.named.items()}

    def save(self, step: steps.Save) -> None:
        stage = self._stage
        if step.file:
            with tempfile.NamedTemporaryFile() as file:
                stage.context.save_file(step.seq, Path(file.name))
                data = file.read()
        else:
            data = stage.context.save(step.seq, partial=step.partial, device=step.device)
        if step.device:  # llama.h says that it replaces the sequence's earlier saves on the device
            earlier = {name: old for name, old in self.named.items() if old.how.device and old.how.seq == step.seq}
            self.named |= {name: replace(old, stranded=True) for name, old in earlier.items()}
        entries = list(stage.entries) if step.seq == ALL else [stage.entries[step.seq]]
        self.named[step.name] = Saved(step, data, entries, stage.context.replay, stage.context.window)
        stage.reached["saves with a rewind pending"] += any(entry.pending for entry in entries)

    def restore(self, step: steps.Restore) -> None:
        stage, saved = self._stage, self.named.get(step.name)
        if saved is None or (saved.how.seq == ALL) != (step.seq == ALL):
            raise SkipError
        how, first = saved.how, saved.entries[0]
        if step.damage is not None:
            stage.allow_eviction()
            data = damage.damaged(saved.data, step.damage)
            damaged.restore(stage, step.seq, lambda: self._load(step.seq, how, data), len(data))
            return
        if how.partial and not _continues(stage.entries[step.seq], first):
            raise SkipError
        stage.allow_eviction()
        try:
            self._load(
                step.seq, how, saved.data if step.cut is None else saved.data[: len(saved.data) * step.cut // 100]
            )
        except NativeError:
            if step.cut is None and not stage.may_fill and not saved.stranded:
                raise
            stage.reached["failed restores"] += 1
            stage.forget(step.seq)
            return
        stage.reached["partial restores" if how.partial else "restores from files" if how.file else "restores"] += 1
        stage.reached["restores from snapshots into replay"] += stage.context.replay and not saved.replay
        stage.reached["restores from replay into snapshots"] += saved.replay and not stage.context.replay
        restored = [entry.restored(stage.context.window, replay=stage.context.replay) for entry in saved.entries]
        if step.seq == ALL:
            stage.reached["whole-context restores"] += 1
            stage.entries = restored
            return
        stage.entries[step.seq] = restored[0]
        if how.partial:
            stage.context.truncate(step.seq, length=first.length)

    def _load(self, seq: int, how: steps.Save, data: bytes) -> None:
        if how.file:
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(data)
                self._stage.context.restore_file(seq, Path(file.name))
        else:
            self._stage.context.restore(seq, data, partial=how.partial, device=how.device)
