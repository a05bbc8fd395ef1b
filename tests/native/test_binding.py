import logging

import numpy as np
import pytest
import support

from llamaroll.models.architectures import VOCABULARY
from llamaroll.native.context import AbortedError, Context, Settings
from llamaroll.native.library import ClosedError, Library, NativeError, RefusedError


def test_use_after_close_raises(open_model):
    model = open_model("qwen35")
    with Context(model, Settings()) as first:
        first.decode({0: [1, 2]})
    second = Context(model, Settings())
    model.close()
    model.close()
    for call in (lambda: first.decode({0: [1]}), lambda: second.length(0), lambda: Context(model, Settings())):
        with pytest.raises(ClosedError):
            call()


def test_the_log_goes_to_logging(open_model, caplog):
    with caplog.at_level(logging.INFO, "llamaroll.llama"):
        Context(open_model("mamba"), Settings())
    assert any("n_rs_seq" in r.message and r.levelno == logging.WARNING for r in caplog.records)
    assert any("n_ctx" in r.message and r.levelno == logging.INFO for r in caplog.records)


def test_the_log_gate_passes_warnings_and_errors_whole(library):
    c, ffi, passed = library.c, library.ffi, []
    callback = ffi.callback("ggml_log_callback", lambda level, text, _: passed.append(ffi.string(text).decode()))
    slot = ffi.new("ggml_log_callback *", callback)
    for level in ["INFO", "CONT", "WARN", "CONT", "DEBUG", "CONT", "ERROR"]:
        library.gates.llamaroll_log_gate(getattr(c, f"GGML_LOG_LEVEL_{level}"), level.encode(), slot)
    assert passed == ["WARN", "CONT", "ERROR"]


def test_no_status_is_ignored(open_model):
    context = Context(open_model("qwen35"), Settings())
    context.decode({0: range(9)})
    with pytest.raises(RefusedError):
        context.truncate(0, length=2)
    with pytest.raises(NativeError, match="restore failed"):
        context.restore(1, b"nonsense")
    with pytest.raises(NativeError):
        context.decode({0: [10_000]})
    with pytest.raises(AbortedError):
        context.decode_rows([((1,), (context.length(1),), 1, True)], abort_after=0)
    with pytest.raises(ValueError, match="outside"):
        context.keep(4)
    assert context.length(0) == 9


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("positions", [[93] * 4, [93] * 8, [93, 94, 94]])
def test_deepseek4_refuses_a_repeated_position(open_model, caplog, replay, positions):
    model, settings = open_model("deepseek4"), Settings(window=8, replay=replay)
    context, untouched = Context(model, settings), Context(model, settings)
    for each in (context, untouched):
        each.decode({0: range(93)})
    with pytest.raises(NativeError):
        context.decode_rows([((0,), (position,), 1, True) for position in positions])
    assert "not repeat" in caplog.text
    np.testing.assert_array_equal(context.decode({0: [5]})[0], untouched.decode({0: [5]})[0])


def test_logits_come_back_by_sequence(open_model):
    model = open_model("qwen35")
    batch = {2: [5, 6, 7], 0: [9]}
    together = Context(model, Settings()).decode(batch)
    for seq, tokens in batch.items():
        np.testing.assert_allclose(together[seq], Context(model, Settings()).decode({0: tokens})[0], atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "tensors"), [("qwen35", 4), ("kimi-linear", 4), ("qwen4exp", 5), ("deepseek4", 6)]
)
def test_a_dirty_cache_is_dirty_in_every_plane(open_model, architecture, tensors):
    context = Context(open_model(architecture), Settings(dirty=0x3E))
    assert len(context.tensors.names) == tensors
    for name in context.tensors.names:
        assert set(context.tensors.read(name)) == {0x3E}
    context.decode({0: [1]})
    for name in context.tensors.names:
        data = context.tensors.read(name)
        assert set(data[: len(data) // 20]) != {0x3E}
        assert set(data[-len(data) // 20 :]) == {0x3E}


def test_one_build_per_process(library, stock):
    with pytest.raises(NativeError, match="one process per build"):
        Library.load(stock)


SHAPES = """
import pathlib, sys
from llamaroll.build.choice import Choice
from llamaroll.native import library, model
print(model.tensors_wanted(library.Library.load(Choice().build()), pathlib.Path(sys.argv[1]))["token_embd.weight"][1])
"""


def test_no_unset_memory_reaches_c():
    """Python's debug allocator fills new memory with a pattern that is no address, and no zero."""
    env = {"PYTHONMALLOC": "debug"}
    assert int(support.python("-c", SHAPES, support.tiny_model("qwen35"), env=env).stdout) == VOCABULARY
    found = support.verdicts("--arch", "qwen35", "--scenario", "restore-truncated,aborted,fork-range", env=env)
    assert set(found.values()) == {"exact"}
