"""The Python interface's figures in docs/performance.md. The tests print times, and assert only counts.

scripts/test --all tests/runtime/test_figures.py -rP
"""

import itertools
import statistics
import time
from functools import partial

import numpy as np
import pytest
from scripted import QWEN_CALL, TOOLS, answer

import llamaroll
from llamaroll import Conversation, _cpus
from llamaroll.bench import measure

pytestmark = pytest.mark.slow

STORY = "Once upon a time, there was a"


@pytest.fixture
def model(library, talking):
    print(measure.hardware(_cpus.threads()))
    with llamaroll.load(talking("talking-hybrid", quantized=True)) as model:
        yield model


def finished(reply):
    reply.read()
    return reply


def ratio(times, over):
    low, middle, high = np.quantile(np.divide(times, over), [0.25, 0.5, 0.75])
    return f"{middle:.2f} (quartiles {low:.2f} to {high:.2f})"


def endless(model, count):
    """Returns the options for a sampled text of exactly `count` tokens."""
    return {"temperature": 0.8, "max_tokens": count, "logit_bias": dict.fromkeys(model._vocabulary.ends, -np.inf)}


def run_an_agent(model):
    """In each turn it thinks, calls a tool up to three times, and answers. Every third turn a fork makes a summary."""
    chat = Conversation(model.context(sequences=2, length=16384), tools=TOOLS)
    for turn in range(30):
        chat.add(f"Question {turn}?")
        for _ in range(turn % 4):  # the template trims the last space of these thoughts, which parts the prompts there
            [call] = finished(chat.reply(**answer(model, QWEN_CALL, "I will look that up. " * 3))).tool_calls
            chat.add({"role": "tool", "tool_call_id": call.id, "content": f"{turn} degrees"})
        chat.reply(**answer(model, f"Answer {turn}.", "Now I know. " * 3)).read()
        if turn % 3 == 0:
            with chat.fork() as side:
                side.reply("Give this a title.", **answer(model, "Weather")).read()


def test_an_agent_decodes_little_more_on_a_hybrid_than_on_an_attention_model(chatting, decoded):
    counts = []
    for architecture in ("qwen35", "llama"):
        decoded.clear()
        run_an_agent(chatting(architecture=architecture))
        counts.append(sum(decoded))
    hybrid, attention = counts
    print(
        f"30 turns decode {hybrid} tokens on a hybrid and {attention} on an attention model: {hybrid / attention:.3f}"
    )
    assert hybrid <= 1.05 * attention


def test_best_of_8(model, decoded):
    """The runs in turn have a context of one sequence, where going back to the prompt is neither timed nor decoded."""
    prompt, count = model.tokenize(" ".join(f"Day {i} was {i * i % 31} degrees." for i in range(200)))[:1000], 16

    def in_turn(sequence):
        seconds = 0
        for seed in range(8):
            sequence.move_to(prompt)
            started = time.perf_counter()
            sequence.generate(seed=seed, **endless(model, count)).read()
            seconds += time.perf_counter() - started
        return seconds

    def together(root):
        started = time.perf_counter()
        llamaroll.Batch(root.fork().generate(seed=seed, **endless(model, count)) for seed in range(8)).read()
        return time.perf_counter() - started

    turns = {}
    for unified, (way, sequences) in itertools.product((False, True), ((in_turn, 1), (together, 9))):
        root = model.context(sequences=sequences, length=1280, unified=unified).sequence()
        decoded.clear()
        root.extend(prompt)
        turns[way, unified] = partial(way, root)
        turns[way, unified]()
        print(f"{way.__name__}, unified={unified}: {sum(decoded) - 8 * (count - 1)} prompt tokens decoded")
        assert sum(decoded) == 1000 + 8 * (count - 1)
    times = measure.paired(turns, seconds=0)
    for batch, rival in ((False, False), (True, False), (True, True)):
        speed = ratio(times[in_turn, rival], times[together, batch])
        print(f"speed of a batch with unified={batch}, over runs in turn with unified={rival}: {speed}")


def test_two_streams_in_turn(model, decoded):
    prompts, count = [model.tokenize(" ".join([text] * 25)) for text in (STORY, "The river ran past the old mill.")], 32

    def read(order):
        decoded.clear()
        started = time.perf_counter()
        list(order(*(model.generate(prompt, seed=1, **endless(model, count)) for prompt in prompts)))
        seconds = time.perf_counter() - started
        totals.append(sum(decoded))
        return seconds

    totals = []
    read(itertools.zip_longest)
    times = measure.paired(
        {order: partial(read, order) for order in (itertools.zip_longest, itertools.chain)}, seconds=0
    )
    print(f"time of two streams read in turn, over one after the other: {ratio(*times.values())}")
    assert totals == [sum(map(len, prompts)) + 2 * (count - 1)] + [2 * (count - 1)] * (len(totals) - 1)


def test_the_time_outside_llama_cpp(model, decoded):
    """The prompt is short, so that a token costs llama.cpp as little as it can."""
    sequence, prompt = model.context().sequence(), model.tokenize(STORY)
    native = sequence._engine.native
    for limits in (None, {}, {"top_p": 0.95}, {"top_k": 40, "top_p": 0.95, "min_p": 0.05}):
        options, shares = {} if limits is None else {"temperature": 0.8} | limits, []
        for seed in range(5):
            sequence.move_to(prompt), decoded.clear()
            inside, started = native.seconds_decoding, time.perf_counter()
            reply = finished(sequence.generate(max_tokens=64, seed=seed, **options))
            seconds = time.perf_counter() - started
            shares.append(1 - (native.seconds_decoding - inside) / seconds)
            assert sum(decoded) == len(reply.tokens) - (reply.finish == "max_tokens")
        print(f"time outside llama.cpp's decoding, {options or 'greedy'}: {statistics.median(shares):.1%}")
