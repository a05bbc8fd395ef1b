"""Replay mode against snapshot mode and stock, bit for bit, and what it costs."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import support

from llamaroll.cli.common import Choice
from llamaroll.models import sized
from llamaroll.models.architectures import RECURRENT
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import NativeError
from llamaroll.native.model import Model, tensors_wanted

REPLAYS = sorted(RECURRENT.keys() - support.NO_REPLAY)
BOTH = [name for name in REPLAYS if name not in support.NO_SNAPSHOTS]
MODES = [{}, {"replay": True}, {"replay": True, "portable": True}]
PLAIN = ("GGML_NATIVE=OFF", "GGML_AVX512=OFF")
SCALAR = (*PLAIN, *(f"GGML_{name}=OFF" for name in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")))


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


def test_with_no_window_the_bits_are_stock(patched, stock):
    # PLaMo-2 is left to the test below: with two sequences in a batch, stock is wrong.
    paths, run = models([name for name in REPLAYS if name != "plamo2"]), {"draft": 3, "window": 0, "tokens": 20}
    assert speculate(patched, paths, [run]) == speculate(stock, paths, [run])


def test_rejected_tokens_leave_no_bit_behind(patched, stock):
    run = {"draft": 5, "tokens": 20, "stepwise": True}
    ours = speculate(patched, models(REPLAYS), [{**run, "window": 5, **mode} for mode in MODES[1:]])
    theirs = speculate(stock, models(REPLAYS), [{**run, "window": 0}])
    assert differing({name: ours[name] + theirs[name] for name in ours}) == []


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
    theirs = speculate(stock, paths, [run | {"tokens": 12, "window": 0}])
    return {kinds[path] for path in paths if ours[path.name][0]["digest"] != theirs[path.name][0]["digest"]}


def test_the_kernels_give_the_bits_of_the_stock_ops(patched, stock, library):
    assert unlike_the_stock_ops(patched, stock, library) == set()


@pytest.mark.slow
def test_wrong_arithmetic_in_a_kernel_shows_against_the_stock_ops(stock, library):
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
        assert size(window=64, replay=True) <= 3.5 * off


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
        ("deepseek4", 3, {"LLAMA_GDN_REPLAY": "1"}, "SNAPSHOTS", 3, "using snapshots"),
        ("rwkv7", 3, {"LLAMA_GDN_REPLAY": "1"}, "NONE", 0, "clamping to 0"),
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


def test_a_log_longer_than_the_window_is_refused_and_a_shorter_one_loads(open_model):
    model = open_model("qwen35")
    with Context(model, Settings(window=8, replay=True)) as wide, Context(model, Settings(replay=True)) as narrow:
        for context in (wide, narrow):
            context.decode({0: range(20)})
        wide.restore(1, narrow.save(0))
        assert (wide.length(1), wide.reach(1)) == (20, 4)
        with pytest.raises(NativeError, match="longer than n_rs_seq"):
            narrow.restore(0, wide.save(0))
        assert narrow.length(0) == 0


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


def test_the_saved_format_is_the_documented_one(open_model):
    with Context(open_model("mamba2"), Settings(window=3, replay=True)) as context:
        context.decode({0: range(20)})
        context.truncate(0, length=19)
        data = context.save(0)[8:]
    assert data[12:16] == b"RPL\x01"
    assert list(memoryview(data[:12] + data[16:32]).cast("i")) == [1, 18, 0, 2, 2, 16, 17]
    channels, state, entry = 128 + 2 * 2 * 32, 128 * 32, 2 * 32 + 128 + 4
    assert len(data) == 32 + 2 * (3 * 12 + 4 * ((3 + 2) * channels + state + 2 * entry))


def test_states_cross_between_stock_and_ours(stock, open_model, tmp_path):
    """Stock's loads into replay mode, snapshot mode's is stock's to the byte, and stock refuses replay's."""
    model = open_model("qwen4exp")
    saved = {}
    for replay in (False, True):
        with Context(model, Settings(replay=replay)) as context:
            context.decode({0: range(9)})
            saved[replay], expected = context.save(0), context.decode({0: [5]})[0]
    (tmp_path / "replay").write_bytes(saved[True])
    program = """if True:
        import sys; from pathlib import Path
        from llamaroll.build.result import Build
        from llamaroll.native import context, library, model
        build, path, folder = map(Path, sys.argv[1:])
        ours = context.Context(model.Model(library.Library.load(Build.at(build)), path), context.Settings())
        ours.decode({0: range(9)})
        (folder / "stock").write_bytes(ours.save(0))
        try:
            ours.restore(1, (folder / "replay").read_bytes())
        except library.NativeError:
            print("refused", ours.length(1))
    """
    command = [sys.executable, "-c", program, stock.folder, *models(["qwen4exp"]), tmp_path]
    assert subprocess.check_output(command, text=True) == "refused 0\n"
    assert (tmp_path / "stock").read_bytes() == saved[False]
    with Context(model, Settings(replay=True)) as context:
        context.restore(2, (tmp_path / "stock").read_bytes())
        assert context.decode({2: [5]})[2].tobytes() == expected.tobytes()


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
