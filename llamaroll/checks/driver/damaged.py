"""Restoring a state that has been damaged on purpose."""

import resource
import sys
from collections.abc import Callable

from llamaroll.checks.driver import decoding
from llamaroll.checks.driver.stage import Stage
from llamaroll.checks.oracle.inputs import plain
from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.oracle.verdict import BreachError, Verdict
from llamaroll.checks.scenario.steps import ALL
from llamaroll.native.library import NativeError

_SPARE_MEMORY = 128 << 20
"""What a restore may touch beyond four times the size of its state and its context."""


def restore(stage: Stage, seq: int, load: Callable[[], None], size: int) -> None:
    """`load` offers the `size` damaged bytes to the library.

    A state has no checksum, so damage to its values may be accepted. The sequence is then inexact, but it must still
    decode or refuse to, and it must be removable. Its values may be NaN, which no attention mask keeps from the
    next user of those cells, so the context is cleared afterwards.
    """
    before = _memory_touched()
    try:
        load()
        accepted = True
    except NativeError:
        accepted = False
    grown = max(now - then for now, then in zip(_memory_touched(), before, strict=True))
    if grown > _SPARE_MEMORY and grown > _SPARE_MEMORY + 4 * (size + stage.model.path.stat().st_size):
        raise BreachError(Verdict.WRONG, "memory", f"a damaged state of {size} bytes took {grown >> 20} MiB to read")
    stage.reached.update(["damaged states", f"damaged states {'accepted' if accepted else 'refused'}"])
    stage.forget(seq)
    if not accepted:
        return
    restored = range(stage.settings.sequences) if seq == ALL else [seq]
    for each in restored:
        if not 0 <= (length := stage.context.length(each)) < 2**31:
            raise BreachError(Verdict.WRONG, "position", f"a damaged state was accepted with position {length - 1}")
        stage.entries[each] = Entry().spoiled(plain([0]))
    stage.check_lengths()
    for each in restored:
        decoding.decode_once_more(stage, each)
        stage.context.truncate(each, length=0)
        stage.forget(each)
    stage.check_lengths()
    stage.context.clear(data=True)
    stage.forget(ALL)


def _memory_touched() -> tuple[int, int]:
    """The peak memory of this process, and all that it has faulted in. The latter grows below the peak too."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_minflt * resource.getpagesize()
