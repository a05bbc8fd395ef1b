"""The programs in examples/, and the generate command."""

import io
import json
import re
import runpy
from unittest.mock import Mock

import pytest
import support
from click.testing import CliRunner
from scripted import saying

import llamaroll
from llamaroll.cli.generate import generate


@pytest.fixture
def example(monkeypatch, capsys):
    def example(name, model, argument):
        monkeypatch.setattr("sys.argv", [name, str(model.path), str(argument)])
        monkeypatch.setattr("llamaroll._cpus.threads", lambda: 1)
        runpy.run_path(str(support.ROOT / "examples" / name))
        return capsys.readouterr().out

    return example


def test_the_agent(example, chatting, monkeypatch):
    model, reply = chatting(), llamaroll.Conversation.reply
    arguments = "".join(f"<parameter={name}>\n2024-0{i}-01\n</parameter>\n" for i, name in ((2, "start"), (3, "end")))

    def scripted(chat, **_):
        last = chat.messages[-1]
        call = f"<tool_call>\n<function=days_between>\n{arguments}</function>\n</tool_call>"
        words = f"It is {last['content']} days." if last["role"] == "tool" else call
        return reply(chat, **saying(model, f"Hm.\n</think>\n\n{words}"))

    monkeypatch.setattr(llamaroll.Conversation, "reply", scripted)
    assert example("agent.py", model, "How long is February?").endswith("= 29]\nIt is 29 days.\n")


def test_the_tree_search(example, load, decoded):
    lines = example("tree_search.py", load("qwen35", text=True), "abc" * 100).splitlines()
    best, second = (float(line.split()[0]) for line in lines)
    assert 0 > best >= second
    assert sum(decoded) <= 302 + 8 * (3 + 3 * 6)


def test_the_editor(example, chatting, tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("Some notes.\n" * 50)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hel\nHello, wor\nHello\n\nBye\n"))
    again = re.findall(r"\((\d+) tokens decoded again", example("editor.py", chatting(), tmp_path / "notes"))
    assert len(again) == 5
    assert max(map(int, again)) <= len("Hello")


@pytest.mark.slow
def test_the_editor_finishes_a_word(example, talking, tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("import numpy as np\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("import matplotlib.pyp\n"))
    model = Mock(path=talking("talking-hybrid", quantized=True))
    assert example("editor.py", model, tmp_path / "notes").startswith("import matplotlib.pyp[lot as plt]")


@pytest.mark.slow
def test_the_evaluation(talking, tmp_path):
    pytest.importorskip("lm_eval")
    env = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    model = talking("talking-hybrid", quantized=True)
    table = support.python(support.ROOT / "examples/evaluation/run.py", model, env=env).stdout
    assert float(re.search(r"\|acc *\|. *\|([\d.]+)", table)[1]) > 0.7


@pytest.mark.parametrize(
    ("words", "status", "cut"),
    [
        ("--schema schema -n 3", 1, True),
        ("--schema schema -n 3 --json", 1, True),
        ("--regex a{9} -n 3", 1, True),
        ("--chat -n 3", 1, True),
        ("-n 3", 0, True),
        ("--choice yes --choice no", 0, False),
        ("--schema schema --json", 0, False),
    ],
)
def test_the_command_says_when_a_text_is_cut(chatting, patched, tmp_path, monkeypatch, words, status, cut):
    monkeypatch.setattr("llamaroll.build.choice.Choice.build", lambda _: patched)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema").write_text(json.dumps({"const": "a" * 260}))
    done = CliRunner().invoke(generate, [str(chatting().path), "Hi", "--threads", "1", *words.split()])
    assert (done.exit_code, "reached --max-tokens" in done.stderr) == (status, cut)
    if "--json" in words:
        assert json.loads(done.stdout).get("value") == (None if cut else "a" * 260)


def test_the_commands_options(chatting, patched, tmp_path, monkeypatch):
    monkeypatch.setattr("llamaroll.build.choice.Choice.build", lambda _: patched)
    model = chatting()
    tool = {"function": {"name": "vote", "parameters": {"properties": {}}}}
    (tmp_path / "tools").write_text(json.dumps([tool]), encoding="utf-16")
    (tmp_path / "schema").write_text('{"enum": ["yes", "no"]}', encoding="utf-8-sig")
    (tmp_path / "grammar").write_text("root ::= [a-c]{12}\r\n", encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path)

    def run(words):
        arguments = [str(model.path), "Hi", "--json", "--threads", "1", *words.split()]
        return json.loads(CliRunner().invoke(generate, arguments, catch_exceptions=False).stdout)

    found = run("--chat --variable enable_thinking=false --schema schema --tools tools --logprobs 2")
    assert json.loads(found["text"]) in ("yes", "no")
    assert (found["tool_calls"], len(found["logprobs"][0]["top"])) == ([], 2)
    a, b, _ = model.tokenize("abc", start=False)
    assert run(f"--grammar grammar --logit-bias {a}=60 --logit-bias {b}=30 --ban aa")["text"].count("b") >= 11
    assert run("--grammar grammar --presence-penalty 50 --penalty-window 2")["text"][:3].count("a") == 1
    for words, message in [
        ("--schema grammar", "not JSON"),
        ("--grammar tools", "not UTF-8"),
        ("--tools tools", "Add --chat"),
        ("--logit-bias a=1", "a token and a number"),
        ("--variable a", "a name and a value"),
        ("--revision v1", "add --file"),
    ]:
        with pytest.raises(llamaroll.LlamarollError, match=message):
            run(words)


def test_the_command_downloads_a_revision(load, patched, monkeypatch):
    monkeypatch.setattr("llamaroll.build.choice.Choice.build", lambda _: patched)
    monkeypatch.setattr("llamaroll.models.hub.download", download := Mock(return_value=load("qwen35", text=True).path))
    words = ["some/model", "Hi", "--file", "a.gguf", "--revision", "v1", "-n", "2", "--threads", "1"]
    assert CliRunner().invoke(generate, words, catch_exceptions=False).exit_code == 0
    download.assert_called_once_with("some/model", "a.gguf", "v1")


def test_the_options_type_and_the_docs_name_the_same_options():
    table = (support.ROOT / "docs/python.md").read_text().partition("| option |")[2].partition("\n\n")[0]
    named = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert set(named) == set(llamaroll.Options.__annotations__)
