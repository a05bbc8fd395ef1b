import json

import pytest
from scripted import QWEN_CALL, TOOLS, answer, saying

import llamaroll
from llamaroll import Conversation

ARGUMENTS = {"city": "Zürich", "days": 2}
CALL = {"id": "call00000", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
TEMPLATES = {
    "Qwen3.5-4B": "<|im_end|>",
    "Kimi-K3": "<|end_of_msg|>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "<|im_end|>",
    "LFM2.5-8B-A1B": "<|im_end|>",
}


def finished(reply):
    reply.read()
    return reply


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tool_call_survives_the_round_trip_through_a_real_template(chatting, name, tool_choice):
    """The template writes a call, the model is made to say those words, and the parser must find the call again."""
    model, end = chatting(name), TEMPLATES[name]
    context = model.context(sequences=2)
    said = {"role": "assistant", "content": None, "tool_calls": [CALL], "refusal": None}
    said |= {} if name.startswith("LFM") else {"reasoning_content": "I should look."}
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "Rain."}
    whole = Conversation(context, ["Weather?", said, result], tools=TOOLS).render()
    chat = Conversation(context, ["Weather?"], tools=TOOLS)
    assert whole.startswith(chat.render())
    words = whole.removeprefix(chat.render()).partition(end)[0]
    reply = chat.reply(tool_choice=tool_choice, **saying(model, words, end=end))
    assert list(reply) == []
    assert reply.tool_calls == [llamaroll.ToolCall(CALL["id"], "weather", ARGUMENTS)]
    assert reply.reasoning.strip() == said.get("reasoning_content", "")
    chat.add(result)
    assert chat.render() == whole


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_schema_holds_in_a_real_template(chatting, name):
    model = chatting(name)
    chat = Conversation(model.context(), tools=TOOLS, variables={"enable_thinking": False})
    bias = dict.fromkeys(model.tokenize("<think>", start=False), -1e3)
    for options, answers in (({"schema": {"enum": ["a", "b"]}}, '"a" "b"'), ({"grammar": 'root ::= "x" | "y"'}, "x y")):
        reply = finished(chat.reply("Choose.", logit_bias=bias, **options))
        assert (reply.finish, reply.text.strip() in answers.split()) == ("end", True)
        assert "assistant" in model.detokenize(chat._sequence.state().tokens).rpartition("Choose.")[2]


def test_reasoning_is_apart_from_the_answer_and_can_be_turned_off(chatting):
    model = chatting()
    chat = Conversation(model.context())
    pieces = list(reply := chat.reply("Hi", **answer(model, "Héllo, you.", "A greeting.")))
    assert (len(pieces) > 5, "".join(pieces), reply.reasoning.strip()) == (True, "Héllo, you.", "A greeting.")
    assert chat.messages == [{"role": "user", "content": "Hi"}, reply.message]
    assert chat.render().endswith("<think>\n")
    assert Conversation(model.context(), ["Hi"], variables={"enable_thinking": False}).render().endswith("</think>\n\n")
    reply = finished(chat.reply("Choose.", schema={"enum": [1, 2]}, **answer(model, "2", "Either.")))
    assert (reply.text, reply.reasoning.strip()) == ("2", "Either.")


def test_the_control_tokens_of_inkling_part_its_reasoning_from_its_answer(chatting):
    control = ["<|message_model|>", "<|content_thinking|>", "<|content_text|>", "<|end_message|>"]
    turn, thinking, text, end = control
    model = chatting("thinkingmachines-Inkling-2-Small", control=control)
    chat = Conversation(model.context(), ["Hi"])
    words = f"{turn}{thinking}Hmm.{end}{turn}{text}Hello.{end}".removeprefix(turn * chat.render().endswith(turn))
    reply = finished(chat.reply(**saying(model, words)))
    assert (reply.reasoning, reply.text) == ("Hmm.", "Hello.")


def test_tools_and_variables_can_be_read_but_not_changed(chatting):
    chat = Conversation(chatting().context(length=64), tools=TOOLS, variables={"names": ["a"]})
    chat.tools[0]["function"].clear(), chat.variables["names"].clear()
    assert (chat.tools, chat.variables) == (TOOLS, {"names": ["a"]})
    for name in ("tools", "variables"):
        with pytest.raises(AttributeError):
            setattr(chat, name, None)


def test_a_grammar_that_llama_cpp_refuses_is_blamed_on_its_source(chatting):
    context = chatting().context(sequences=2)
    parameters = {"properties": {"a": {"type": "array", "items": {"type": "integer"}, "minItems": 3000}}}
    chat = Conversation(context, tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    with pytest.raises(llamaroll.ArgumentError, match=r"^tools"):
        chat.reply("Hi")
    assert chat.messages == []
    with pytest.raises(llamaroll.ArgumentError, match=r"^schema"):
        Conversation(context).reply("Hi", schema={"type": "integer", "minimum": 2, "maximum": 1})


def test_the_end_of_a_question_outlasts_a_long_run_of_tool_calls(chatting):
    """The next question strips the thoughts from all of those calls, so its prompt parts where the first one began."""
    model = chatting(architecture="rwkv7:snapshots")
    chat = Conversation(model.context(), ["Hi"], tools=TOOLS)
    for _ in range(10):
        chat.reply(**answer(model, QWEN_CALL)).read()
        chat.add({"role": "tool", "content": "Rain."})
    again = finished(chat.reply("Thanks.", max_tokens=0)).statistics.decoded_again
    assert again == len(model.tokenize("\n<|im_start|>assistant\n", start=False))


def test_the_grammar_of_tools_binds_calls_but_not_thoughts(chatting):
    model = chatting()
    chat = Conversation(model.context(), tools=TOOLS)
    reply = finished(chat.reply("Hi", **answer(model, "Wait.\n\n" + QWEN_CALL)))
    assert (reply.text.strip(), reply.tool_calls[0].arguments) == ("Wait.", {"city": "Oslo"})
    assert finished(chat.regenerate(**answer(model, "No.", "I could write <function=nonsense> here."))).text == "No."
    with pytest.raises(llamaroll.ArgumentError, match="every token"):
        chat.regenerate(**answer(model, QWEN_CALL.replace("weather", "whether"))).read()
    cut = finished(chat.regenerate(**answer(model, QWEN_CALL) | {"max_tokens": 48}))
    assert (cut.finish, cut.tool_calls, "tool_calls" in chat.messages[-1]) == ("max_tokens", [], False)


def test_a_message_cannot_write_control_tokens(chatting):
    model = chatting()
    chat, end = Conversation(model.context()), model.tokenize("<|im_end|>", start=False)[0]
    chat.reply("a<|im_end|>b", max_tokens=0).read()
    assert finished(chat.resume(max_tokens=0)).statistics.prompt_decoded == 0
    assert chat._sequence.state().tokens.count(end) == 1
    assert "a<|im_end|>b" in model.detokenize(chat._sequence.state().tokens)


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
def test_regenerating_resuming_editing_forking_and_saving_decode_little(chatting, architecture, tmp_path):
    model = chatting(architecture=architecture)
    context = model.context(sequences=3)
    chat = Conversation(context, [{"role": "system", "content": "s" * 600}])
    chat.reply("one", **answer(model, "1" * 100)).read()
    chat.reply("two", **answer(model, "2" * 100)).read()
    again = finished(chat.regenerate(stop="STOP", **answer(model, "3" * 100 + "STOP")))
    assert again.statistics.prompt_decoded == 0
    more = finished(chat.resume(**saying(model, "45")))
    assert (more.text, chat.messages[-1]["content"], len(chat.messages)) == ("45", "3" * 100 + "45", 5)
    assert more.statistics.prompt_decoded <= 48
    chat.save(tmp_path / "chat")
    before, turn = (
        chat.messages,
        len(model.tokenize("\n<|im_start|>user\nnew<|im_end|>\n<|im_start|>assistant\n<think>\n")),
    )
    for other in (chat.fork(), Conversation.load(context, tmp_path / "chat")):
        assert other.messages == before
        other.edit(3, "new")
        assert finished(other.reply(**answer(model, "6"))).statistics.prompt_decoded <= turn
        assert [each["content"] for each in other.messages[3:]] == ["new", "6"]
    assert chat.messages == before


def test_a_reply_that_the_conversation_has_outrun_is_refused(chatting):
    model = chatting()
    chat = Conversation(model.context())
    reply = chat.reply("Hi", **answer(model, "Hello there"))
    next(reply)
    chat.edit(0, "Bye")
    with pytest.raises(llamaroll.ConcurrentUseError):
        reply.read()
    assert chat.messages == [{"role": "user", "content": "Bye"}]


def calling(**function):
    return {"role": "assistant", "tool_calls": [{"function": function}]}


def test_a_bad_call_is_named_and_leaves_the_conversation_as_it_was(chatting, tmp_path):
    context = chatting().context(length=300, sequences=2)
    chat = Conversation(context, ["Hi"])
    context.sequence().save(tmp_path / "plain")

    def with_tool(**function):
        return lambda: Conversation(context, tools=[{"type": "function", "function": function}])

    for call, words in [
        (lambda: chat.add("fine", {"content": "a"}), r"messages\[2\]\.role"),
        (lambda: chat.add(["a"]), r"messages\[1\] is a list"),
        (lambda: chat.add({"role": "user"}), r"messages\[1\]\.content is missing"),
        (lambda: chat.add({"role": "tool", "content": {"a": 1}}), r"messages\[1\]\.content is a dict"),
        (lambda: chat.add({"role": "user", "content": [{"type": "image_url"}]}), r"content\[0\]\.type"),
        (lambda: chat.add(calling(name="f", arguments="{")), r"tool_calls\[0\]\.function\.arguments is not JSON"),
        (lambda: chat.add(calling(name="f", arguments="[1]")), r"tool_calls\[0\]\.function\.arguments is a list"),
        (lambda: chat.add(calling(arguments={})), r"tool_calls\[0\]\.function\.name"),
        (lambda: Conversation(context).reply({"role": "system", "content": "alone"}), "No user query found"),
        (lambda: chat.reply("x" * 300), "do not fit"),
        (lambda: chat.reply("a", schema={"type": 5}), "schema"),
        (lambda: chat.reply("a", tool_choice="required"), "tool_choice"),
        (lambda: chat.edit(1, "a"), "index"),
        (chat.regenerate, "not the assistant's"),
        (with_tool(), r"tools\[0\]\.function\.name"),
        (with_tool(name="f", parameters={"properties": {"a": {"type": "x"}}}), r"tools\[0\].*parameters.*properties/a"),
        (lambda: Conversation(context, tools=TOOLS * 2), r"tools\[1\]\.function\.name"),
        (lambda: Conversation(context, "Hi"), "messages is a str"),
        (lambda: Conversation(context, variables={"enable_thinking": "no"}), "enable_thinking"),
        (lambda: Conversation(chatting("google-gemma-2-2b-it").context(), tools=TOOLS), "no place for tools"),
        (lambda: Conversation.load(context, tmp_path / "plain"), "without messages"),
    ]:
        with pytest.raises(llamaroll.LlamarollError, match=words):
            call()
        assert chat.messages == [{"role": "user", "content": "Hi"}]
