"""Each test is a program of its own, since llama_cpp loads its library once."""

import json
import socket
import subprocess
import sys
import tarfile
import time

import httpx2
import junitparser
import pytest
import support

from llamaroll.harness import server_models
from llamaroll.source import download

COMMON = """
import json, pickle, sys, weakref
import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding

def load(**options):
    usual = {"n_ctx": 2400, "n_threads": 1, "n_threads_batch": 1, "verbose": False, "type_k": 0, "type_v": 0}
    llm = Llama(sys.argv[1], **usual | options)
    llm.decoded, decode = (counts := []), type(llm._ctx).decode
    context = weakref.proxy(llm._ctx)
    llm._ctx.decode = lambda batch: (counts.append(batch.n_tokens()), decode(context, batch))[1]
    return llm

def reply(llm, prompt, count=30):
    llm.decoded.clear()
    return [token for _, token in zip(range(count), llm.generate(prompt, temp=0))]

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(2000)]
"""
OURS = "from llamaroll.compat import Llama\n" + COMMON
STOCK = "from llama_cpp import Llama\n" + COMMON
AS_ON_CUDA = """
import functools, llama_cpp
llama_cpp.llama_cpp.llama_supports_gpu_offload = lambda: True
load = functools.partial(load, n_gpu_layers=1)
"""
COSTLY_REPLAY = "from llamaroll.compat import _context; _context._replay_is_free = lambda *_: False\n"
"""The model then gets snapshots."""


@pytest.fixture
def run(patched, stock):
    def run(program, name="qwen35", *, ours=True, status=0):
        """A name such as "deepseek4:snapshots" asks for the mode that a GPU gets. RWKV then has no window."""
        architecture, _, snapshots = name.partition(":")
        program = (AS_ON_CUDA + COSTLY_REPLAY * ours) * bool(snapshots) + program
        env = {} if ours else {"LLAMA_CPP_LIB_PATH": str(stock.lib_dir)}
        model = server_models.model(patched, architecture, "test")
        done = support.python("-c", (OURS if ours else STOCK) + program, model, env=env, status=status)
        return done.stderr if status else json.loads(done.stdout)

    return run


REGENERATE = """
llm = load()
first, counts = reply(llm, TEXT, 200), []
for prompt in (TEXT, TEXT[:-1] + [7]):
    reply(llm, prompt, 1)
    counts.append(sum(llm.decoded))
print(json.dumps([counts, first, reply(llm, TEXT, 200) == first]))
"""


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
def test_regenerating_and_editing_the_last_token(run, architecture):
    ours, theirs = (run(REGENERATE, architecture, ours=ours) for ours in (True, False))
    assert (ours[0], theirs[0]) == ([1, 1], [2000, 2000])
    assert ours[1:] == [theirs[1], True]


DRAFTS = """
prompt = TEXT[:LENGTH]
plain = reply(load(), prompt)

class Oracle(LlamaDraftModel):
    def __call__(self, ids):
        return np.array([(t + (i % 4 == 0)) % 128 for i, t in enumerate(prompt + plain)][len(ids):][:DEPTH], np.intc)

llm = load(draft_model=Oracle(), n_batch=64)
print(json.dumps([reply(llm, prompt) == plain, len(llm.decoded), sum(llm.decoded)]))
"""


@pytest.mark.parametrize(
    ("architecture", "depth"),
    [("qwen35", 5), ("qwen35", 20), ("rwkv7:snapshots", 5), ("deepseek4", 5), ("deepseek4:snapshots", 5), ("llama", 5)],
)
def test_a_drafter_with_a_prompt_longer_than_a_batch(run, architecture, depth):
    same, decodes, tokens = run(f"LENGTH, DEPTH = 200, {depth}" + DRAFTS, architecture)
    assert same
    assert decodes < 30
    assert tokens < 200 + 10 * (depth + 5)


@pytest.mark.parametrize(("length", "words"), [(20, "llama_decode returned -1"), (200, "ValueError")])
def test_stock_fails_with_a_drafter(run, length, words):
    assert words in run(f"LENGTH, DEPTH = {length}, 5" + DRAFTS, ours=False, status=1)


def test_a_drafter_reserves_no_logits_for_the_whole_context_until_they_are_asked_for(run):
    rows, ours, theirs = run("""
llm = load(draft_model=LlamaPromptLookupDecoding(), n_batch=64)
llm("abc" * 30, max_tokens=5)
state = llm.save_state()
llm.load_state(state)
rows = len(llm._stored_scores)
def logprobs(llm):
    [choice] = llm("abc" * 30, max_tokens=5, temperature=0, logprobs=1, echo=True)["choices"]
    return choice["logprobs"]["token_logprobs"]
logprobs(llm)
llm.load_state(state)
print(json.dumps([rows, *([float(x) for x in logprobs(each)[1:]] for each in (llm, load(logits_all=True)))]))
""")
    assert rows == 64
    assert ours == pytest.approx(theirs, abs=1e-3)


SCORES = """
import llama_cpp
whole, found = load(logits_all=True, n_ctx=256), {}
whole.eval(TEXT[:40])

def drafting():
    return load(draft_model=LlamaPromptLookupDecoding(), n_batch=64, n_ctx=256)

def has_scores(llm, count):
    return bool(np.allclose(llm.scores[:count], whole.scores[:count], atol=1e-3))

llm = drafting()
llm.eval(TEXT[:40])
found["eval"] = has_scores(llm, 40) and len(llm.eval_logits) == 40

llm = drafting()
next(stream := llm.generate(TEXT[:30]))
llm.eval(TEXT[30:40])
found["eval beside an open stream"] = has_scores(llm, 40)

llm = drafting()
llm.set_cache(llama_cpp.LlamaRAMCache())
llm(TEXT[:30], max_tokens=1)
state = llm.save_state()
llm(TEXT[:40], max_tokens=1, logprobs=1)
found["a cached state"] = has_scores(llm, 40)

llm.set_cache(None)
llm.load_state(state)
llm(TEXT[:40], max_tokens=1, logprobs=1)
found["a loaded state"] = has_scores(llm, 40)

llm.load_state(state)
llm.load_state(llm.save_state())
llm(TEXT[:40], max_tokens=1, logprobs=1)
found["a state that was saved again"] = has_scores(llm, 40)

state = whole.save_state()
found["a private name"] = vars(state).pop("_llamaroll", None) is not None
for name, each in (("a whole state", whole.save_state()), ("a state of the base class", state)):
    llm.load_state(each)
    llm.decoded.clear()
    llm(TEXT[:41], max_tokens=1, logprobs=1)
    found[name] = has_scores(llm, 40) and llm.decoded[0] == 1
print(json.dumps([name for name, right in found.items() if not right]))
"""


@pytest.mark.parametrize("architecture", ["qwen35", pytest.param("llama", marks=pytest.mark.slow)])
def test_with_a_drafter_the_scores_are_whole_once_they_are_needed(run, architecture):
    assert run(SCORES, architecture) == []


READING_SCORES = """
import itertools
plain, found = reply(whole := load(logits_all=True, n_ctx=256), TEXT[:60], 31), {}

def drafting():
    guesses = [(t + (i % 7 == 0)) % 128 for i, t in enumerate(TEXT[:60] + plain)]
    return load(draft_model=lambda ids: np.array(guesses[len(ids):][:5], np.intc), n_batch=32, n_ctx=256)

def right(rows):
    return len(rows) >= 60 and bool(np.allclose(rows, whole.scores[: len(rows)], atol=1e-3))

llm = drafting()
llm(TEXT[:60], max_tokens=1, temperature=0)
found["after a completion"] = llm.scores.shape == whole.scores.shape and right(llm.scores[:60])
llm = drafting()
reply(llm, TEXT[:60], 20)
found["eval_logits"] = right(list(llm.eval_logits)[:79])
found["the checkpoints stay"] = reply(llm, TEXT[:60], 1) == plain[:1] and sum(llm.decoded) == 1
for count in range(1, 9):
    stream = (llm := drafting()).generate(TEXT[:60], temp=0)
    tokens, rows = list(itertools.islice(stream, count)), llm.scores[: 59 + count]
    tokens += itertools.islice(stream, 30 - count)
    found[f"after {count} of a stream"] = right(rows) and tokens == plain[:30]
llm, seen = drafting(), []
def reading(_, logits):
    seen.append(len(seen) < 2 or right(llm.scores[:61]))
    return logits
tokens = list(itertools.islice(llm.generate(TEXT[:60], temp=0, logits_processor=[reading]), 30))
found["in a logits processor"] = all(seen) and tokens == plain[:30]
reply(llm := drafting(), TEXT[:60], 2)
llm.close()
try:
    found["closed"] = llm.scores is None
except Exception as error:
    found["closed"] = "logits_all" in str(error)
print(json.dumps([name for name, right in found.items() if not right]))
"""


@pytest.mark.parametrize(
    "architecture",
    [
        "qwen35",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("llama", "rwkv7", "rwkv7:snapshots", "deepseek4", "deepseek4:snapshots")
        ),
    ],
)
def test_with_a_drafter_the_scores_are_whole_whenever_they_are_read(run, architecture):
    assert run(READING_SCORES, architecture) == []


@pytest.mark.slow
def test_an_abandoned_stream_does_not_disturb_a_later_one(run):
    assert run("""
llm = load(draft_model=lambda ids: np.array([7, 8, 9], np.intc), n_ctx=256)
alone = reply(llm, TEXT[:20], 10)
next(abandoned := llm.generate(TEXT[5:20]))
tokens = [next(later := llm.generate(TEXT[:20], temp=0))]
abandoned.close()
print(json.dumps(tokens + [next(later) for _ in range(9)] == alone))
""")


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
def test_a_cached_state_keeps_its_checkpoints(run, architecture):
    program = """
import llama_cpp
def complete(llm, prompt, count=1):
    llm.decoded.clear()
    return llm(prompt, max_tokens=count, temperature=0, logit_bias={2: -100})["choices"][0]["text"]
llm, longer = load(), TEXT[:400] + [9] * 20
llm.set_cache(llama_cpp.LlamaRAMCache())
complete(llm, TEXT[:400], 120)
state = pickle.loads(pickle.dumps(llm.save_state()))
complete(llm, [9] * 30)
complete(llm, longer)
counts = [sum(llm.decoded)]
llm = load()
llm.load_state(state)
tokens = reply(llm, longer, 10)
print(json.dumps([*counts, sum(llm.decoded) - 9, tokens == reply(load(), longer, 10)]))
"""
    assert run(program, architecture) == [*[20 + (architecture != "qwen35")] * 2, True]  # it has no window


def test_a_caches_capacity_counts_all_that_its_states_hold(run):
    held, capacity, bare, loads = run("""
import llama_cpp
llm = load()
llm(TEXT[:400], max_tokens=1)
state = llm.save_state()

def fill(capacity):
    llm.set_cache(cache := llama_cpp.LlamaRAMCache(capacity))
    for start in range(6):
        llm(TEXT[start : start + 400], max_tokens=1)
    return list(cache.cache_state.values())

held = len(pickle.dumps(fill(capacity := 2 * len(pickle.dumps(state)))))
bare = fill(state.llama_state_size + 20_000)
plain = llama_cpp.Llama(sys.argv[1], n_ctx=2400, n_threads=1, n_threads_batch=1, verbose=False, type_k=0, type_v=0)
plain.load_state((other := load(n_rs_seq=0), other.eval(TEXT[:9]), other.save_state())[2])
print(json.dumps([held, capacity, len(bare), plain.n_tokens]))
""")
    assert capacity / 3 < held <= capacity * 1.01  # A pickle adds a little.
    assert bare == 1  # A state gives up its checkpoints to fit.
    assert loads == 9


def test_threads_keep_within_the_quota_unless_they_are_given(run):
    assert run("""
import multiprocessing, llamaroll._cpus
multiprocessing.cpu_count, llamaroll._cpus._quota = lambda: 64, lambda: 1.5
each = [load(n_threads=count, n_threads_batch=count) for count in (None, -1, 3)]
print(json.dumps([[llm.context_params.n_threads, llm.context_params.n_threads_batch] for llm in each]))
""") == [[1, 1], [1, 1], [3, 3]]


def test_a_file_that_is_no_model_is_named_for_what_it_is(run):
    assert "is a LoRA adapter" in run("""
import pathlib
from llamaroll.models import lora
try:
    Llama(str(lora.adapter(pathlib.Path(sys.argv[1]))), verbose=False)
except ValueError as error:
    print(json.dumps(str(error)))
""")


@pytest.mark.parametrize("architecture", ["kimi-linear", "qwen35"])
def test_a_vocabulary_loads_without_its_model(run, architecture):
    program = 'llm = load(vocab_only=True); print(json.dumps(llm.detokenize(llm.tokenize(b"abc")).decode().strip()))'
    assert run(program, architecture) == "abc"


def test_the_window_is_taken(run):
    program = "import llama_cpp; llm = load(n_rs_seq=5); print(llama_cpp.llama_n_rs_seq(llm.ctx))"
    assert (run(program), run(program, ours=False)) == (5, 0)


@pytest.mark.slow
def test_the_rest_of_the_class(run):
    found = run("""
import llama_cpp
llm = load(n_rs_seq=3)
first, state = reply(llm, TEXT[:50]), llm.save_state()
other = reply(llm, TEXT[7:90])
llm.load_state(state)
results = [isinstance(llm, llama_cpp.Llama), reply(llm, TEXT[:50]) == first, reply(llm, TEXT[7:90]) == other]
llm.n_tokens = 20
llm.eval([9])
results.append(llm.sample(temp=0) == reply(load(), TEXT[7:27] + [9], 1)[0])
copy = pickle.loads(pickle.dumps(llm))
texts = [each("abc", max_tokens=5, temperature=0)["choices"] for each in (copy, llm)]
results += [llama_cpp.llama_n_rs_seq(copy.ctx) == 3, texts[0] == texts[1]]
copy.close()
print(json.dumps([*results, copy._ctx.ctx is None]))
""")
    assert found == [True] * 7


@pytest.mark.slow
def test_what_a_vision_handler_decoded_is_never_decoded_from_ids(run):
    """The handler's steps, with tokens standing in for an image's embeddings."""
    assert run("""
llm = load()
llm.eval(TEXT[:10])
llm._batch.set_batch(batch=TEXT[10:40], n_past=10, logits_all=False)
llm._ctx.decode(llm._batch)
llm.input_ids[10:40], llm.n_tokens = 0, 40
llm.eval(TEXT[40:41])
reply(llm, llm.input_ids[:41].tolist(), 40)
same = reply(llm, llm.input_ids[:41].tolist() + [9]) == reply(load(), TEXT[:41] + [9])
print(json.dumps([same, llm._ctx.kv_cache_seq_rm(-1, 20, -1)]))
""") == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "window"), [("qwen35", 8), ("rwkv7", 0)])
def test_offloaded_layers_get_a_window_where_replay_is_free(run, name, window):
    assert run(AS_ON_CUDA + "llm = load(); print(llama_cpp.llama_n_rs_seq(llm.ctx))", name) == window


def test_gpu_layers_on_a_cpu_build_warn_and_work(run):
    assert run("""
import warnings
with warnings.catch_warnings(record=True) as said:
    print(json.dumps([len(reply(load(n_gpu_layers=-1), TEXT[:9])), "no effect" in str(said[0].message)]))
""") == [30, True]


@pytest.mark.slow
def test_another_library_or_version_is_refused(stock, patched, tmp_path):
    elsewhere = tmp_path / "lib"
    elsewhere.mkdir()
    (elsewhere / "libllama.so").write_bytes((stock.lib_dir / "libllama.so").read_bytes())
    late = ("-c", "import llama_cpp, llamaroll.compat")
    env = {"LLAMA_CPP_LIB_PATH": str(elsewhere), "LD_LIBRARY_PATH": str(stock.lib_dir)}
    assert "Import llamaroll.compat first" in support.python(*late, env=env, status=1).stderr
    support.llamaroll("run", "--", sys.executable, *late)
    (tmp_path / "llama_cpp_python-0.3.1.dist-info").mkdir()
    (tmp_path / "llama_cpp_python-0.3.1.dist-info/METADATA").write_text("Name: llama-cpp-python\nVersion: 0.3.1\n")
    refusal = support.python("-c", "import llamaroll.compat", env={"PYTHONPATH": str(tmp_path)}, status=1).stderr
    assert "pip install --no-cache-dir llama-cpp-python==0.3.38" in refusal


@pytest.mark.slow
def test_the_openai_server(patched):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --draft_model prompt-lookup-decoding --n_threads 1 --n_threads_batch 1"
    options += " --logits_all false"
    command = [sys.executable, "-m", "llamaroll.compat", "--model", server_models.model(patched, "qwen35", "test")]
    with subprocess.Popen([*command, *options.split()]) as server, httpx2.Client(trust_env=False, timeout=60) as http:
        try:
            while server.poll() is None:
                try:
                    body = {"prompt": "abcabdabeabfab", "max_tokens": 40, "temperature": 0, "logprobs": 1}
                    reply = http.post(f"http://127.0.0.1:{port}/v1/completions", json=body).raise_for_status().json()
                    break
                except httpx2.ConnectError:
                    time.sleep(0.1)

            def chat(**fields):
                body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 40} | fields
                return http.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body)

            good, bad = (
                chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
                for schema in ({"enum": ["yes", "no"]}, {"type": "nothing"})
            )
            two, streamed = chat(n=2), chat(stream=True)
        finally:
            server.kill()
    assert reply["usage"]["completion_tokens"] > 5
    assert reply["choices"][0]["logprobs"]["token_logprobs"]
    assert json.loads(good.raise_for_status().json()["choices"][0]["message"]["content"]) in ("yes", "no")
    assert (bad.status_code, bad.json()["error"]["param"]) == (400, "response_format.json_schema.schema")
    assert (two.status_code, two.json()["error"]["param"]) == (400, "n")
    assert streamed.text.strip().endswith("[DONE]")


@pytest.mark.slow
def test_the_vision_library_is_built_and_shares_our_libllama(patched):
    program = "import llamaroll.compat, llama_cpp.mtmd_cpp; print(open('/proc/self/maps').read())"
    loaded = {
        line.split(None, 5)[5]
        for line in support.python("-c", program).stdout.splitlines()
        if "/libllama" in line or "/libmtmd" in line
    }
    assert sorted(path.rpartition("/")[2].partition(".")[0] for path in loaded) == ["libllama", "libmtmd"]
    assert any(path.startswith(f"{patched.lib_dir}/libllama") for path in loaded)


@pytest.mark.slow
def test_llama_cpp_pythons_own_tests_come_out_the_same(stock, patched, tmp_path):
    """Those that download a model fail alike where it cannot be had."""
    download.fetch("0.3.38", tmp_path / "sdist")
    with tarfile.open(tmp_path / "sdist") as archive:
        wanted = [m for m in archive if "0.3.38/tests/" in m.name or m.name.endswith("ggml-vocab-llama-spm.gguf")]
        archive.extractall(tmp_path, wanted, filter="data")
    folder, results = tmp_path / "llama_cpp_python-0.3.38", []
    support.python("-m", "pip", "install", "-q", "--no-compile", "--no-deps", "--target", folder, "scipy")
    swap = "import llamaroll.compat, llama_cpp; llama_cpp.Llama = llamaroll.compat.Llama; "
    for first, env in (("", {"LLAMA_CPP_LIB_PATH": str(stock.lib_dir)}), (swap, {})):
        support.python(
            "-c", first + "import pytest; pytest.main(['-q', 'tests', '--junitxml=out.xml'])", env=env, cwd=folder
        )
        suites = junitparser.JUnitXml.fromfile(str(folder / "out.xml"))
        results.append({case.name: case.is_passed for suite in suites for case in suite})
    print(results[0])
    assert results[0] == results[1]
    assert sum(results[0].values()) >= 5


CHAT = """
def prompt(question):
    turns = [("user", "Count: " + " ".join(map(str, range(1000, 1392)))), ("assistant", "Done."), ("user", question)]
    return "".join(f"<|im_start|>{role}\\n{text}<|im_end|>\\n" for role, text in turns) + "<|im_start|>assistant\\n"

QUESTIONS = ["Now write a long story about a dog."] * 2 + ["Now tell me about a cat."]
"""
BINDING = """
llm, counts = load(n_threads=2, n_threads_batch=2), []
for question, count in zip(QUESTIONS, (200, 1, 1)):
    reply(llm, llm.tokenize(prompt(question).encode(), special=True), count)
    counts.append(sum(llm.decoded) - (count - 1))
print(json.dumps(counts))
"""
API = """
import json, sys, llamaroll
model, counts = llamaroll.load(sys.argv[1]), []
for question, count in zip(QUESTIONS, (200, 1, 1)):
    text = model.generate(prompt(question), max_tokens=count)
    text.read()
    assert len(text.tokens) == count
    counts.append(text.statistics.prompt_decoded)
print(json.dumps(counts))
"""


@pytest.mark.slow
def test_tokens_decoded_to_answer_to_regenerate_and_to_edit_a_turn(talking, stock):
    def counts(program, **env):
        return json.loads(
            support.python("-c", CHAT + program, talking("talking-hybrid", quantized=True), env=env).stdout
        )

    theirs, drop_in, api = (
        counts(STOCK + BINDING, LLAMA_CPP_LIB_PATH=str(stock.lib_dir)),
        counts(OURS + BINDING),
        counts(API),
    )
    print(theirs, drop_in, api)
    assert min(theirs) > 1990
    for first, regenerated, edited in (drop_in, api):
        assert (first, regenerated <= 1, edited <= 18) == (theirs[0], True, True)
