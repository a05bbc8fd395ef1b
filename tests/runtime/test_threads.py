"""Threads, tasks and forked processes that share a model."""

import asyncio
import contextlib
import itertools
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripted import saying

import llamaroll
from llamaroll.runtime.memory import prompt_cache

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(300)]
PROMPTS = [[9 + i, *TEXT[:199]] for i in range(8)]
SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 20, "logit_bias": {2: -100}}


def in_threads(function, items):
    """The threads are daemons, so that one that hangs fails the test and no more."""
    results, start = {}, threading.Barrier(len(items))

    def run(i):
        start.wait()
        try:
            results[i] = function(items[i])
        except Exception as error:
            results[i] = error

    threads = [threading.Thread(target=run, args=[i], daemon=True) for i in range(len(items))]
    [each.start() for each in threads], [each.join(60) for each in threads]
    return [results[i] for i in range(len(items))]


async def astream(reply):
    return "".join([await asyncio.sleep(0.002, piece) async for piece in reply])


async def astream_all(replies):
    return await asyncio.gather(*map(astream, replies))


READERS = {
    "read": lambda replies: in_threads(llamaroll.Generation.read, replies),
    "stream": lambda replies: in_threads(lambda each: "".join(time.sleep(0.002) or p for p in each), replies),
    "a loop each": lambda replies: in_threads(lambda each: asyncio.run(each.aread()), replies),
    "tasks": lambda replies: asyncio.run(astream_all(replies)),
}


@pytest.mark.parametrize("way", READERS)
def test_eight_readers_of_the_prompt_cache_decode_each_token_once(load, decoded, monkeypatch, way):
    """Nothing can be parked, as with long prompts on a large model."""
    monkeypatch.setattr(prompt_cache, "_PARKED_BYTES", 0)
    monkeypatch.setattr("llamaroll.runtime.memory.turns._PATIENCE", 30)
    model, other = load("qwen35", text=True), load("qwen35", text=True)
    texts = READERS[way]([model.generate(prompt, **SAMPLED) for prompt in PROMPTS])
    count = sum(decoded)
    assert texts == [other.generate(prompt, **SAMPLED).read() for prompt in PROMPTS]
    assert count == 8 * (200 + 19)


def test_eight_threads_chat_at_once(chatting):
    model = chatting()

    def chat(i):
        return model.chat([{"role": "user", "content": f"{i}" * 50}], **saying(model, f"\n</think>\n\nNo. {i}")).read()

    assert in_threads(chat, range(8)) == [f"No. {i}" for i in range(8)]


def test_streams_that_other_threads_left_open_hold_nobody_up(load):
    model = load("qwen35", text=True)
    streams = [model.generate(prompt, **SAMPLED) for prompt in PROMPTS[:5]]
    in_threads(next, streams[:4])
    texts = [in_threads(llamaroll.Generation.read, [each])[0] for each in streams[::-1]][::-1]
    assert texts == [model.generate(prompt, **SAMPLED).read() for prompt in PROMPTS[:5]]


def test_hooks_of_many_threads_can_generate_too(load):
    model = load("qwen35", text=True)
    options = SAMPLED | {"max_tokens": 3}
    nested = options | {"logits_hook": lambda *_: model.generate([5], max_tokens=1).read() and None}
    texts = in_threads(lambda prompt: model.generate(prompt[:9], **nested).read(), PROMPTS)
    assert texts == [model.generate(prompt[:9], **options).read() for prompt in PROMPTS]


def test_threads_that_would_wait_for_each_other_get_an_error(load):
    models, both = [load("qwen35", text=True) for _ in range(2)], threading.Barrier(2, timeout=60)

    def read(i):
        def hook(*_):
            both.wait(), models[1 - i].generate([5], max_tokens=1).read()

        return models[i].generate([5], max_tokens=1, logits_hook=hook).read()

    kinds = set(map(type, in_threads(read, [0, 1])))
    assert llamaroll.ConcurrentUseError in kinds and kinds <= {llamaroll.ConcurrentUseError, str}


@contextlib.contextmanager
def held_in_a_round(generate):
    """Gives a generation whose sixth token waits until `leave` is set, which it is at the end of the block."""
    inside, leave, calls = threading.Event(), threading.Event(), itertools.count()

    def hook(*_):
        if next(calls) == 5:
            inside.set(), leave.wait(60)

    try:
        yield generate(logits_hook=hook, **SAMPLED), inside, leave
    finally:
        leave.set()


def test_two_threads_cannot_read_one_generation(load):
    model = load("qwen35", text=True)
    with ThreadPoolExecutor(1) as pool, held_in_a_round(lambda **o: model.generate([5], **o)) as (reply, inside, _):
        reading = pool.submit(reply.read)
        inside.wait(60)
        with pytest.raises(llamaroll.ConcurrentUseError):
            next(reply)
    assert reading.result() == model.generate([5], **SAMPLED).read()


@pytest.mark.parametrize("then", ["aread", "read"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_task_that_is_cancelled_again_and_again_leaves_its_generation_readable(load, cached, then):
    """anyio cancels a task at every await until it has left its scope."""
    model = load("qwen35", text=True)
    (sequence := model.context().sequence()).extend(TEXT[:9])
    generate = (lambda **options: model.generate(TEXT[:9], **options)) if cached else sequence.generate

    async def main(reply, inside, leave):
        task = asyncio.create_task(reply.aread())
        await asyncio.to_thread(inside.wait, 60)
        while task.cancel():
            await asyncio.sleep(0)
        threading.Timer(0.05, leave.set).start()
        return await reply.aread() if then == "aread" else reply.read()

    with held_in_a_round(generate) as held:
        assert asyncio.run(main(*held)) == model.generate(TEXT[:9], **SAMPLED).read()


def test_a_generation_can_be_read_before_its_cancelled_task_has_noticed(load):
    model = load("qwen35", text=True)
    reply = model.generate(TEXT[:9], **SAMPLED)

    async def main():
        task = asyncio.create_task(reply.aread())
        await asyncio.sleep(0)
        task.cancel()
        async with asyncio.timeout(60):
            return await reply.aread()

    assert asyncio.run(main()) == model.generate(TEXT[:9], **SAMPLED).read()


def in_a_fork(function):
    """Returns the function's result or error from a forked process."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()

    def run():
        try:
            theirs.send(function())
        except llamaroll.LlamarollError as error:
            theirs.send(error)

    (child := forking.Process(target=run)).start()
    try:
        assert ours.poll(20), "the child hangs"
        return ours.recv()
    finally:
        child.kill(), child.join()


def test_a_forked_process_goes_on_decoding_with_two_threads(load):
    with llamaroll.load(load("qwen35", text=True).path, threads=2) as model:

        def read():
            return model.generate(TEXT[:9], **SAMPLED | {"max_tokens": 3}).read()

        assert read() == in_a_fork(read) == read()


def test_a_fork_during_another_threads_round_spoils_only_what_that_thread_held(load):
    model = load("qwen35", text=True)
    with ThreadPoolExecutor(1) as pool, held_in_a_round(lambda **o: model.generate([5], **o)) as (reply, inside, _):
        pool.submit(reply.read)
        inside.wait(60)
        assert "forked" in str(in_a_fork(lambda: model.generate([5]).read()))
        assert in_a_fork(lambda: model.context().sequence().extend([5])).any()
        assert in_a_fork(model._weights.native.close) is None


def test_a_forked_process_cannot_decode_on_its_parents_device(load, monkeypatch):
    model = load("qwen35", text=True)
    monkeypatch.setattr(model._weights.native, "devices", ("a GPU",))
    assert "spawn" in str(in_a_fork(lambda: model.generate([5], max_tokens=1).read()))
    assert in_a_fork(lambda: model.tokenize("a")) == model.tokenize("a")
