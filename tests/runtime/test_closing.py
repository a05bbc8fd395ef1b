"""Closing a model or a context that is in use waits or raises, and never frees memory under its user."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import pytest

import llamaroll
from llamaroll import ClosedError, ConcurrentUseError


def test_a_native_model_closes_after_its_last_use(load):
    native = load("qwen35")._weights.native
    with ThreadPoolExecutor(1) as pool:
        with native.in_use():
            with pytest.raises(ConcurrentUseError, match="callback"):
                native.close()
            closing = pool.submit(native.close)
            assert not wait([closing], timeout=0.2).done
            with native.in_use():
                assert native.pointer
        closing.result(timeout=60)
    with pytest.raises(ClosedError), native.in_use():
        pass


@pytest.mark.parametrize("closed", ["model", "context"])
@pytest.mark.parametrize("callback", ["logits_hook", "reject", "draft"])
def test_a_callback_cannot_close_what_runs_it(load, closed, callback):
    model = load("qwen35", text=True)
    context = model.context()
    (sequence := context.sequence()).extend([5, 6])
    close = {"model": model, "context": context}[closed].close
    options = {callback: Mock(side_effect=lambda *_: close(), draft=lambda *_: close()), "depth": 1}
    for reply in [sequence.generate(**options), *[model.generate([5, 6], **options)] * (closed == "model")]:
        with pytest.raises(ConcurrentUseError, match="callback"):
            reply.read()
    assert sequence.extend([7]).any() and model.generate([5], max_tokens=2).read()


def test_a_hook_cannot_close_the_model_under_a_grammar(chatting):
    model = chatting()
    with pytest.raises(ConcurrentUseError, match="callback"):
        model.generate("a", grammar="root ::= [a-c]{9}", logits_hook=lambda *_: model.close()).read()
    assert len(model.generate("a", grammar="root ::= [a-c]{9}").read()) == 9


@pytest.mark.parametrize("use", ["tokenize", "detokenize", "render"])
def test_a_model_closes_under_a_thread_that_reads_its_vocabulary(chatting, use):
    model, begun = chatting(), threading.Event()
    chat = llamaroll.Conversation(model.context(), ["a b " * 2000])
    calls = {"tokenize": lambda: model.tokenize("a b " * 20_000), "detokenize": lambda: model.detokenize([99] * 2000)}

    def work():
        while calls.get(use, chat.render)():
            begun.set()

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        begun.wait(60), model.close()
        assert isinstance(working.exception(timeout=60), ClosedError)


def test_a_drafter_that_closes_its_sequence_spoils_no_other(load):
    context, opened = load("qwen35").context(), []
    (sequence := context.sequence()).extend([5, 6])

    def draft(tokens, count):
        sequence.close(), opened.append(context.sequence())
        opened[0].extend([9, 9, 9])
        return [1]

    with pytest.raises(ClosedError):
        sequence.generate(draft=Mock(draft=draft), depth=1).read()
    assert context._engine.native.length(0) == 3


@pytest.mark.parametrize("cached", [False, True])
def test_closing_a_model_waits_for_another_threads_round(load, cached):
    """The hook goes on to use the prompt cache, which the closing thread may hold."""
    model, inside, leave = load("qwen35", text=True), threading.Event(), threading.Event()

    def hook(*_):
        inside.set(), leave.wait(60)
        assert model.tokenize("a")
        model.generate([5], max_tokens=1).read()

    (sequence := model.context().sequence()).extend([5, 6])
    reply = model.generate([5, 6], logits_hook=hook) if cached else sequence.generate(logits_hook=hook)
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(reply.read)
        inside.wait(60)
        closing = pool.submit(model.close)
        done = wait([closing], timeout=0.2).done
        leave.set()
        assert not done and closing.result(timeout=60) is None
        assert isinstance(reading.exception(timeout=60), ClosedError)
