"""Models whose heads and states are no whole number of vectors, so that kernels must handle the rest of a row."""

import functools

import numpy as np
import pytest

from llamaroll.checks.oracle.reference import distance
from llamaroll.models import sized
from llamaroll.models.architectures import RECURRENT, with_heads_of
from llamaroll.native.context import Context, Settings
from llamaroll.native.model import Model, tensors_wanted

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(34)]
FAMILIES = ["rwkv6", "rwkv6qwen2", "rwkv7", "mamba", "mamba2", "qwen35", "kimi-linear", "minimax-01"]
CASES = [
    pytest.param(name, size, marks=() if name in FAMILIES and size == 20 else pytest.mark.slow)
    for name in RECURRENT
    for size in (4, 6, 8, 12, 20, 24, 36)
    if with_heads_of(name, size)
]
SAVERS = [
    Settings(window=8, replay=True),
    Settings(window=40, replay=True),
    Settings(window=8, replay=True, portable=True),
]
LOADERS = [Settings(window=0), Settings(window=2, replay=True)]


def one_by_one(context, tokens):
    return np.concatenate([context.decode({0: [token]})[0] for token in tokens])


def begin(context):
    context.decode({0: TEXT[:20]})
    one_by_one(context, TEXT[20:30])


@pytest.mark.parametrize(("architecture", "size"), CASES)
def test_a_state_saved_under_replay_goes_on_as_if_it_had_never_been_saved(library, architecture, size):
    shapes = functools.partial(tensors_wanted, library)
    path = sized.model(architecture, with_heads_of(architecture, size), shapes, base=library.build.base)
    with Model(library, path) as model:
        states = []
        for settings in SAVERS:
            with Context(model, settings) as context:
                begin(context)
                assert context.reach(0) >= 8
                states.append(context.save(0))
        for settings in LOADERS:
            with Context(model, settings) as context:
                begin(context)
                expected = one_by_one(context, TEXT[30:])
            assert np.isfinite(expected).all()
            for saver, state in zip(SAVERS, states, strict=True):
                with Context(model, settings) as context:
                    context.restore(0, state)
                    found = one_by_one(context, TEXT[30:])
                if architecture == "minimax-01" and not settings.replay:  # Only replay mode computes a scan.
                    assert distance(found, expected).max() < 1e-5
                else:
                    assert found.tobytes() == expected.tobytes(), (saver, settings)
