import asyncio
import logging
import threading
import time
from unittest.mock import Mock

import pytest
from scripted import saying

import llamaroll
from llamaroll.checks.oracle.reference import distance

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(3000)]
SAMPLED = {"temperature": 1, "max_tokens": 20, "logit_bias": {2: -100}}


def root_of(model, length=30, sequences=9):
    root = model.context(sequences=sequences, precise=True).sequence()
    root.extend(TEXT[:length])
    return root


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots", "llama"])
def test_best_of_8_decodes_the_prompt_once_and_shares_every_batch(load, decoded, architecture):
    root = root_of(load(architecture, text=True), 1000)
    tries = [root.fork().generate(seed=seed, **SAMPLED) for seed in range(8)]
    llamaroll.Batch(tries).read()
    assert (sum(decoded), decoded[-19:]) == (1000 + 8 * 19, [8] * 19)
    texts, tries = [each.text for each in tries], None
    assert texts == [root.fork().generate(seed=seed, **SAMPLED).read() for seed in range(8)]
    assert len(set(texts)) == 8


@pytest.mark.parametrize(("same_bits", "flash"), [("0", "disabled"), ("1", "auto")])
def test_a_unified_cache_is_exact_and_holds_every_sequence_at_its_full_length(
    load, caplog, monkeypatch, same_bits, flash
):
    monkeypatch.setenv("LLAMA_SAME_BITS", same_bits)
    model = load("qwen35", text=True)
    with caplog.at_level(logging.INFO, "llamaroll.llama"):
        root = model.context(sequences=4, length=256, unified=True).sequence()
    said = [line.split()[1:] for line in caplog.messages]
    assert said[said.index(["kv_unified", "=", "true"]) - 1] == ["flash_attn", "=", flash]
    root.extend(TEXT[:100])
    forks = [root.fork() for _ in range(3)]
    for i, fork in enumerate(forks):
        fork.move_to(TEXT[: 40 * i] + [7 + i] * 3)
    tries = [each.generate(seed=i, **SAMPLED | {"max_tokens": 300}) for i, each in enumerate([root, *forks])]
    llamaroll.Batch(tries).read()
    assert [each.finish for each in tries] == ["full"] * 4
    for each in (root, *forks):
        assert distance(each.logits, model.context(precise=True).sequence().extend(each.tokens)) < 1e-2


def test_generations_join_leave_and_fail_without_disturbing_the_others(load):
    root = root_of(load("qwen35", text=True))
    drafting = {"draft": llamaroll.PromptLookup(shortest=1), "depth": 12}
    alone = [root.fork().generate(seed=seed, **SAMPLED).read() for seed in range(3)]
    first, leaving, late = (root.fork().generate(seed=seed, **SAMPLED | drafting) for seed in range(3))
    failing = root.fork().generate(logits_hook=lambda tokens, logits: logits if len(tokens) < 33 else 1 / 0)
    batch, pieces, ended = llamaroll.Batch([failing, first, leaving]), {}, []

    def read():
        for generation, piece in batch:
            pieces.setdefault(generation, []).append(piece)
            ended.extend([generation] * bool(generation.finish))
            if generation is leaving and len(pieces[leaving]) == 6:
                leaving.cancel(), batch.add(late)

    with pytest.raises(ZeroDivisionError):
        read()
    read()
    assert ["".join(pieces[each]) for each in (first, late)] == [alone[0], alone[2]]
    assert (ended, leaving.finish) == ([first, late], "cancelled")
    assert alone[1].startswith(leaving.text) and leaving.text != alone[1]


def test_each_error_of_a_round_is_raised_and_none_is_retried(load):
    root = root_of(load("qwen35", text=True))
    hooks = [Mock(side_effect=[error, *[None] * 20]) for error in (KeyError, ZeroDivisionError)]
    sound = root.fork().generate(**SAMPLED)
    batch = llamaroll.Batch([*(root.fork().generate(logits_hook=hook, **SAMPLED) for hook in hooks), sound])
    for error in (KeyError, ZeroDivisionError):
        with pytest.raises(error):
            batch.read()
    batch.read()
    assert ([hook.call_count for hook in hooks], sound.finish) == ([1, 1], "max_tokens")


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
def test_a_callback_cannot_end_a_read_as_if_the_text_were_complete(load, error):
    root, stop = root_of(load("qwen35", text=True)), Mock(side_effect=error)
    drafter = type("Stopping", (), {"draft": stop})()
    for read in (llamaroll.Generation.read, lambda each: asyncio.run(asyncio.wait_for(each.aread(), 10))):
        for options in ({"reject": stop}, {"draft": drafter, "depth": 2}):
            with root.fork() as fork, pytest.raises(RuntimeError, match=error.__name__):
                read(fork.generate(**SAMPLED | options))


def test_more_drafts_than_a_batch_holds(load):
    root = root_of(load("mamba2", text=True), sequences=11)
    drafter = type("Long", (), {"draft": lambda _, tokens, count: [7] * count * (count == 64)})()
    options = SAMPLED | {"max_tokens": 66}
    tries = [root.fork().generate(seed=seed, draft=drafter, depth=64, **options) for seed in range(9)]
    llamaroll.Batch(tries).read()
    assert tries[0].text == root.fork().generate(seed=0, **options).read()


def test_what_a_batch_refuses(load):
    model = load("qwen35")
    root = root_of(model)
    batch = llamaroll.Batch([root.generate()])
    for generation, words in [
        (root.generate(), "Fork"),
        (root_of(model).generate(), "one context"),
        (model.generate([1]), "takes"),
    ]:
        with pytest.raises(llamaroll.ArgumentError, match=words):
            batch.add(generation)


def test_conversations_share_a_batch_and_a_cancelled_reply_keeps_what_it_showed(chatting):
    model = chatting()
    context = model.context(sequences=3)
    chats = [llamaroll.Conversation(context, [word * 300]) for word in ("a", "bb", "ccc")]
    replies = [chat.reply(**saying(model, f"Hm.\n</think>\n\nAnswer {i}")) for i, chat in enumerate(chats)]
    for reply, _ in llamaroll.Batch(replies):
        if reply is replies[0]:
            reply.cancel()
    assert [chat.messages[-1]["content"] for chat in chats] == ["A", "Answer 1", "Answer 2"]


def test_tasks_share_batches_and_can_join_from_the_event_loop(load, decoded):
    root = root_of(load("qwen35", text=True))
    alone = [root.fork().generate(seed=seed, **SAMPLED).read() for seed in range(5)]

    async def main():
        tasks = [asyncio.create_task(root.fork().generate(seed=seed, **SAMPLED).aread()) for seed in range(3)]
        async for _ in (fourth := root.fork().generate(seed=3, **SAMPLED)):
            await asyncio.sleep(0), await asyncio.sleep(0)  # the worker is now in the context
            if len(tasks) == 3:
                tasks.append(asyncio.create_task(root.fork().generate(seed=4, **SAMPLED).aread()))
        texts = await asyncio.gather(*tasks)
        return [*texts[:3], fourth.text, texts[3]]

    decoded.clear()
    assert asyncio.run(main()) == alone
    assert (sum(decoded), max(decoded) >= 4) == (5 * 19, True)


def test_a_cancelled_task_leaves_its_sequence_at_rest_and_its_generation_open(load):
    root, inside, leave = root_of(load("qwen35", text=True)), threading.Event(), threading.Event()
    alone = root.fork().generate(seed=1, **SAMPLED).read()

    def hook(tokens, _):
        if len(tokens) == 35:
            inside.set(), leave.wait()

    reply = root.generate(seed=1, logits_hook=hook, **SAMPLED)

    async def main():
        task = asyncio.create_task(reply.aread())
        await asyncio.to_thread(inside.wait)
        try:
            with pytest.raises(llamaroll.ConcurrentUseError, match="another task"):
                await reply.aread()
            task.cancel()
            for _ in range(5):
                await asyncio.sleep(0)
            assert not task.done()
        finally:
            leave.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert len(root) == 36

    asyncio.run(main())
    assert asyncio.run(reply.aread()) == alone


def test_many_tasks_on_the_prompt_cache_decode_each_prompt_once(load, decoded):
    model = load("mamba2", text=True)

    async def main():
        return await asyncio.gather(*(model.generate([9 + i, *TEXT[:599]], **SAMPLED).aread() for i in range(7)))

    assert all(asyncio.run(main()))
    assert sum(decoded) == 7 * (600 + 19)


def test_a_generation_that_is_cancelled_while_it_waits_gets_no_round(load):
    root = root_of(load("qwen35", text=True))
    next(reply := root.generate(**SAMPLED))
    before = reply.tokens, root.tokens

    async def main():
        task = asyncio.create_task(reply.aread())
        await asyncio.sleep(0)
        reply.cancel()
        await task

    asyncio.run(main())
    assert (reply.tokens, root.tokens) == before


def test_two_contexts_in_one_event_loop_can_share_a_draft_model(load, monkeypatch):
    model, small, both = load("qwen35", text=True), load("qwen35", text=True), threading.Barrier(2, timeout=10)
    take = small._cache._take
    monkeypatch.setattr(small._cache, "_take", lambda *arguments: time.sleep(0.05) or take(*arguments))

    class Simultaneous(llamaroll.DraftModel):
        def draft(self, tokens, count):
            both.wait()
            return super().draft(tokens, count)

    options = SAMPLED | {"max_tokens": 3, "draft": Simultaneous(small), "depth": 1}
    replies = [root_of(model, sequences=1).generate(**options) for _ in range(2)]

    async def main():
        await asyncio.gather(*(each.aread() for each in replies))

    asyncio.run(main())
    assert [each.statistics.drafted for each in replies] == [1, 1]
