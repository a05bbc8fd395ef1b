"""Random scenarios.

A walk is made from its seed alone, before anything runs, so it is known even if it crashes. It keeps a guess at
each sequence in order to aim at the limits; the runner skips a step where the guess was wrong.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from llamaroll.checks.fuzz.text_moves import TextWalker
from llamaroll.checks.fuzz.wide_moves import WideWalker
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import ALL, Chunk, Step
from llamaroll.native.context import Settings

_STEPS = 50
_WIDE_SHARE = 0.6
"""The share of walks that go beyond plain text in one sequence."""
_DAMAGED_PER_WALK = 40


def walk(
    seed: str, *, long_range: bool, modes: Sequence[bool] = (False,), mrope: bool = False
) -> tuple[Settings, tuple[Step, ...]]:
    """`long_range` is for models that evict or compress: some of their walks run for hundreds of tokens.

    `modes` are the values of `Settings.replay` to draw from. With `mrope`, more of the steps are images and gaps.
    """
    rng = random.Random(seed)
    wide = rng.random() < _WIDE_SHARE
    walker = WideWalker(rng, long_range, modes, mrope=mrope) if wide else TextWalker(rng, long_range, modes)
    return walker.settings, tuple(walker.step() for _ in range(_STEPS))


def damage_walk(seed: str, *, long_range: bool, modes: Sequence[bool] = (False,)) -> tuple[Settings, tuple[Step, ...]]:
    """A walk that saves two states, and restores damaged copies of them while other sequences decode."""
    rng = random.Random(seed)
    settings = replace(TextWalker(rng, False, modes).settings, sequences=3, threads=1)
    most = 30 if long_range else 9
    script: list[Step] = [steps.Reopen(replay=False)] if settings.replay and rng.random() < 0.2 else []
    script += [steps.Decode((Chunk(0, rng.randint(1, most)), Chunk(1, 3))), steps.Decode((Chunk(0, 3),))]
    script += [step for step in (steps.Rewind(0, 1), steps.Fork(0, 2)) if rng.random() < 0.3]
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
