"""Random scenarios.

A walk is made from its seed alone, before anything runs, so it is known even if it crashes. It keeps a guess at
each sequence in order to aim at the limits; the runner skips a step where the guess was wrong.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from llamaroll._errors import LlamarollError
from llamaroll.checks.fuzz.mixed_moves import MixedWalker
from llamaroll.checks.fuzz.text_moves import TextWalker
from llamaroll.checks.fuzz.window_moves import WindowWalker
from llamaroll.checks.oracle.phase import STRIDE
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.parse import WIDEST
from llamaroll.checks.scenario.steps import ALL, Chunk, Step
from llamaroll.native.context import Settings

WIDE = (17,) * 6 + (24,) * 4 + (33,) * 5 + (64,) * 4 + (256,)
"""The wide windows, each as often as it is to be drawn."""

_STEPS = 50
_MOVES_IN_A_WIDE_WINDOW = 25
"""Most of these moves take several steps."""
_MIXED_SHARE = 0.6
"""The share of walks that go beyond plain text in one sequence."""
_WIDE_SHARE = 0.3
"""The share of walks in replay mode that aim at the boundaries of a wide window."""
_DAMAGED_PER_WALK = 40


def windows_named(names: Sequence[str]) -> tuple[int, ...]:
    """Convert the numbers that a user typed, and the word `wide`, to the windows to draw from."""
    known = {"wide": WIDE} | {str(window): (window,) for window in range(WIDEST + 1)}
    if strange := [name for name in names if name.lower() not in known]:
        raise LlamarollError(f"{strange[0]!r} is no window. Pass a number from 0 to {WIDEST}, or `wide`.")
    return tuple(window for name in names for window in known[name.lower()])


def _window(seed: str, windows: Sequence[int], *, replay: bool) -> int | None:
    """Draw one of `windows`. Without those, draw a wide window for some walks, and leave it to the walker in others."""
    rng = random.Random(f"{seed} window")
    if windows:
        return rng.choice(windows)
    return rng.choice((STRIDE, STRIDE, *WIDE)) if replay and rng.random() < _WIDE_SHARE else None


def walk(
    seed: str, *, long_range: bool, modes: Sequence[bool] = (False,), mrope: bool = False, windows: Sequence[int] = ()
) -> tuple[Settings, tuple[Step, ...]]:
    """`long_range` is for models that evict or compress: some of their walks run for hundreds of tokens.

    `modes` are the values of `Settings.replay` to draw from, and `windows`, if there are any, those of the window.
    With `mrope`, more of the steps are images and gaps.
    """
    rng = random.Random(seed)
    walker = MixedWalker(rng, long_range, modes, mrope=mrope, mixed=(mixed := rng.random() < _MIXED_SHARE))
    replay = walker.settings.replay
    window = _window(seed, windows, replay=replay)
    if window is not None and window >= STRIDE:
        others = windows if windows and windows != WIDE else (4, STRIDE, *sorted(set(WIDE)))
        aiming = WindowWalker(
            rng, long_range, modes, mrope=mrope, mixed=mixed, replay=replay, window=window, other_windows=others
        )
        first = aiming.settings  # The walker's settings follow the contexts that it opens.
        return first, aiming.script(_MOVES_IN_A_WIDE_WINDOW)
    if window is not None:
        walker.settings = replace(walker.settings, window=window)
    return walker.settings, tuple(walker.step() for _ in range(_STEPS))


def damage_walk(
    seed: str, *, long_range: bool, modes: Sequence[bool] = (False,), windows: Sequence[int] = ()
) -> tuple[Settings, tuple[Step, ...]]:
    """A walk that saves two states, and restores damaged copies of them while other sequences decode."""
    rng = random.Random(seed)
    settings = replace(TextWalker(rng, False, modes).settings, sequences=3, threads=1)
    most, depth = 30 if long_range else 9, 1
    if (window := _window(seed, windows, replay=settings.replay)) is not None:
        settings = replace(settings, window=window, length=256 if window <= 128 else 512)
        most, depth = window + 2 * STRIDE, rng.choice([1, min(window or 1, STRIDE + 1)])
    script: list[Step] = [steps.Reopen(replay=False)] if settings.replay and rng.random() < 0.2 else []
    script += [steps.Decode((Chunk(0, rng.randint(depth, most)), Chunk(1, 3))), steps.Decode((Chunk(0, 3),))]
    script += [step for step in (steps.Rewind(0, depth), steps.Fork(0, 2)) if rng.random() < 0.3]
    saves = [steps.Save(rng.choice([0, 0, ALL]), name, file=rng.random() < 0.3) for name in "ab"]
    if saves[0].seq != ALL and rng.random() < 0.3:
        saves[0] = steps.Save(0, "a", partial=True)
    script += saves
    if isinstance(script[0], steps.Reopen):  # a context in replay mode also reads the states of snapshot mode
        script.append(steps.Reopen(replay=True))
    for _ in range(_DAMAGED_PER_WALK):
        save = rng.choice(saves)
        seq = ALL if save.seq == ALL else rng.randrange(3)
        script.append(steps.Restore(seq, save.name, damage=rng.randrange(10**9)))
        if rng.random() < 0.5:
            script.append(steps.Decode(tuple(Chunk(seq, 2) for seq in sorted(rng.sample(range(3), 2)))))
    return settings, tuple(script)
