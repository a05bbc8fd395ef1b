"""Replay mode against snapshot mode and stock, bit for bit, and what it costs."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import support

from llamaroll.build.choice import Choice
from llamaroll.checks.oracle.reference import distance
from llamaroll.models import sized
from llamaroll.models.architectures import RECURRENT
from llamaroll.native.context import Context, Settings
from llamaroll.native.model import Model, tensors_wanted

REPLAYS = sorted(RECURRENT)
BOTH = [name for name in REPLAYS if name not in support.NO_SNAPSHOTS]
ONE_OF_EACH_KIND = ["qwen35", "kimi-k3", "mamba2", "jamba", "lfm3", "rwkv6", "rwkv7", "minimax-01", "deepseek4"]
MODES = [{}, {"replay": True}, {"replay": True, "portable": True}]
PLAIN = ("GGML_NATIVE=OFF", "GGML_AVX512=OFF")
SCALAR = (*PLAIN, *(f"GGML_{name}=OFF" for name in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")))


@pytest.fixture
def stocks_arithmetic(monkeypatch):
    monkeypatch.setenv("LLAMA_SAME_BITS", "0")


def speculate(build, paths, runs):
    """For each model, the result of each run. A graph that outgrows its reservation aborts."""

    def one(share):
        done = subprocess.run(
            [sys.executable, support.ROOT / "tests/speculate.py", build.folder],
            input=json.dumps([[str(path), runs] for path in share]),
            env=os.environ | {"GGML_SCHED_DEBUG_REALLOC": "1", "OMP_WAIT_POLICY": "passive"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return zip((path.name for path in share), json.loads(done.stdout), strict=True)

    with ThreadPoolExecutor() as threads:
        return {name: found for share in threads.map(one, [paths[::2], paths[1::2]]) for name, found in share}


def models(names):
    return [support.tiny_model(name) for name in names]


def differing(results):
    return [name for name, runs in results.items() if len({run["digest"] for run in runs}) > 1]


@pytest.mark.parametrize(
    ("window", "tokens"), [(3, 40), *(pytest.param(k, 2000, marks=pytest.mark.slow) for k in (1, 3, 7, 16, 64))]
)
def test_replay_is_snapshots_bit_for_bit_and_reuses_as_many_graphs(patched, window, tokens):
    runs = [{"draft": window, "window": window, "tokens": tokens, **mode} for mode in MODES]
    results = speculate(patched, models(BOTH), runs)
    assert differing(results) == []
    for snapshots, *replays in results.values():
        assert snapshots["rejections"] >= tokens // 10
        assert min(run["reused"] for run in replays) >= snapshots["reused"]
    assert results[models(["qwen35"])[0].name][1]["reused"] >= tokens // 10


@pytest.mark.parametrize(
    ("names", "window", "tokens"),
    [
        *((ONE_OF_EACH_KIND, window, 2 * (window + 16)) for window in (17, 33)),
        *(pytest.param(REPLAYS, window, 1000, marks=pytest.mark.slow) for window in (17, 33, 256)),
    ],
    ids=lambda value: f"{len(value)} models" if isinstance(value, list) else None,
)
def test_short_drafts_in_a_wide_window_have_the_bits_of_snapshots(patched, names, window, tokens):
    """The ring has 16 rows more than the window, so it wraps at least twice."""
    runs = [{"draft": 6, "window": window, "tokens": tokens, **mode} for mode in MODES]
    results = speculate(patched, models([name for name in names if name in BOTH]), runs)
    results |= speculate(patched, models([name for name in names if name not in BOTH]), runs[1:])
    assert differing(results) == []
    assert min(run["rejections"] for runs in results.values() for run in runs) >= tokens // 10


def test_with_no_window_the_bits_are_stock(patched, stock, stocks_arithmetic):
    # These are left to the test below: with two sequences in a batch, stock is wrong.
    mended = {"plamo2", "arwkv7", "rwkv6qwen2"}
    paths, run = models([name for name in REPLAYS if name not in mended]), {"draft": 3, "window": 0, "tokens": 20}
    assert speculate(patched, paths, [run]) == speculate(stock, paths, [run])


@pytest.mark.parametrize(
    ("names", "window", "tokens"),
    [
        (REPLAYS, 5, 20),
        *((ONE_OF_EACH_KIND, window, window + 32) for window in (17, 33)),
        *(pytest.param(REPLAYS, window, 600, marks=pytest.mark.slow) for window in (17, 33, 256)),
    ],
    ids=lambda value: f"{len(value)} models" if isinstance(value, list) else None,
)
def test_rejected_tokens_leave_no_bit_behind(patched, stock, names, window, tokens, stocks_arithmetic):
    """Each token is a batch of its own, so in a wide window a rewind passes the near state."""
    run = {"draft": 5, "tokens": tokens, "stepwise": True, "with_logits": True}
    ours = speculate(patched, models(names), [{**run, "window": window, **mode} for mode in MODES[1:]])
    expected = speculate(stock, models(names), [{**run, "window": 0, "only_kept": True}])

    # In replay mode MiniMax-01 computes a scan where stock multiplies matrices, so it rounds differently.
    [scan] = models(["minimax-01"])
    found, on_stock = (np.array(runs[scan.name][0]["logits"]) for runs in (ours, expected))
    assert distance(found, on_stock).max() < 1e-5
    expected |= speculate(patched, [scan], [{**run, "window": window, "replay": True, "only_kept": True}])

    assert differing({name: ours[name] + expected[name] for name in ours}) == []


@pytest.mark.parametrize("portable", [False, True], ids=["in place", "portable"])
@pytest.mark.parametrize("architecture", ["qwen35", "mamba2", "rwkv7"])
def test_one_graph_serves_plain_tokens_while_the_anchor_moves(open_model, architecture, portable):
    with Context(open_model(architecture), Settings(window=33, replay=True, portable=portable)) as context:
        context.decode({0: range(60)})
        context.decode({0: [1]})  # This one takes the near state over the prompt's last micro-batch.
        context.decode({0: [2]})
        before, anchors = context.graphs_reused, set()
        for token in range(60):
            context.decode({0: [token]})
            anchors.add(context.length(0) - context.reach(0))
        assert context.graphs_reused - before == 60
    # The kernels let the anchor wait until the ring is full. RWKV has none.
    assert len(anchors) == (60 if portable or architecture == "rwkv7" else 4)


@pytest.mark.parametrize(
    ("architecture", "op"),
    [("qwen35", "GATED_DELTA_NET"), ("mamba2", "SSM_SCAN"), ("rwkv6", "RWKV_WKV6"), ("rwkv7", "RWKV_WKV7")],
)
def test_the_steps_of_a_plain_token_do_not_grow_with_a_wide_window(library, open_model, architecture, op):
    def steps(window):
        settings, found = Settings(window=window, replay=True, portable=True, sequences=1, length=512), []

        def visit(node):
            if node.op == getattr(library.c, f"GGML_OP_{op}"):
                found.append(node.src[1].ne[2])  # This is the number of tokens, in each of these ops.

        with Context(model, settings, watch=True) as context:
            context.decode({0: [i % 100 for i in range(300)]})
            context.decode({0: [1]})
            assert context.reach(0) == window
            context.tensors.watch(lambda: context.decode({0: [2]}), visit)
        return sum(found)

    model = open_model(architecture)
    assert 0 < steps(17) == steps(256) < steps(16)


def heads_of(library, size):
    """Scalar-gate, KDA and Mamba-2 models whose state rows have this size."""
    changes = {
        "qwen35": {"ssm.state_size": size, "ssm.inner_size": 4 * size},
        "kimi-linear": {"kda.head_dim": size},
        "mamba2": {"ssm.state_size": size},
    }
    return [sized.model(name, keys, lambda path: tensors_wanted(library, path)) for name, keys in changes.items()]


@pytest.mark.parametrize(
    "defines",
    [(), pytest.param(PLAIN, marks=pytest.mark.slow), pytest.param(SCALAR, marks=pytest.mark.slow)],
    ids=["native", "avx2", "scalar"],
)
def test_the_kernels_round_as_the_ops_do_at_any_head_size(library, defines):
    build = Choice(define=defines).build()
    paths = [path for size in (7, 24, 64, 100, 128, 256) for path in heads_of(library, size)]
    for window, threads in ((2, 3), (19, 1)):  # threads that split a head; more steps than a kernel takes at once
        runs = [{"draft": window, "window": window, "tokens": 12, "threads": threads, **mode} for mode in MODES]
        assert differing(speculate(build, paths, runs)) == []


def unlike_the_stock_ops(build, stock, library):
    """Returns the kinds of model, by head size, whose logits from the kernels are not those from the stock library."""
    kinds = {
        path: (kind, size)
        for size in (24, 64, 128)  # The first size takes the general loop, and the others take vectorized ones.
        for kind, path in zip(("scalar gate", "KDA", "Mamba-2"), heads_of(library, size), strict=True)
    }
    paths, run = list(kinds), {"draft": 5, "stepwise": True}
    ours = speculate(build, paths, [run | {"tokens": 12, "window": 5, "replay": True}])
    theirs = speculate(stock, paths, [run | {"tokens": 12, "window": 0, "only_kept": True}])
    return {kinds[path] for path in paths if ours[path.name][0]["digest"] != theirs[path.name][0]["digest"]}


def test_the_kernels_give_the_bits_of_the_stock_ops(patched, stock, library, stocks_arithmetic):
    assert unlike_the_stock_ops(patched, stock, library) == set()


@pytest.mark.slow
def test_wrong_arithmetic_in_a_kernel_shows_against_the_stock_ops(stock, library, stocks_arithmetic):
    faulty = Choice(patch=(support.ROOT / "patches/faults/kernel-misplaced-beta.patch",), no_edits=True).build()
    expected = {(kind, size) for kind in ("scalar gate", "KDA") for size in (24, 64, 128)}
    assert unlike_the_stock_ops(faulty, stock, library) == expected


def test_recurrent_memory_on_a_real_shape(library):
    architecture, keys = sized.REAL["qwen3.5-0.8b"]
    slim = {"vocab_size": 128, "embedding_length": 64, "feed_forward_length": 64}  # these do not shape the state

    def size(**settings):
        with Context(model, Settings(sequences=1, ubatch=128, **settings)) as context:
            return context.recurrent_bytes

    with Model(library, sized.model(architecture, keys | slim, lambda path: tensors_wanted(library, path))) as model:
        off = size(window=0)
        assert off == 18 * 4 * (16 * 128 * 128 + 3 * 6144)
        assert size(window=7) == 8 * off
        assert off < size(window=7, replay=True) <= 1.3 * off
        assert size(window=64, replay=True) <= 5 * off
        assert size(window=256, replay=True) <= 12 * off


@pytest.mark.parametrize(
    ("architecture", "asked", "env", "mode", "window", "warning"),
    [
        ("qwen35", 0, {}, "NONE", 0, ""),
        ("qwen35", 3, {}, "SNAPSHOTS", 3, ""),
        ("qwen35", 3, {"LLAMA_GDN_REPLAY": "0"}, "SNAPSHOTS", 3, ""),
        ("qwen35", 3, {"LLAMA_GDN_REPLAY": "1", "LLAMA_RS_WINDOW": "8"}, "REPLAY", 3, ""),
        ("qwen35", 0, {"LLAMA_GDN_REPLAY": "1", "LLAMA_RS_WINDOW": "8"}, "REPLAY", 8, ""),
        ("qwen35", 0, {"LLAMA_GDN_REPLAY": "1"}, "NONE", 0, ""),
        ("qwen35", 0, {"LLAMA_RS_WINDOW": "8"}, "SNAPSHOTS", 8, ""),
        ("qwen35", 3, {"LLAMA_GDN_REPLAY": "portable"}, "REPLAY_PORTABLE", 3, ""),
        ("qwen35", 3, {"LLAMA_GDN_REPLAY": "please"}, "SNAPSHOTS", 3, "ignoring LLAMA_GDN_REPLAY"),
        ("qwen35", 0, {"LLAMA_RS_WINDOW": "-1"}, "NONE", 0, "ignoring LLAMA_RS_WINDOW"),
        ("mamba", 3, {"LLAMA_GDN_REPLAY": "1"}, "REPLAY", 3, ""),
        ("deepseek4", 3, {"LLAMA_GDN_REPLAY": "1"}, "REPLAY", 3, ""),
        ("deepseek4", 3, {}, "SNAPSHOTS", 3, ""),
        ("rwkv7", 3, {"LLAMA_GDN_REPLAY": "1"}, "REPLAY", 3, ""),
        ("rwkv7", 3, {}, "NONE", 0, "clamping to 0"),
        ("llama", 0, {"LLAMA_GDN_REPLAY": "1", "LLAMA_RS_WINDOW": "8"}, "NONE", 0, ""),
    ],
)
def test_an_unchanged_program(
    library, open_model, monkeypatch, caplog, architecture, asked, env, mode, window, warning
):
    for name in ("LLAMA_GDN_REPLAY", "LLAMA_RS_WINDOW"):
        monkeypatch.setenv(name, env.get(name, ""))
    c, params = library.c, library.c.llama_context_default_params()
    params.n_rs_seq = asked
    context = c.llama_init_from_model(open_model(architecture).pointer, params)
    granted = c.llama_get_rs_mode(context), c.llama_n_rs_seq(context)
    c.llama_free(context)
    assert granted == (getattr(c, f"LLAMA_RS_MODE_{mode}"), window)
    ours = [line for line in caplog.messages if re.search("LLAMA_|replay|n_rs_seq", line)]
    assert [warning in line for line in ours] == [True] * bool(warning)


def test_a_model_that_cannot_replay_falls_back_with_a_warning(library, caplog):
    """Replay mode needs causal attention, and so does snapshot mode."""
    path = sized.model("qwen35", {"attention.causal": False}, lambda path: tensors_wanted(library, path))
    with Model(library, path) as model, Context(model, Settings(replay=True)) as context:
        assert (context.replay, context.window) == (False, 0)
    assert [words in caplog.text for words in ("using snapshots", "clamping to 0")] == [True, True]


def test_a_context_shift_moves_the_reach_along(library, open_model):
    with Context(open_model("mamba2"), Settings(replay=True)) as context:
        context.decode({0: range(20)})
        expected = context.decode({0: [1, 2, 3]})[0]
        memory = library.c.llama_get_memory(context.pointer)
        assert library.c.llama_memory_seq_rm(memory, 0, 2, 7)
        library.c.llama_memory_seq_add(memory, 0, 7, -1, -5)
        assert (context.length(0), context.reach(0)) == (18, 4)
        context.truncate(0, length=15)
        assert context.decode({0: [1, 2, 3]})[0].tobytes() == expected.tobytes()
