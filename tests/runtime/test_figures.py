"""The Python interface's figures in docs/performance.md. The tests print times, and assert only counts.

scripts/test --all tests/runtime/test_figures.py -rP
"""

import itertools
import json
import statistics
import time
from functools import partial

import numpy as np
import pytest
import support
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


SCORING = """
import ctypes, json, sys, time, llama_cpp, numpy as np
path, way, (prompt, continuations) = sys.argv[1], sys.argv[2], json.load(sys.stdin)
options = {"n_ctx": 1280, "n_threads": 1, "n_threads_batch": 1, "flash_attn": True, "verbose": False}
llm, which = llama_cpp.Llama(path, logits_all=way == "save_state", **options), (0, 1)  # the recurrent state alone
llm.eval([1, 2]), llm.reset()
started = time.process_time()
llm.eval(prompt)
if way == "save_state":
    state = llm.save_state()
else:
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size_ext(llm.ctx, *which))()
    llama_cpp.llama_state_seq_get_data_ext(llm.ctx, state, len(state), *which)
for tokens in continuations:
    if way == "save_state":
        llm.load_state(state), llm.eval(tokens[:-1])
        rows = llm.scores[len(prompt) : llm.n_tokens]
    else:
        llama_cpp.llama_state_seq_set_data_ext(llm.ctx, state, len(state), *which)
        assert llm._ctx.kv_cache_seq_rm(0, len(prompt), -1)
        llm._batch.set_batch(tokens[:-1], len(prompt), logits_all=True), llm._ctx.decode(llm._batch)
        rows = np.ctypeslib.as_array(llm._ctx.get_logits(), (len(tokens) - 1, llm.n_vocab()))
    llm.logits_to_logprobs(rows)
print(time.process_time() - started)
"""


def test_scoring_100_continuations(library, stock, talking, decoded):
    """These are CPU times with one thread. llama-cpp-python goes back by `save_state`, or by llama.cpp's C calls."""
    path, rng, shares = talking("talking-hybrid", quantized=True), np.random.default_rng(1), []
    continuations = np.column_stack([range(1000, 1100), rng.integers(1000, 9000, (100, 7))]).tolist()

    def ours():
        model.score([1, 2], continuations[:31]), decoded.clear()
        started, wall, inside = time.process_time(), time.perf_counter(), -seconds_decoding()
        model.score(prompt, continuations)
        shares.append(1 - (inside + seconds_decoding()) / (time.perf_counter() - wall))
        assert sum(decoded) == 1000 + 100 * 7
        return time.process_time() - started

    def seconds_decoding():
        return model._scorer._place[0].native.seconds_decoding

    def theirs(way):
        options = {"input": json.dumps([prompt, continuations]), "env": {"LLAMA_CPP_LIB_PATH": str(stock.lib_dir)}}
        return float(support.python("-c", SCORING, path, way, **options).stdout)

    with llamaroll.load(path, threads=1) as model:
        prompt = model.tokenize(" ".join(f"Day {i} was {i * i % 31} degrees." for i in range(200)))[:1000]
        times = measure.paired({"ours": ours} | {way: partial(theirs, way) for way in ("save_state", "C")}, seconds=0)
    print(f"{statistics.median(times['ours']):.2f} s, of which {statistics.median(shares):.1%} is outside llama.cpp")
    for way in ("save_state", "C"):
        print(f"time over that of llama-cpp-python with {way}: {ratio(times['ours'], times[way])}")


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
