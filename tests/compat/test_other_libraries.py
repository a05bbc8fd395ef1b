"""Code that knows nothing of llamaroll gets the drop-in after `install()`."""

import json

import pytest
import support

START = """
import json, sys
def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("this test must use no network")
sys.addaudithook(refuse)
import llamaroll.compat
import llama_cpp
decoded, decode = [], llama_cpp._internals.LlamaContext.decode
llama_cpp._internals.LlamaContext.decode = lambda *both: (decoded.append(both[1].n_tokens()), decode(*both))[1]
USUAL = {"model_path": sys.argv[1], "n_ctx": 2048, "n_threads": 1, "verbose": False}
"""
NO_TRACING = {f"{name}_TRACING{end}": "false" for name in ("LANGSMITH", "LANGCHAIN") for end in ("", "_V2")}


@pytest.fixture
def run(chat_model):
    return lambda program: json.loads(support.python("-c", START + program, chat_model, env=NO_TRACING).stdout)


def test_langchain_decodes_only_what_is_new(run):
    plain, ours, drafted = run("""
from langchain_community.chat_models import ChatLlamaCpp
from langchain_community.llms import LlamaCpp

sample = llama_cpp.Llama.sample
llama_cpp.Llama.sample = lambda llm, **options: decoded.append(None) or sample(llm, **options)

def ask(kind, **more):
    llm, counts, texts = kind(**USUAL, temperature=0, max_tokens=20, model_kwargs={"n_threads_batch": 1} | more), [], []
    for ending in ("dog?", "dog?", "cat?"):
        decoded.clear()
        answer = llm.invoke("one two three " * 8 + "and a " + ending)
        texts.append(getattr(answer, "content", answer))
        counts.append(sum(decoded[: decoded.index(None)]))
    return {"counts": counts, "texts": texts}

plain = [ask(LlamaCpp), ask(ChatLlamaCpp)]
llamaroll.compat.install()
print(json.dumps([plain, [ask(LlamaCpp), ask(ChatLlamaCpp)], ask(LlamaCpp, draft_model=lambda ids: ids[:10])]))
""")
    print([each["counts"] for each in plain + ours])
    for before, after in zip(plain, ours, strict=True):
        whole = before["counts"][0]
        assert before["counts"] == [whole] * 3
        assert after["counts"][:2] == [whole, 1]
        assert after["counts"][2] < whole / 2
        assert after["texts"] == before["texts"]
    assert drafted["texts"] == plain[0]["texts"]  # The draft is longer than LangChain's batch of 8.


def test_instructor_and_the_openai_sdks_messages(run):
    assert (
        run("""
import typing, instructor, pydantic
llamaroll.compat.install()

class Answer(pydantic.BaseModel):
    river: typing.Literal["Nile", "Rhine"]

llm, found = llama_cpp.Llama(**USUAL, n_threads_batch=1), []
for mode in (instructor.Mode.JSON_SCHEMA, instructor.Mode.TOOLS):
    create = instructor.patch(create=llm.create_chat_completion_openai_v1, mode=mode)
    answer = create(messages=[{"role": "user", "content": "A river?"}], response_model=Answer, max_tokens=60, seed=1)
    found.append(isinstance(answer, Answer))
create, history = llm.create_chat_completion_openai_v1, [{"role": "user", "content": "A river?"}]
history += [create(messages=history, max_tokens=2).choices[0].message, history[0]]
found.append(create(messages=history, max_completion_tokens=2, temperature=0).usage.completion_tokens == 2)
print(json.dumps([isinstance(llm, llamaroll.compat.Llama), *found]))
""")
        == [True] * 4
    )


def test_a_module_that_has_imported_the_class_already_gets_ours(run):
    assert (
        run("""
import pickle
from llama_cpp import Llama
for _ in range(2):
    llamaroll.compat.install()
llm = pickle.loads(pickle.dumps(Llama(**USUAL)))
print(json.dumps([each is llamaroll.compat.Llama for each in (type(llm), llama_cpp.Llama, llama_cpp.llama.Llama)]))
""")
        == [True] * 3
    )
