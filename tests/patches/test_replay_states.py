"""The states that replay mode saves, and which libraries and modes load them."""

import numpy as np
import pytest
import support

from llamaroll.checks.oracle.reference import distance
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import NativeError

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(200)]
CROSSING = ["qwen4exp", "deepseek4", "deepseek41", "minimax-01", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7"]
ON_STOCK = """
import sys
from pathlib import Path
from llamaroll.build.result import Build
from llamaroll.native import context, library, model

build, folder, *paths = map(Path, sys.argv[1:])
for path in paths:
    with model.Model(library.Library.load(Build.at(build)), path) as opened:
        theirs = context.Context(opened, context.Settings())
        theirs.decode({0: range(9)})
        (folder / f"{path.name}.stock").write_bytes(theirs.save(0))
        try:
            theirs.restore(1, (folder / f"{path.name}.replay").read_bytes())
        except library.NativeError:
            print("refused", theirs.length(1))
"""


@pytest.mark.parametrize("window", [8, 40])
@pytest.mark.parametrize("architecture", ["qwen35", "kimi-k3", "mamba2", "jamba", "zaya1", *CROSSING])
def test_a_log_that_does_not_fit_is_folded_to_the_bit(open_model, architecture, window):
    model = open_model(architecture)
    wide = Settings(window=window, replay=True)
    with Context(model, wide) as source:
        for token in TEXT[:70]:
            source.decode({0: [token]})
        source.truncate(0, length=69)
        data = source.save(0)

    def resumed(context, length):
        """A restore moves attention cells, which can change the order of their sums, so both sides restore."""
        context.restore(1, data)
        reach = context.reach(1)
        context.truncate(1, length=length)
        return reach, np.concatenate([context.decode({1: [token]})[1] for token in TEXT[length:70]])

    for settings, reach in ((Settings(window=4, replay=True), 4), (Settings(window=4), 0), (Settings(window=0), 0)):
        with Context(model, wide) as whole, Context(model, settings) as narrow:
            (_, right), (left, found) = resumed(whole, 69 - reach), resumed(narrow, 69 - reach)
        assert left == reach
        if architecture == "minimax-01" and not reach:  # Only replay mode computes a scan.
            assert distance(found, right) < 1e-5
        else:
            assert found.tobytes() == right.tobytes()


def test_a_state_cut_or_damaged_in_its_header_fails_cleanly(open_model):
    with Context(open_model("mamba2"), Settings(replay=True)) as context:
        context.decode({0: range(20)})
        data = context.save(0)
        sizes_and_counts = [8, 16, 20, 24, 28, 48, 52]
        damaged = [data[:at] + b"\xff\xff\xff\x7f" + data[at + 4 :] for at in sizes_and_counts]
        for bad in [*(data[:size] for size in [*range(8, 80), len(data) - 1]), *damaged]:
            context.restore(1, data)
            with pytest.raises(NativeError):
                context.restore(1, bad)
            assert (context.length(0), context.length(1)) == (20, 0)


@pytest.mark.parametrize("window", [3, 64])
def test_the_saved_format_is_the_documented_one(open_model, window):
    """A wide window keeps a second state, which is not saved."""
    with Context(open_model("mamba2"), Settings(window=window, replay=True, ubatch=128)) as context:
        context.decode({0: range(100)})
        context.truncate(0, length=99)
        data = context.save(0)[8:]
    assert data[12:16] == b"RPL\x01"
    logged = window - 1
    header = 24 + 4 * logged
    assert list(memoryview(data[:12] + data[16:header]).cast("i")) == [1, 98, 0, 2, logged, *range(98 - logged, 98)]
    channels, state, entry = 128 + 2 * 2 * 32, 128 * 32, 2 * 32 + 128 + 4
    assert len(data) == header + 2 * (3 * 12 + 4 * ((3 + logged) * channels + state + logged * entry))


@pytest.mark.parametrize("window", [4, 64])
@pytest.mark.parametrize("architecture", ["qwen35", "kimi-k3", "mamba2", "jamba", "lfm2"])
def test_a_state_with_a_log_of_exactly_the_window_loads_with_its_reach(open_model, architecture, window):
    """That is the longest log of a library that keeps only one state. The portable form still saves such a state."""
    model, start = open_model(architecture), 150 - window
    with Context(model, Settings(window=window, replay=True, portable=True)) as source:
        source.decode({0: TEXT[:40]})
        expected = [source.decode({0: [token]})[0].tobytes() for token in TEXT[40:150]]
        assert source.reach(0) == window
        data = source.save(0)
    with Context(model, Settings(window=window, replay=True)) as context:
        for length in (start, start + 1, 149):
            context.restore(0, data)
            assert (context.length(0), context.reach(0)) == (150, window)
            context.truncate(0, length=length)
            assert [context.decode({0: [token]})[0].tobytes() for token in TEXT[length:150]] == expected[length - 40 :]


def test_a_log_that_has_outgrown_a_wide_window_loads_in_the_portable_form(open_model):
    model = open_model("qwen35")
    with Context(model, Settings(window=17, replay=True)) as source:
        expected = [source.decode({0: [token]})[0].tobytes() for token in TEXT[:50]]
        reach, data = source.reach(0), source.save(0)
    assert reach == 17 + 16
    with Context(model, Settings(window=17, replay=True, portable=True)) as context:
        for length in (50 - reach, 49):
            context.restore(0, data)
            assert context.reach(0) == reach
            context.truncate(0, length=length)
            assert [context.decode({0: [token]})[0].tobytes() for token in TEXT[length:50]] == expected[length:]


def test_states_cross_between_stock_and_ours(stock, open_model, tmp_path, monkeypatch):
    """Stock's loads into replay mode, snapshot mode's is stock's to the byte, and stock refuses replay mode's."""
    monkeypatch.setenv("LLAMA_SAME_BITS", "0")
    models, ours = [open_model(name) for name in CROSSING], {}
    for model in models:
        with Context(model, Settings(replay=True)) as replay, Context(model, Settings()) as snapshots:
            for context in (replay, snapshots):
                context.decode({0: range(9)})
            (tmp_path / f"{model.path.name}.replay").write_bytes(replay.save(0))
            assert replay.replay
            ours[model] = snapshots.save(0), snapshots.decode({0: [5]})[0]
    done = support.python("-c", ON_STOCK, stock.folder, tmp_path, *(model.path for model in models))
    assert done.stdout == "refused 0\n" * len(models)
    for name, model in zip(CROSSING, models, strict=True):
        (saved, expected), theirs = ours[model], (tmp_path / f"{model.path.name}.stock").read_bytes()
        assert theirs == saved, name
        with Context(model, Settings(replay=True)) as context:
            context.restore(2, theirs)
            assert (context.length(2), context.reach(2)) == (9, 0), name
            found = context.decode({2: [5]})[2]
            if name == "minimax-01":  # Replay mode computes a scan where stock multiplies matrices.
                assert distance(found, expected) < 1e-5
            else:
                assert found.tobytes() == expected.tobytes(), name
            context.truncate(2, length=9)
            assert context.decode({2: [5]})[2].tobytes() == found.tobytes(), name
